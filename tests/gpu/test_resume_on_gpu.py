"""Saving and resuming with real offload, bf16 and the GPU's optimizer."""

import subprocess
import sys

import pytest
import torch
from ranks import run_job
from saving import assert_identical, copy_without, generated, hf_tensors, learned, saved_tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_four_steps_equal_two_plus_two(tmp_path, qwen2):
    settings = generated(tmp_path, qwen2) | {"model.dtype": "bf16", "algorithm.advantage": "gae"}
    settings |= {"algorithm.kl_reward_coef": 0.05, "trainer.steps": 4, "trainer.save_every": 2, "trainer.save_hf": True}
    one = tmp_path / "whole"
    whole = run_job(one, settings)
    two = copy_without(one, tmp_path / "resumed", 4)
    resumed = run_job(two, settings)

    # A GPU's backward pass may add in any order, so the two need not agree to the bit. Lost moments or a lost step
    # count would change the last two updates by tens of per cent.
    assert learned(resumed)[3] == pytest.approx(learned(whole)[3], rel=1e-2, abs=1e-6)
    for role in ("actor", "critic"):
        start, expected, found = (
            saved_tensors(run / f"global_step_{step}" / role) for run, step in ((one, 2), (one, 4), (two, 4))
        )
        for kind in ("param", "exp_avg", "exp_avg_sq"):
            keys = [key for key in expected if key.startswith(f"optimizer.state.{kind}.")]
            a, b, c = (torch.cat([tensors[key].flatten() for key in keys]) for tensors in (start, expected, found))
            assert (c - b).norm() < 0.03 * (b - a).norm(), (role, kind)

    # The merger, which hides the GPU from itself, must work on a machine that has one.
    merge = "merger", "merge", "--local_dir", two, "--target_dir", tmp_path / "merged"
    subprocess.run([sys.executable, "-m", "rlmega", *merge], check=True)
    assert_identical(hf_tensors(tmp_path / "merged"), hf_tensors(two / "global_step_4/actor/huggingface"))
