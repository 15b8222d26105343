"""Qwen3: each query and key head passes an RMSNorm."""

from rlmega.models.blocks import Attention
from rlmega.models.families.base import Family


class Qwen3(Family):
    bridge = "qwen3"
    refused = ("attention_bias",)

    def attention(self, layer: int) -> Attention:
        return self.grouped_attention(head_norms=True)
