"""Whole jobs whose generation runs ahead of their training, with the embedded engine."""

import functools
import os
import random
import re
import signal
import threading
import time

import pytest
import torch
from faults import patch
from ranks import configure, run_job, terminal_of
from saving import command, overrides
from streaming import (
    StaleTrainer,
    assert_stream_follows_transformers,
    draw_slowly,
    dumped,
    long_tailed,
    prompts_of,
    spans_versions,
)
from tiny import classifier, prompt_rows, read_jsonl, tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

SLOW_TOOL = """
import asyncio, pathlib

async def converse(chat):
    await chat.generate()
    if chat.row.extra_info["index"] == 0:  # it ends only once step 1 has been trained and logged
        while not pathlib.Path({metrics!r}).exists() or not pathlib.Path({metrics!r}).read_text():
            await asyncio.sleep(0.02)
    if not chat.truncated:
        chat.add({{"role": "user", "content": "more"}})
    if not chat.truncated:
        await chat.generate()
"""


def first_prompts(count):
    encode = functools.partial(tokenizer().apply_chat_template, add_generation_prompt=True)
    return sorted(tuple(encode(row["prompt"])["input_ids"]) for row in prompt_rows(count))


@pytest.fixture
def settings(tmp_path, llama):
    return long_tailed(tmp_path, llama) | {"data.shuffle": False}


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (4, {"parallel.tp": 2, "algorithm.kl_loss_coef": 0.01}),
        (2, {"algorithm.old_logprobs": "trainer", "algorithm.updates_per_step": 2}),
        (2, {"algorithm.loss": "gspo", "parallel.pp": 2}),
        (1, {"algorithm.advantage": "remax"}),
        (1, {"algorithm.advantage": "gae"}),
    ],
    ids=["ratio", "weights", "gspo", "remax", "ppo"],
)
def test_tokens_have_their_versions_logprobs_and_the_gradient_is_that_of_transformers(tmp_path, settings, ranks, more):
    settings |= more
    metrics = run_job(tmp_path / "run", settings, ranks, draw_slowly)
    weighted = {"algorithm.importance.mode": "truncate"} if "algorithm.old_logprobs" in more else {}
    steps = assert_stream_follows_transformers(tmp_path / "run", settings | weighted, metrics)
    assert max(row["rollout/staleness/max"] for row in metrics) > 0
    if "remax" not in more.values():  # whose greedy responses all end at the limit, and so at once
        assert any(spans_versions(row) for rows in steps for row in rows)
    assert sorted(prompts_of(steps)) == first_prompts(10)
    assert ("timing_s/old_log_prob" in metrics[-1]) == (bool(weighted) or "algorithm.loss" in more)
    if "algorithm.advantage" not in more:  # all that was drawn was trained, so nothing was admitted in vain
        trained = sum(len(row["response_ids"]) for rows in steps for row in rows)
        assert sum(row["perf/generated_tokens"] for row in metrics) == trained


def test_a_stream_that_branches_under_other_weights_repeats_and_skips_no_row(tmp_path, settings):
    rows = [{"prompt": f"{name} {number}", "data_source": name} for name in "ab" for number in range(20)]
    settings |= {"data.train_files": write_jsonl(tmp_path / "two.jsonl", rows), "trainer.save_every": 2}
    settings |= {"trainer.keep_checkpoints": 3}
    run_job(tmp_path / "run", settings | {"data.weights": {"a": 1, "b": 0}, "trainer.steps": 4}, before=draw_slowly)
    settings |= {"data.weights": {"a": 1, "b": 1}, "trainer.branch_from": tmp_path / "run/global_step_2"}
    run_job(tmp_path / "branch", settings | {"trainer.steps": 6}, before=draw_slowly)
    run_job(tmp_path / "branch", settings | {"trainer.steps": 8}, before=draw_slowly)
    steps = [read_jsonl(tmp_path / f"{'run' if n < 3 else 'branch'}/rollouts/step_{n}.jsonl") for n in range(1, 9)]
    trained = [re.findall(r"([ab]) (\d+)", tokenizer().decode(prompt))[0] for prompt in prompts_of(steps)]
    for name in "ab":
        numbers = sorted(int(number) for own, number in trained if own == name)
        assert numbers == list(range(len(numbers))) and len(numbers) >= 4


def test_a_run_that_gains_weights_goes_on_where_it_was(tmp_path, settings):
    settings |= {"trainer.save_every": 1, "rollout.max_staleness": 0}
    run_job(tmp_path / "run", settings | {"trainer.steps": 1})
    run_job(
        tmp_path / "run", settings | {"trainer.steps": 2, "data.weights": {"sums": 1}, "trainer.accept_changes": True}
    )
    assert sorted(prompts_of(dumped(tmp_path / "run"))) == first_prompts(4)


