"""GLM-4.5 to 4.7: DeepSeek-V3's experts, beside grouped attention or, in the Flash model, latent attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rlmega.models.blocks import MLP, Attention, Block
from rlmega.models.families.base import Family, Names
from rlmega.models.families.deepseek_v3 import ASSUMED, DeepseekV3, steered_experts, unsupported_routing


class Glm4Moe(Family):
    bridge = "qwen3_moe"
    names: ClassVar[Names] = {
        "mlp.router.expert_bias": ("mlp.gate.e_score_correction_bias",),
        "mlp.shared_experts.linear_fc1.weight": (
            "mlp.shared_experts.gate_proj.weight",
            "mlp.shared_experts.up_proj.weight",
        ),
        "mlp.shared_experts.linear_fc2.weight": ("mlp.shared_experts.down_proj.weight",),
    }
    partial_rope = True

    def attention(self, layer: int) -> Attention:
        hf = self.hf
        return self.grouped_attention(layer, qkv_bias=hf.attention_bias, qk_norms="head" if hf.use_qk_norm else None)

    def feed_forward(self, layer: int) -> Block:
        return super().feed_forward(layer) if layer < self.hf.first_k_dense_replace else steered_experts(self.hf)

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        yield from unsupported_routing(self.hf)


class Glm4MoeLite(DeepseekV3):
    def feed_forward(self, layer: int) -> Block:
        hf = self.hf
        return (
            steered_experts(hf) if hf.mlp_layer_types[layer] == "sparse" else MLP(hf.hidden_size, hf.intermediate_size)
        )

    def sglang_config(self) -> dict[str, Any]:
        return ASSUMED | {"first_k_dense_replace": self.hf.mlp_layer_types.count("dense")}

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        yield from super().wrong_in_sglang(longest, images)
        if self.hf.mlp_layer_types != sorted(self.hf.mlp_layer_types):
            yield "mlp_layer_types with a dense layer after a sparse one"
