"""The OpenAI-compatible endpoint, through which an agent's own client speaks to the model."""
