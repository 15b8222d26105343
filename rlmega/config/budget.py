"""The bounds of `tokens_per_microbatch: auto`. plan/launch.py chooses within them as a run starts."""

import math

AUTO = "auto"
MOST_TOKENS = 16384  # enough to keep a GPU busy, so more would only take memory
CPU_TOKENS = 2048  # a few GB of activations for the small models that a CPU can train


def least_budget(longest: int, tp: int, cp: int) -> int:
    """The smallest that holds a sample of this many tokens."""
    return math.ceil(longest / cp / tp) * tp


def budget_or_most(setting: int | str) -> int:
    """A run settles `auto` before its first micro-batch. This is for an engine that is built by itself."""
    return MOST_TOKENS if setting == AUTO else int(setting)
