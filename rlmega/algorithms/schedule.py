"""The learning rate, as a function of the step alone."""

import math

from rlmega.config.schema import RoleConfig


def learning_rate(role: RoleConfig, step: int, steps: int) -> float:
    """For step 1 to `steps`. No step has rate 0: the warm-up starts above it and the cosine stops short of its end."""
    if step <= role.lr_warmup_steps:
        return role.lr * step / role.lr_warmup_steps
    if role.lr_schedule == "constant":
        return role.lr
    progress = (step - 1 - role.lr_warmup_steps) / (steps - role.lr_warmup_steps)
    return role.min_lr + (role.lr - role.min_lr) * (1 + math.cos(math.pi * progress)) / 2
