"""Megatron's set-up, schedules, optimizer and offload, behind one class for actor, critic and reference."""
