"""Llama, and the models that use its classes, such as SmolLM2."""

from rlmega.models.blocks import Attention
from rlmega.models.families.base import Family


class Llama(Family):
    bridge = "llama"
    refused = ("mlp_bias",)

    def attention(self, layer: int) -> Attention:
        return self.biased_attention(layer)
