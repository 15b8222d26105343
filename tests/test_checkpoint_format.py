"""A checkpoint of each format version still resumes.

tests/data/format_1 is never written again. It holds two starting models, five steps of rollouts, and a run saved
after step 2 on two ranks. The actor is dense and the critic has experts, since Megatron keys the two differently.
"""

import shutil
from pathlib import Path

from plain import PlainTrainer, assert_same_metrics
from ranks import configure, run_job
from tiny import read_jsonl, write_jsonl

FIXTURE = Path(__file__).parent / "data/format_1"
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
