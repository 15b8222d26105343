"""Hugging Face models on Megatron: families, layers and weights."""
