"""SmolLM3: Llama's layers, of which every fourth has no RoPE."""

from rlmega.models.blocks import Attention
from rlmega.models.families.llama import Llama


class SmolLM3(Llama):
    def attention(self, layer: int) -> Attention:
        return super().attention(layer) if self.hf.no_rope_layers[layer] else self.biased_attention(layer, rope=None)

    def window(self, layer: int) -> int | None:
        return self.window_by_layer_type(layer)
