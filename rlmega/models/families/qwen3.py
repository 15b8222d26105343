"""Qwen3: each query and key head passes an RMSNorm."""

from typing import Any

from rlmega.models.families.base import Family


class Qwen3(Family):
    bridge = "qwen3"
    refused = ("attention_bias",)

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"qk_layernorm": True}