def say_each_activity():
    from rlmega.runs.display import Display

    draw_slowly()
    patch(Display, "doing", Display.say)


def test_the_user_sees_how_many_groups_are_finished(tmp_path, settings):
    run_job(tmp_path / "run", settings | {"trainer.steps": 1, "data.prompts_per_step": 8}, before=say_each_activity)
    counts = re.findall(r"(\d) of 8 groups finished", terminal_of(tmp_path / "run"))
    assert counts == sorted(counts) and len(set(counts)) > 1


def pause_late():
    from rlmega.trainer.handoff import Handoff

    draw_slowly()
    patch(Handoff, "expect", lambda *_: time.sleep(1))  # in which the engine draws the next steps' responses


def test_tokens_drawn_after_a_step_has_its_groups_count_with_their_time(tmp_path, settings):
    metrics = run_job(tmp_path / "run", settings | {"trainer.steps": 3}, before=pause_late)
    assert metrics[1]["perf/generated_tokens"] > 0
    for row in metrics[1:]:
        assert row["rollout/tokens_per_s"] <= row["perf/generated_tokens"] / (1 + row["timing_s/gen"])


def test_a_stale_dump_replays_as_it_was_trained(tmp_path, settings):
    live = run_job(tmp_path / "run", settings, before=draw_slowly)
    same = {name: settings[name] for name in ("model.path", "actor.lr")}
    replayed = run_job(tmp_path / "again", same | {"rollout.replay_dir": tmp_path / "run/rollouts"})
    assert max(row["rollout/staleness/max"] for row in live) > 0
    for name in ("actor/grad_norm", "actor/pg_loss", "rollout/staleness/mean"):
        assert [row[name] for row in replayed] == pytest.approx([row[name] for row in live], rel=1e-5, abs=1e-7)


def test_a_tool_in_mid_call_holds_up_neither_a_sync_nor_the_end(tmp_path, settings):
    (tmp_path / "agent.py").write_text(SLOW_TOOL.format(metrics=str(tmp_path / "run/metrics.jsonl")))
    settings |= {"rollout.function": f"{tmp_path}/agent.py:converse", "rollout.max_response_tokens": 80}
    metrics = run_job(tmp_path / "run", settings, ranks=2, before=draw_slowly)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics)
    assert sorted(prompts_of(steps)) == first_prompts(10)
    (held_up,) = first_prompts(1)
    assert any(spans_versions(row) for rows in steps[1:] for row in rows if tuple(row["prompt_ids"]) == held_up)


def expect_validation_to_have_its_steps_version():
    from rlmega.rollout.live import LiveSource

    draw_slowly()
    generate = LiveSource._all_of

    def generate_and_look(self, step, requests):
        scored = generate(self, step, requests)
        assert {version for sample in scored.samples for version in sample.versions} == {step}
        return scored

    patch(LiveSource, "_all_of", generate_and_look)


def test_validation_sees_one_version_and_costs_training_no_sample(tmp_path, settings):
    val = {"data.val_files": write_jsonl(tmp_path / "val.jsonl", prompt_rows(6)), "trainer.validate_every": 1}
    metrics = run_job(tmp_path / "run", settings | val, before=expect_validation_to_have_its_steps_version)
    assert [row["val-aux/sums/scored"] for row in metrics] == [6] * 6
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics)
    assert sorted(prompts_of(steps)) == first_prompts(10)
    assert any(spans_versions(row) for rows in steps for row in rows)


def test_dynamic_sampling_replaces_groups_from_the_stream(tmp_path, settings):
    rule = (
        "def score(solution_str, extra_info, **_):\n    return extra_info['index'] % 3 and sum(map(ord, solution_str))"
    )
    (tmp_path / "reward.py").write_text(rule + " / 9999\n")
    settings |= {"algorithm.refill_rounds": 4}
    metrics = run_job(tmp_path / "run", settings, ranks=2, before=draw_slowly)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics)
    admitted = 10 + int(sum(row["refill/prompts"] for row in metrics))
    encode = functools.partial(tokenizer().apply_chat_template, add_generation_prompt=True)
    rows = [row for index, row in enumerate(prompt_rows(admitted)) if index % 3]
    assert sorted(prompts_of(steps)) == sorted(tuple(encode(row["prompt"])["input_ids"]) for row in rows)
    assert "still have equal scores" not in terminal_of(tmp_path / "run")


