"""Whole runs on the embedded engine and on replay."""

import json
import math
import shutil
from statistics import fmean

import pytest
import tiny
import torch
from faults import patch
from plain import assert_trains_like_transformers
from ranks import run_job, terminal_of
from recipes import PPO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import prompt_rows, read_jsonl, uneven_steps, write_jsonl, write_steps

from rlmega.errors import RunError

SCORERS = """
def checksum(solution_str, **_):
    return {"score": sum(map(ord, solution_str)) % 7 / 7, "chars": len(solution_str)}

def index(extra_info, **_):
    return extra_info["index"]

def picky(solution_str, extra_info, **_):
    assert extra_info["index"], "no zeros"
    return len(solution_str)

def broken(**_):
    return 1 / 0
"""


@pytest.fixture
def live(tmp_path, llama):
    (tmp_path / "reward.py").write_text(SCORERS)
    return {
        "model.path": llama,
        "data.train_files": write_jsonl(tmp_path / "train.jsonl", prompt_rows(2)),
        "data.prompts_per_step": 2,
        "rollout.samples_per_prompt": 8,
        "rollout.max_response_tokens": 8,
        "rollout.dump": True,
        "reward.function": f"{tmp_path}/reward.py:checksum",
        "reward.workers": 1,
        "actor.lr": 1e-2,
        "trainer.steps": 2,
    }


def scorer(settings, name):
    return settings | {"reward.function": settings["reward.function"].replace("checksum", name)}


def dumped(folder):
    return [read_jsonl(path) for path in sorted((folder / "rollouts").iterdir())]


def test_the_trainer_sees_what_the_engine_sampled(tmp_path, live, llama):
    model = shutil.copytree(llama, tmp_path / "model")
    wishes = {"eos_token_id": [1, *range(900, 1000)], "do_sample": True, "top_k": 2, "repetition_penalty": 1.5}
    (model / "generation_config.json").write_text(json.dumps(wishes))
    live |= {"model.path": model, "rollout.temperature": 0.7, "algorithm.kl_loss_coef": 0.01}
    first, second = run_job(tmp_path / "run", live | {"rollout.embedded_batch": 5, "algorithm.epochs": 2})

    assert max(step["training/rollout_logprobs_diff_max"] for step in (first, second)) < 1e-4
    assert second["actor/kl_loss"] > 0.05  # so the engine got new weights
    rows = dumped(tmp_path / "run")[0]
    tokenizer = tiny.tokenizer()
    assert {row["truncated"] for row in rows} == {True, False}
    for row in rows:
        stops = [token in wishes["eos_token_id"] for token in row["response_ids"]]
        assert stops == [False] * 8 if row["truncated"] else stops.index(True) == len(stops) - 1
        assert row["reward"] == sum(map(ord, row["response"])) % 7 / 7
    assert any(tokenizer.encode(row["response"])[1:] != row["response_ids"] for row in rows if row["truncated"])
    assert first["reward/chars/mean"] == fmean(len(row["response"]) for row in rows)


def test_a_seed_fixes_the_run_on_any_number_of_engines_and_its_dump_replays(tmp_path, live, llama):
    def responses(name):
        return [tuple(row["response_ids"]) for rows in dumped(tmp_path / name) for row in rows]

    live["actor.lr"] = 1e-4
    original = run_job(tmp_path / "one", live)
    run_job(tmp_path / "two", live, ranks=2)
    run_job(tmp_path / "other", live | {"trainer.seed": 1})
    assert responses("one") == responses("two")
    assert len({*responses("one"), *responses("other")}) == 2 * 2 * 2 * 8

    settings = {"model.path": llama, "actor.lr": 1e-4, "rollout.replay_dir": tmp_path / "one/rollouts"}
    for ours, theirs in zip(run_job(tmp_path / "replay", settings), original, strict=True):
        assert {k: v for k, v in theirs.items() if k.startswith(("actor/", "critic/"))}.items() <= ours.items()


