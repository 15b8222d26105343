"""Qwen2 and Qwen2.5."""

from typing import Any

from rlmega.models.families.base import Family


class Qwen2(Family):
    bridge = "qwen2"

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"add_qkv_bias": True}
