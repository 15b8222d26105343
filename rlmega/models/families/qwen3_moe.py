"""Qwen3-MoE: Qwen3's attention, and routed experts with no shared one."""

from collections.abc import Iterator

from rlmega.models.blocks import Block
from rlmega.models.families.qwen2_moe import dense_layers, qwen_feed_forward
from rlmega.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    bridge = "qwen3_moe"

    def feed_forward(self, layer: int) -> Block:
        return qwen_feed_forward(self.hf, layer, self.hf.norm_topk_prob)

    def window(self, layer: int) -> int | None:
        return self.hf.sliding_window

    def wrong_in_sglang(self, longest: int, images: bool) -> Iterator[str]:
        yield from super().wrong_in_sglang(longest, images)
        yield from dense_layers(self)
