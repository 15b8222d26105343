"""Scorers, and the worker processes that run them."""
