"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one that has a gate."""

from typing import Any

from rlmega.models.families.base import Experts, Family


class Qwen2Moe(Family):
    bridge = "qwen2_moe"

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"add_qkv_bias": self.hf.qkv_bias}

    @property
    def experts(self) -> Experts | None:
        return qwen_experts(self.hf, shared_width=self.hf.shared_expert_intermediate_size, shared_gate=True)


def qwen_experts(hf: Any, **shared: Any) -> Experts | None:
    every = range(hf.decoder_sparse_step - 1, hf.num_hidden_layers, hf.decoder_sparse_step)
    layers = tuple(layer for layer in every if layer not in hf.mlp_only_layers)
    if not (layers and hf.num_experts):
        return None
    return Experts(
        hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, layers, hf.norm_topk_prob, **shared
    )
