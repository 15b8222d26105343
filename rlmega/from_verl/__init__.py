"""Turns a verl launch script into a config. The script is read as text, and no part of it is ever run."""
