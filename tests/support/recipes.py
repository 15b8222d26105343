"""Settings that several test files train with."""

import os
from pathlib import Path

from tiny import FAMILIES, write_model

PYTHON = Path(os.environ.get("RLMEGA_TEST_SGLANG_PYTHON") or Path(__file__).parents[2] / ".venv-sglang/bin/python")
FORKING_PYTHON = Path(__file__).with_name("forking") / "python"  # starts SGLang in half the time
GRPO = {
    "algorithm.kl_loss_coef": 0.1,
    "algorithm.entropy_coef": 0.01,
    "rollout.temperature": 0.7,
    "actor.tokens_per_microbatch": 64,
}
PPO = {
    "algorithm.advantage": "gae",
    "algorithm.gamma": 0.99,
    "algorithm.lam": 0.95,
    "algorithm.kl_reward_coef": 0.05,
    "actor.tokens_per_microbatch": 64,
    "critic.tokens_per_microbatch": 96,
}


def tiny(folder, family, **settings):
    return write_model(folder / family, family, **FAMILIES[family] | settings)


def layout(**sizes):
    return {f"parallel.{axis}": size for axis, size in sizes.items()}


def overrides(settings):
    return {"actor.transformer_overrides": settings}
