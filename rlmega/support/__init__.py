"""Plumbing that knows nothing of training: files, the terminal, secrets and users' code."""
