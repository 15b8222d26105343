"""The bounds of the memory settings that are `auto`. plan/launch.py chooses a token budget within them."""

import math

AUTO = "auto"
MOST_TOKENS = 16384  # enough to keep a GPU busy, so more would only take memory
CPU_TOKENS = 2048  # a few GB of activations for the small models that a CPU can train
# Of a card, for rollout.offload=auto. The rest is for the engine's activations, and for later steps that fill their
# micro-batches better.
STAYS_BELOW = 0.85


def least_budget(longest: int, tp: int, cp: int) -> int:
    """The smallest that holds a sample of this many tokens."""
    return math.ceil(longest / cp / tp) * tp


def budget_or_most(setting: int | str) -> int:
    """A run settles `auto` before its first micro-batch. This is for a model that is built by itself."""
    return MOST_TOKENS if setting == AUTO else int(setting)
