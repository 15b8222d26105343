"""Mistral: Llama's layers, with a sliding window in its first release."""

from rlmega.models.families.base import Family


class Mistral(Family):
    bridge = "llama"

    def window(self, layer: int) -> int | None:
        return self.hf.sliding_window
