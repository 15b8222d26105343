"""Launchers, ranks and signals."""
