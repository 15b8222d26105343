"""Gemma 3: norms before and after each block, GeGLU, scaled embeddings, and windows with a RoPE table of their own."""

import re
from collections.abc import Iterator
from typing import ClassVar

from rlmega.models.blocks import MLP, Attention, Norms
from rlmega.models.families.base import CARRIED, Family, Names
from rlmega.models.families.multimodal import Multimodal


class Gemma3Text(Family):
    bridge = "qwen3"
    names: ClassVar[Names] = {
        "self_attention.post_norm.weight": ("post_attention_layernorm.weight",),
        "mlp.linear_fc1.layer_norm_weight": ("pre_feedforward_layernorm.weight",),
        "mlp.post_norm.weight": ("post_feedforward_layernorm.weight",),
    }
    refused = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    centred_norms = True

    @property
    def embedding_scale(self) -> float:
        return float(self.hf.hidden_size**0.5)

    def attention(self, layer: int) -> Attention:
        norms = Norms("input_layernorm", "post_attention_layernorm")
        return self.biased_attention(layer, qk_norms="head", scale=self.hf.query_pre_attn_scalar**-0.5, norms=norms)

    def window(self, layer: int) -> int | None:
        return self.window_by_layer_type(layer)

    def feed_forward(self, layer: int) -> MLP:
        norms = Norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
        return MLP(self.hf.hidden_size, self.hf.intermediate_size, gelu=True, norms=norms)

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        if self.rope_tables.get("sliding_attention", {}).get("rope_type", "default") != "default":
            yield "RoPE scaling in sliding_attention layers"
        if not self.hf.tie_word_embeddings:
            yield "tie_word_embeddings=false"


class Gemma3(Multimodal, Gemma3Text):
    """It trains on text. The tower is carried to every export as it came."""

    def own_name(self, stored: str) -> str:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
            return CARRIED + stored
        return super().own_name(stored.removeprefix("language_model."))

    def published_name(self, name: str) -> str:
        if name.startswith((CARRIED, "score.")):
            return name.removeprefix(CARRIED)
        return f"language_model.{name}"
