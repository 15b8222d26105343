"""Reads and writes a model in Megatron's checkpoint format, with no process group."""
