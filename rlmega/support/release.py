"""What this release is called."""

VERSION = "0.1.0"
SUMMARY = "Reinforcement learning for language models: Megatron trains, SGLang generates."
