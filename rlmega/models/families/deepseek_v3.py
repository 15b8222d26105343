"""DeepSeek-V3 and R1: latent attention, and experts chosen by sigmoid scores within groups."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from rlmega.models.blocks import Block, Experts, LatentAttention
from rlmega.models.families.base import Family, Names

# Keys of the original modelling code, with the values that transformers computes whatever they say.
ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class DeepseekV3(Family):
    bridge = "deepseek_v3"
    names: ClassVar[Names] = {
        "self_attention.linear_q_down_proj.bias": ("self_attn.q_a_proj.bias",),
        "self_attention.linear_kv_down_proj.bias": ("self_attn.kv_a_proj_with_mqa.bias",),
    }

    def attention(self, layer: int) -> LatentAttention:
        hf = self.hf
        rope = hf.rope_parameters
        scale = (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5
        if rope["rope_type"] != "default" and rope["factor"] > 1:  # YaRN's temperature, on the whole head
            scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
        return LatentAttention(
            hf.hidden_size,
            hf.num_attention_heads,
            query_rank=hf.q_lora_rank,
            kv_rank=hf.kv_lora_rank,
            plain_dim=hf.qk_nope_head_dim,
            rope_dim=hf.qk_rope_head_dim,
            value_dim=hf.v_head_dim,
            interleaved=hf.rope_interleave,
            scale=scale,
            eps=1e-6,  # transformers ignores rms_norm_eps there
            bias=hf.attention_bias,
        )

    def feed_forward(self, layer: int) -> Block:
        return super().feed_forward(layer) if layer < self.hf.first_k_dense_replace else steered_experts(self.hf)

    def sglang_config(self) -> dict[str, Any]:
        return dict(ASSUMED)

    def unsupported(self, longest: int) -> Iterator[str]:
        yield from super().unsupported(longest)
        yield from unsupported_routing(self.hf)
        if self.hf.num_key_value_heads != self.hf.num_attention_heads:
            yield f"num_key_value_heads={self.hf.num_key_value_heads} with latent attention"

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        if self.hf.attention_bias:
            yield "attention_bias=true"


def steered_experts(hf: Any) -> Experts:
    return Experts(
        hf.hidden_size,
        hf.n_routed_experts,
        hf.num_experts_per_tok,
        hf.moe_intermediate_size,
        hf.norm_topk_prob,
        hf.routed_scaling_factor,
        sigmoid=True,
        groups=hf.n_group,
        top_groups=hf.topk_group,
        shared_width=hf.n_shared_experts * hf.moe_intermediate_size,
    )


def unsupported_routing(hf: Any) -> Iterator[str]:
    for name, computed in ASSUMED.items():
        if getattr(hf, name, computed) != computed:
            yield f"{name}={getattr(hf, name)}"
    if not hf.n_shared_experts:
        yield "n_shared_experts=0"
