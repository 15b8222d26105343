"""Qwen3-MoE: Qwen3's attention, and routed experts with no shared one."""

from rlmega.models.families.base import Experts
from rlmega.models.families.qwen2_moe import qwen_experts
from rlmega.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    bridge = "qwen3_moe"

    @property
    def experts(self) -> Experts | None:
        return qwen_experts(self.hf)