def test_a_reward_model_scores_each_group_with_its_own_prompt(tmp_path, settings):
    folder = classifier(tmp_path / "classifier")
    settings |= {"reward.model.path": folder, "reward.model.max_tokens": 256, "reward.model.alone": True}
    del settings["reward.function"]
    metrics = run_job(tmp_path / "run", settings, ranks=2, before=draw_slowly)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    encode = functools.partial(tokenizer().apply_chat_template, add_generation_prompt=True)
    asked = {tuple(encode(row["prompt"])["input_ids"]): row["prompt"] for row in prompt_rows(10)}
    for row in steps[1] + steps[-1]:
        chat = [*asked[tuple(row["prompt_ids"])], {"role": "assistant", "content": row["response"]}]
        ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_tensors="pt")["input_ids"]
        assert row["reward"] == pytest.approx(model(ids).logits.item(), abs=1e-4)


def die_at_a_random_moment(seed):
    """Some time into the third step that this start runs, while responses are in flight."""
    from rlmega.rollout.live import LiveSource

    draw_slowly()
    collect = LiveSource.collect
    seen = []

    def collect_and_die(self, step):
        seen.append(step)
        if len(seen) == 3 and os.environ["RANK"] == str(seed % 2):
            threading.Timer(random.Random(seed).uniform(0, 0.5), os.kill, (os.getpid(), signal.SIGKILL)).start()
        return collect(self, step)

    patch(LiveSource, "collect", collect_and_die)


def test_killed_at_random_moments_a_run_trains_on_each_prompt_once(tmp_path, settings):
    arguments = overrides(tmp_path / "run", settings | {"trainer.steps": 12, "trainer.save_every": 1})
    for seed in range(3):
        assert command(*arguments, ranks=2, before=functools.partial(die_at_a_random_moment, seed)).code
    outcome = command(*arguments, before=draw_slowly)
    assert outcome.code == 0 and "resum" in outcome.out, outcome.err
    steps = dumped(tmp_path / "run")
    assert sorted(prompts_of(steps)) == first_prompts(24)
    assert_stream_follows_transformers(tmp_path / "run", settings, read_jsonl(tmp_path / "run/metrics.jsonl"))


@pytest.mark.parametrize("against", ["auto", "rollout"])
def test_fp8_samples_from_rounded_weights_and_is_corrected_once(tmp_path, settings, against):
    settings |= {"rollout.quantization": "fp8", "rollout.max_staleness": 0, "algorithm.old_logprobs": against}
    (metrics,) = run_job(tmp_path / "run", settings | {"trainer.steps": 1})
    (rows,) = dumped(tmp_path / "run")

    model = AutoModelForCausalLM.from_pretrained(settings["model.path"]).requires_grad_(False)
    for name, matrix in model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = matrix.abs().amax(1, keepdim=True) / 448
            matrix.copy_((matrix / scale).to(torch.float8_e4m3fn).float() * scale)
    for row in rows:
        logits = model(torch.tensor([row["prompt_ids"] + row["response_ids"]])).logits[0, len(row["prompt_ids"]) - 1 :]
        expected = logits[:-1].log_softmax(-1).gather(1, torch.tensor(row["response_ids"])[:, None])[:, 0]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert metrics["training/rollout_logprobs_diff_mean"] > 1e-2

    weighted = {"algorithm.old_logprobs": "trainer", "algorithm.importance.mode": "truncate"}
    plain = StaleTrainer(configure(tmp_path / "plain", settings | (weighted if against == "auto" else {})), 1)
    assert metrics["actor/grad_norm"] == pytest.approx(plain.step(rows)["actor/grad_norm"], rel=1e-4)


def test_rows_that_fail_at_once_are_no_outage(tmp_path, llama):
    (tmp_path / "agent.py").write_text(
        "import asyncio\n"
        "rows = {}\n"
        "async def converse(chat):\n"
        "    if rows.setdefault(repr(chat.row), len(rows)) % 3 == 0:\n"
        "        raise KeyError('no such environment')\n"
        "    await asyncio.sleep(1)\n"
        "    await chat.generate()\n"
    )
    settings = long_tailed(tmp_path, llama) | {"rollout.function": f"{tmp_path}/agent.py:converse"}
    assert len(run_job(tmp_path / "run", settings | {"rollout.max_staleness": 4})) == 5
    assert sum(row["reward"] is None or bool(row.get("error")) for rows in dumped(tmp_path / "run") for row in rows)
