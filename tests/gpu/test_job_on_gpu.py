"""The whole job on one GPU, where every model really leaves the card between its uses."""

import pytest
import torch
from plain import assert_trains_like_transformers
from ranks import run_job
from test_parity import GRPO, PPO
from tiny import uneven_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("recipe", [GRPO, PPO], ids=["grpo", "ppo"])
def test_fp32_equals_transformers_and_bf16_stays_near(tmp_path, qwen2, recipe):
    settings = recipe | {"model.path": qwen2, "model.dtype": "fp32", "actor.lr": 3e-4, "critic.lr": 3e-4}
    full = assert_trains_like_transformers(tmp_path, uneven_steps(), settings)
    half = run_job(tmp_path / "bf16", settings | {"model.dtype": "bf16", "rollout.replay_dir": tmp_path / "replay"})
    for ours, theirs in zip(half, full, strict=True):
        assert ours["training/rollout_logprobs_diff_mean"] < 0.03
        assert ours["actor/grad_norm"] == pytest.approx(theirs["actor/grad_norm"], rel=0.03)
