"""Qwen2 and Qwen2.5."""

from rlmega.models.blocks import Attention
from rlmega.models.families.base import Family


class Qwen2(Family):
    bridge = "qwen2"

    def attention(self, layer: int) -> Attention:
        return self.grouped_attention(layer, qkv_bias=True)

    def window(self, layer: int) -> int | None:
        return self.window_by_layer_type(layer)
