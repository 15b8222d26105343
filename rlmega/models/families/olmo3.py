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

    @property
    def rope_tables(self) -> dict[str, dict[str, Any]]:
        """A config with one table scales only the layers of full attention, as the models were trained."""
        given = self.hf.rope_parameters
        usual = {"full_attention": given, "sliding_attention": _unscaled(given)}
        tables = {kind: given.get(kind) or usual.get(kind, given) for kind in dict.fromkeys(self.hf.layer_types)}
        return {ALL_LAYERS: given} if all(table == given for table in tables.values()) else tables

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        sliding = self.rope_tables.get("sliding_attention")
        if sliding and sliding != _unscaled(self.sglang_config()["rope_parameters"]):
            yield "RoPE scaling, or a base of their own, in sliding_attention layers"

    def sglang_config(self) -> dict[str, Any]:
        """Its own class for this config loses them."""
        tables = self.rope_tables
        return {"rope_parameters": tables.get("full_attention") or next(iter(tables.values()))}


def _unscaled(rope: dict[str, Any]) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": rope["rope_theta"]}