def test_validation_scores_every_row_by_its_source_and_reaches_the_loggers(tmp_path, live):
    rows = prompt_rows(7, "left")[:3] + prompt_rows(7, "right")[3:]
    live |= {
        "data.val_files": write_jsonl(tmp_path / "val.jsonl", rows),
        "rollout.val.samples_per_prompt": 3,
        "trainer.steps": 3,
        "trainer.validate_every": 2,
        "trainer.loggers": ["tensorboard", "wandb"],
    }
    metrics = run_job(tmp_path / "run", scorer(live, "index"), ranks=4)
    validated = [step for step in metrics if "val-aux/left/scored" in step]
    assert [step["step"] for step in validated] == [0, 2, 3]
    for step in validated:
        assert (step["val-aux/left/scored"], step["val-aux/right/scored"]) == (9, 12)
        assert (step["val-core/left/reward/mean@3"], step["val-core/right/reward/mean@3"]) == (1, 4.5)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("val-core/right/reward/mean@3")
    assert [(event.step, event.value) for event in events] == [(0, 4.5), (2, 4.5), (3, 4.5)]
    (record,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    assert b"val-core/right/reward/mean@3" in record.read_bytes()


@pytest.mark.parametrize(("temperature", "alike"), [(0.0, True), (1.0, False)])
def test_validation_has_its_own_sampling(tmp_path, live, temperature, alike):
    (tmp_path / "spy.py").write_text(
        "def score(solution_str, data_source, **_):\n"
        "    print(repr(solution_str), file=open(f'{__file__}.{data_source}', 'a'), flush=True)\n"
        "    return 0"
    )
    live |= {
        "data.val_files": write_jsonl(tmp_path / "val.jsonl", prompt_rows(1, "val")),
        "rollout.val": {"samples_per_prompt": 3, "temperature": temperature},
        "reward.function": f"{tmp_path}/spy.py:score",
        "trainer.steps": 1,
    }
    run_job(tmp_path / "run", live)
    assert len(set((tmp_path / "spy.py.val").read_text().splitlines()[:3])) == (1 if alike else 3)


def test_failed_scores_are_counted_and_shown(tmp_path, live):
    metrics = run_job(tmp_path / "run", scorer(live, "picky"))
    assert [step["reward/failed"] for step in metrics] == [8, 8]
    assert "8 of 16 responses could not be scored: 8 x AssertionError: no zeros" in terminal_of(tmp_path / "run")


def test_a_scorer_that_always_fails_stops_the_run(tmp_path, live):
    with pytest.raises(
        RunError, match=r"none of the 16 responses could be scored: 16 x ZeroDivisionError.*train.jsonl"
    ):
        run_job(tmp_path / "run", scorer(live, "broken"))


def leave_out_a_tensor():
    from rlmega.megatron.model import Model

    export = Model.hf_weights
    patch(Model, "hf_weights", lambda self: (item for item in export(self) if "1.self_attn.k_proj" not in item[0]))


def test_a_tensor_left_out_of_the_sync_is_named(tmp_path, live):
    with pytest.raises(RunError, match=r"left out 1 tensor.*model\.layers\.1\.self_attn\.k_proj\.weight"):
        run_job(tmp_path / "run", live, before=leave_out_a_tensor)


@pytest.mark.parametrize(("tp", "lora"), [(1, {}), (2, {}), (1, {"actor.lora.rank": 4})], ids=["alone", "tp", "lora"])
def test_bf16_weights_survive_a_step_at_lr_zero_and_the_first_ratio_is_one(tmp_path, qwen2, tp, lora):
    settings = {
        "model.path": qwen2,
        "model.dtype": "bf16",
        "rollout.replay_dir": write_steps(tmp_path / "replay", uneven_steps(steps=2, groups=2)),
        "algorithm.kl_loss_coef": 1.0,
        "algorithm.kl_loss_estimator": "abs",
        "algorithm.epochs": 2,
        "actor.lr": 0,
        "parallel.tp": tp,
    }
    for step in run_job(tmp_path / "run", settings | lora, tp):
        assert step["actor/grad_norm"] > 0
        assert step["actor/kl_loss"] == step["actor/ppo_kl"] == step["actor/pg_clipfrac"] == 0


def poison_the_first_update_on_rank_one():
    from rlmega.algorithms.advantages import ADVANTAGES

    grpo = ADVANTAGES["grpo"]
    factors = [math.nan]
    ADVANTAGES["grpo"] = lambda *a: grpo(*a) * (factors.pop() if factors and torch.distributed.get_rank() else 1)


def test_a_nan_on_one_rank_skips_the_step_on_all(tmp_path, llama):
    steps = uneven_steps(steps=2)
    clean = assert_trains_like_transformers(tmp_path / "clean", steps, {"model.path": llama})
    settings = {
        "model.path": llama,
        "actor.lr": 3e-4,
        "rollout.replay_dir": write_steps(tmp_path / "replay", steps[:1] + steps),
    }
    skipped, *rest = run_job(tmp_path / "run", settings, 2, poison_the_first_update_on_rank_one)
    assert (skipped["actor/skipped_updates"], skipped["actor/grad_norm"]) == (1, None)
    assert "1 actor update(s) were skipped" in terminal_of(tmp_path / "run")
    assert [step["actor/grad_norm"] for step in rest] == pytest.approx([s["actor/grad_norm"] for s in clean], rel=1e-4)


def move_memory():
    from rlmega.trainer import job

    patch(job, "moves_memory", lambda device: True)


def test_offloading_every_model_between_its_uses_changes_nothing(tmp_path, qwen2):
    settings = PPO | {"model.path": qwen2, "algorithm.updates_per_step": 2}
    assert_trains_like_transformers(tmp_path, uneven_steps(), settings, ranks=2, before=move_memory)


def test_the_critics_explained_variance_rises_on_samples_it_has_not_seen(tmp_path, llama):
    steps = uneven_steps(steps=12, groups=6, lengths=(3, 6))
    for row in (row for rows in steps for row in rows):
        row["prompt_ids"], row["reward"] = [10 + row["group"] % 2] * 4, row["group"] % 2
    settings = {
        "model.path": llama,
        "rollout.replay_dir": write_steps(tmp_path / "replay", steps),
        "algorithm.advantage": "gae",
        "trainer.critic_warmup": 12,
        "critic.lr": 3e-3,
    }
    explained = [step["critic/vf_explained_var"] for step in run_job(tmp_path / "run", settings)]
    assert explained[0] < 0.01 and min(explained[-3:]) > 0.7
