"""The loops, the Run that they share, and the handoff of the GPUs."""
