"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one that has a gate."""

from collections.abc import Iterator
from typing import Any

from rlmega.models.blocks import MLP, Attention, Block, Experts
from rlmega.models.families.base import Family


class Qwen2Moe(Family):
    bridge = "qwen2_moe"

    def attention(self, layer: int) -> Attention:
        return self.grouped_attention(layer, qkv_bias=self.hf.qkv_bias)

    def window(self, layer: int) -> int | None:
        return self.window_by_layer_type(layer)

    def feed_forward(self, layer: int) -> Block:
        return qwen_feed_forward(self.hf, layer, self.hf.norm_topk_prob, **gated_shared_expert(self.hf))

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        yield from super().wrong_in_sglang(longest, images)
        yield from dense_layers(self)


def dense_layers(family: Family) -> Iterator[str]:
    """SGLang gives every layer of Qwen's mixtures experts."""
    if any(isinstance(block, MLP) for block in family.kinds):
        yield "layers without experts (mlp_only_layers or decoder_sparse_step)"


def gated_shared_expert(hf: Any) -> dict[str, Any]:
    return {"shared_width": hf.shared_expert_intermediate_size, "shared_gate": True, "shared_module": "shared_expert"}


def qwen_feed_forward(hf: Any, layer: int, normalize: bool, **shared: Any) -> Block:
    if not hf.num_experts or (layer + 1) % hf.decoder_sparse_step or layer in hf.mlp_only_layers:
        return MLP(hf.hidden_size, hf.intermediate_size)
    return Experts(
        hf.hidden_size, hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size, normalize, **shared
    )
