"""The whole job on one GPU, where every model really leaves the card between its uses."""

import pytest
import torch
from faults import patch
from plain import assert_trains_like_transformers
from ranks import run_job
from recipes import GRPO, PPO
from tiny import uneven_steps, write_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("recipe", [GRPO, PPO], ids=["grpo", "ppo"])
def test_fp32_equals_transformers_and_bf16_stays_near(tmp_path, qwen2, recipe):
    settings = recipe | {"model.path": qwen2, "model.dtype": "fp32", "actor.lr": 3e-4, "critic.lr": 3e-4}
    full = assert_trains_like_transformers(tmp_path, uneven_steps(), settings)
    half = run_job(tmp_path / "bf16", settings | {"model.dtype": "bf16", "rollout.replay_dir": tmp_path / "replay"})
    for ours, theirs in zip(half, full, strict=True):
        assert ours["training/rollout_logprobs_diff_mean"] < 0.03
        assert ours["actor/grad_norm"] == pytest.approx(theirs["actor/grad_norm"], rel=0.03)


def forbid_waiting():
    from megatron.core.pipeline_parallel import schedules

    def strictly(function):
        def run(*arguments, **options):
            torch.cuda.set_sync_debug_mode("error")
            result = function(*arguments, **options)
            torch.cuda.set_sync_debug_mode("default")
            return result

        return run

    for name in ("forward_step", "backward_step"):
        patch(schedules, name, strictly(getattr(schedules, name)))


def test_the_host_never_waits_inside_a_dense_microbatch(tmp_path, qwen2):
    settings = GRPO | {"model.path": qwen2, "rollout.replay_dir": write_steps(tmp_path / "replay", uneven_steps())}
    assert all(step["actor/grad_norm"] > 0 for step in run_job(tmp_path / "run", settings, before=forbid_waiting))
