"""Mistral: Llama's layers, with a sliding window in its first release."""

from rlmega.models.families.base import Family


class Mistral(Family):
    bridge = "llama"
