"""Settings that several test files train with."""

import os
from pathlib import Path

from tiny import FAMILIES, write_model

PYTHON = Path(os.environ.get("RLMEGA_TEST_SGLANG_PYTHON") or Path(__file__).parents[2] / ".venv-sglang/bin/python")
ABSENT_KERNELS = [
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
]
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


def sglang_for_images(folder):
    """SGLang's Qwen processor imports Qwen3.5, which looks up compiled kernels that the tests' environment lacks.
    They are named here, and a call to one would fail."""
    (folder / "sitecustomize.py").write_text(
        f"import torch\nfor name in {ABSENT_KERNELS}:\n    setattr(torch.ops.sgl_kernel, name, None)\n"
    )
    (folder / "python").write_text(f"#!/bin/sh\nPYTHONPATH='{folder}' exec '{PYTHON}' \"$@\"\n")
    (folder / "python").chmod(0o755)
    return folder / "python"
