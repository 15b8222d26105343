"""Families and their blocks, tokenizers, and weights from Hugging Face files or a checkpoint."""
