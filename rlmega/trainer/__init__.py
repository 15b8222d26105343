"""The training loop, the memory handoff and the metrics."""
