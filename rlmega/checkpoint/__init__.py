"""Saving and loading a run's state, and converting models between Hugging Face's form and Megatron's."""
