"""Reinforcement learning for language models: Megatron trains, SGLang generates."""

__version__ = "0.1.0"
