"""Qwen3: each query and key head passes an RMSNorm."""

from rlmega.models.blocks import Attention
from rlmega.models.families.base import Family


class Qwen3(Family):
    bridge = "qwen3"

    def attention(self, layer: int) -> Attention:
        return self.biased_attention(layer, qk_norms="head")

    def window(self, layer: int) -> int | None:
        return self.window_by_layer_type(layer)
