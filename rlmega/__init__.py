"""Reinforcement learning for language models: Megatron trains, SGLang generates."""

from rlmega.support.skip import SKIP

__all__ = ["SKIP"]
__version__ = "0.1.0"
