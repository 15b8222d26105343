"""A checkpoint of each format version still resumes.

tests/data/format_1 is never written again. It holds two starting models, five steps of rollouts, and a run saved
after step 2 on two ranks. The actor is dense and the critic has experts, since Megatron keys the two differently.

tests/data/format_1_bf16 is never written again either. It holds a starting model, five prompts, and three runs in bf16
saved after step 2: GRPO and GRPO with LoRA on the embedded engine, and SFT on two ranks. expected/ holds each one's
merged checkpoint, and the step 3 that it took without stopping, which spans the end of an epoch. Each draw of that step
lies over 0.01 from the next token's share, so another CPU's rounding samples the same tokens.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from plain import PlainTrainer, assert_same_metrics
from ranks import configure, run_job
from safetensors.torch import load_file
from saving import assert_identical, command, hf_tensors, merge, saved_tensors
from tiny import read_jsonl, write_jsonl

FIXTURE = Path(__file__).parents[1] / "data/format_1"
BF16 = FIXTURE.with_name("format_1_bf16")
SETTINGS = {
    "algorithm.advantage": "gae",
    "algorithm.kl_reward_coef": 0.05,
    "algorithm.kl_target": 0.01,
    "algorithm.kl_horizon": 20,
    "actor.lr": 1e-3,
    "critic.lr": 1e-3,
    "rollout.replay_dir": "replay",
    "model.path": "actor",
    "critic.path": "critic",
    "model.dtype": "fp32",
}


def test_format_1_resumes_and_trains_on_like_transformers(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    settings = SETTINGS | {key: folder / SETTINGS[key] for key in ("rollout.replay_dir", "model.path", "critic.path")}
    steps = [read_jsonl(folder / f"replay/step_{step}.jsonl") for step in range(1, 6)]
    trainer = PlainTrainer(configure(folder / "run", settings), len(steps))
    expected = [trainer.step(rows) for rows in steps]
    for step in (3, 4, 5):  # now with transformers' log-probs
        write_jsonl(folder / f"replay/step_{step}.jsonl", steps[step - 1])
    found = run_job(folder / "run", settings)
    assert found[:2] == read_jsonl(FIXTURE / "run/metrics.jsonl")  # timings and all, so they were not run again
    assert_same_metrics(found[2:], expected[2:])


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(BF16, tmp_path / "copy"))  # the runs' configs hold relative paths


@pytest.mark.parametrize(("name", "trainer"), [("grpo", "ppo"), ("lora", "ppo"), ("sft", "sft")])
def test_format_1_in_bf16_resumes_and_takes_the_recorded_step(in_a_copy, name, trainer):
    run = Path(name)
    expected = BF16 / "expected" / name
    outcome = command(trainer, "--config", run / "config.yaml")
    assert outcome.code == 0, outcome.err
    *earlier, found = read_jsonl(run / "metrics.jsonl")
    assert earlier == read_jsonl(BF16 / name / "metrics.jsonl")
    (recorded,) = read_jsonl(expected / "metrics.jsonl")
    assert {key: found[key] for key in recorded} == pytest.approx(recorded, rel=0.02, abs=0.02)
    if trainer == "ppo":
        ours, theirs = (read_jsonl(folder / "step_3.jsonl") for folder in (run / "rollouts", expected))
        for key in ("prompt_ids", "response_ids", "reward"):
            assert [row[key] for row in ours] == [row[key] for row in theirs]

    # The metrics come before the update. Only its result shows the masters, Adam's moments and its step count.
    masters = load_file(expected / "masters.safetensors")
    before, after = (
        saved_tensors(folder / "actor") for folder in (BF16 / name / "global_step_2", run / "global_step_3")
    )
    error, update = (torch.cat([(t[key] - masters[key]).flatten() for key in masters]).norm() for t in (after, before))
    assert error < 0.05 * update


@pytest.mark.parametrize("name", ["grpo", "lora", "sft"])
def test_format_1_in_bf16_merges(in_a_copy, name):
    if name == "lora":  # its base has moved, and this is what the manual says to do
        file = Path("lora/global_step_2/actor/manifest.json")
        manifest = json.loads(file.read_text())
        manifest["lora"]["base_model"] = str(BF16 / "model")
        file.write_text(json.dumps(manifest))
    found = hf_tensors(merge(name, Path("merged")))
    if name == "lora":  # the recorded sum was rounded to bf16
        found = {key: tensor.bfloat16() for key, tensor in found.items()}
    assert_identical(found, hf_tensors(BF16 / "expected" / name / "merged"))
