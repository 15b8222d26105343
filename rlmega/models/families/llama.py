"""Llama, and the models that use its classes, such as SmolLM2."""

from rlmega.models.families.base import Family


class Llama(Family):
    bridge = "llama"
    refused = ("attention_bias", "mlp_bias")
