"""A run's folder: its identity, resuming, saves, metrics and trackers."""
