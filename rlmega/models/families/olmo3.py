"""OLMo 3: a norm after each block and none before, one norm over all query heads and one over all keys, and windows."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rlmega.models.blocks import ALL_LAYERS, MLP, Attention, Norms
from rlmega.models.families.base import Family, Names


class Olmo3(Family):
    bridge = "qwen3"
    names: ClassVar[Names] = {
        "self_attention.post_norm.weight": ("post_attention_layernorm.weight",),
        "mlp.post_norm.weight": ("post_feedforward_layernorm.weight",),
    }

    def attention(self, layer: int) -> Attention:
        return self.biased_attention(layer, qk_norms="whole", norms=Norms(None, "post_attention_layernorm"))

    def window(self, layer: int) -> int | None:
        return self.window_by_layer_type(layer)

    def feed_forward(self, layer: int) -> MLP:
        return MLP(self.hf.hidden_size, self.hf.intermediate_size, norms=Norms(None, "post_feedforward_layernorm"))

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        kind = self.rope_tables.get(ALL_LAYERS, {}).get("rope_type", "default")
        if kind != "default" and "sliding_attention" in self.hf.layer_types:
            yield f"rope_type={kind} (it scales the layers of full attention alone, and transformers all layers)"

    def sglang_config(self) -> dict[str, Any]:
        """Its own class for this config loses them."""
        return {"rope_parameters": self.hf.rope_parameters}
