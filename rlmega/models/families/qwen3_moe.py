"""Qwen3-MoE: Qwen3's attention, and routed experts with no shared one."""

from rlmega.models.blocks import Block
from rlmega.models.families.qwen2_moe import qwen_feed_forward
from rlmega.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    bridge = "qwen3_moe"

    def feed_forward(self, layer: int) -> Block:
        return qwen_feed_forward(self.hf, layer, self.hf.norm_topk_prob)

    def window(self, layer: int) -> int | None:
        return self.hf.sliding_window
