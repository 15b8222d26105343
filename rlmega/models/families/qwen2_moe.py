"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one that has a gate."""

from typing import Any

from rlmega.models.blocks import MLP, Attention, Block, Experts
from rlmega.models.families.base import Family


class Qwen2Moe(Family):
    bridge = "qwen2_moe"

    def attention(self, layer: int) -> Attention:
        return self.grouped_attention(qkv_bias=self.hf.qkv_bias)

    def feed_forward(self, layer: int) -> Block:
        width = self.hf.shared_expert_intermediate_size
        return qwen_feed_forward(self.hf, layer, shared_width=width, shared_gate=True, shared_module="shared_expert")


def qwen_feed_forward(hf: Any, layer: int, **shared: Any) -> Block:
    if not hf.num_experts or (layer + 1) % hf.decoder_sparse_step or layer in hf.mlp_only_layers:
        return MLP(hf.hidden_size, hf.intermediate_size)
    return Experts(
        hf.hidden_size, hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, hf.norm_topk_prob, **shared
    )
