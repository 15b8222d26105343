"""The actor trains the policy that drew the samples: over their sampling sets, and through their experts."""

import itertools
import random

import numpy as np
import pytest
import torch
from plain import TOLERANCE, assert_trains_like_transformers
from ranks import configure, run_job, terminal_of
from recipes import GRPO, PPO, layout, overrides, tiny
from records import RoutedTrainer, assert_first_routes_are_kept, assert_sets_are_the_nucleus, routes_of
from streaming import assert_stream_follows_transformers, draw_slowly, dumped, long_tailed, spans_versions
from tiny import uneven_steps, with_sets, write_steps
from transformers import AutoModelForCausalLM

from rlmega.errors import InputError
from rlmega.models.blocks import Routing
from rlmega.rollout.dumps import read_step, write_step

REPLAYS = {"actor.replay_routing": True}
TWO_TURNS = """
async def converse(chat):
    await chat.generate()
    if not chat.truncated:
        chat.add({"role": "user", "content": "?"})
    if not chat.truncated:
        await chat.generate()
"""


def with_routes(steps, layers, experts, top_k):
    """At random. The prompts of a group have two routings, which differ in their last token."""
    rng = random.Random(0)

    def routes(tokens):
        return [[rng.sample(range(experts), top_k) for _ in range(layers)] for _ in range(tokens)]

    for rows in steps:
        prompts = {row["group"]: (routes(len(row["prompt_ids"]) - 1), routes(2)) for row in rows}
        for row in rows:
            start, ends = prompts[row["group"]]
            row["routes"] = [*start, rng.choice(ends), *routes(len(row["response_ids"]) - 1)]
    return steps


def test_top_p_and_top_k_under_tp(tmp_path, qwen2):
    cuts = {"rollout.top_p": 0.8, "rollout.top_k": 20, "rollout.temperature": 0.2, "rollout.max_staleness": 0}
    settings = long_tailed(tmp_path, qwen2) | cuts | {"parallel.tp": 2, "trainer.steps": 2, "actor.lr": 3e-5}
    metrics = run_job(tmp_path / "run", settings, ranks=2)
    first, _ = assert_stream_follows_transformers(tmp_path / "run", settings, metrics)
    assert "rollout.top_" not in terminal_of(tmp_path / "run")

    model = AutoModelForCausalLM.from_pretrained(qwen2)
    for row in first:
        assert_sets_are_the_nucleus(model, row, 0.8, 20, temperature=0.2)
    sizes = {len(ids) for row in first for ids in row["sampling_sets"]}
    assert min(sizes) < 5 and max(sizes) == 20  # so each cut has been the narrower


def test_top_p_alone_keeps_at_most_512(tmp_path, qwen2):
    settings = long_tailed(tmp_path, qwen2) | {"rollout.top_p": 0.99, "trainer.steps": 1}
    (step,) = run_job(tmp_path / "run", settings)
    assert {len(ids) for row in dumped(tmp_path / "run")[0] for ids in row["sampling_sets"]} == {512}
    assert step["training/rollout_logprobs_diff_max"] < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [(GRPO | layout(tp=2, cp=2) | {"algorithm.updates_per_step": 2}, 4), (PPO, 1)],
    ids=["kl-loss-and-entropy", "kl-reward"],
)
def test_the_kl_and_the_entropy_stay_over_the_whole_vocabulary(tmp_path, llama, settings, ranks):
    assert_trains_like_transformers(tmp_path, with_sets(uneven_steps(2)), settings | {"model.path": llama}, ranks)


@pytest.mark.parametrize(
    ("family", "shape", "settings", "ranks"),
    [
        ("qwen3_moe", (4, 4, 2), layout(pp=2, cp=2, ep=2) | {"actor.recompute": True}, 4),
        (
            "deepseek_v3",
            (3, 16, 3),
            layout(tp=2, pp=2, vpp=2) | overrides({"recompute_granularity": "selective", "recompute_modules": ["moe"]}),
            4,
        ),
    ],
    ids=["pp-cp-ep", "tp-vpp"],
)
def test_routes_that_differ_on_purpose(tmp_path, family, shape, settings, ranks):
    settings = GRPO | REPLAYS | settings | {"model.path": tiny(tmp_path, family)}
    first, _ = assert_trains_like_transformers(tmp_path, with_routes(uneven_steps(2), *shape), settings, ranks)
    assert first["actor/kl_loss"] > 10 * TOLERANCE  # the reference has the same weights, and makes its own choice


def test_a_cut_response_keeps_its_first_routes_over_several_turns(tmp_path):
    (tmp_path / "turns.py").write_text(TWO_TURNS)
    settings = long_tailed(tmp_path, tiny(tmp_path, "qwen2_moe")) | REPLAYS | {"rollout.top_k": 300, "actor.lr": 3e-3}
    settings |= {"rollout.function": f"{tmp_path}/turns.py:converse", "rollout.max_response_tokens": 60}
    metrics = run_job(tmp_path / "run", settings, before=draw_slowly)
    trainer = RoutedTrainer(configure(tmp_path / "plain", settings), 5)
    steps = assert_stream_follows_transformers(tmp_path / "run", settings, metrics, trainer=lambda *_: trainer)
    rows = list(itertools.chain(*steps))
    assert sum(assert_first_routes_are_kept(row, trainer.versions) for row in rows) > 0
    assert any(spans_versions(row) and "loss_mask" in row for row in rows)

    replayed = run_job(
        tmp_path / "again", settings | {"rollout.backend": "replay", "rollout.replay_dir": tmp_path / "run/rollouts"}
    )
    assert [step["actor/grad_norm"] for step in replayed] == [step["actor/grad_norm"] for step in metrics]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3", "glm4_moe_lite", "qwen3_5_moe_text"])
def test_the_embedded_engine_records_each_familys_routes(tmp_path, family):
    model = tiny(tmp_path, family)
    settings = long_tailed(tmp_path, model) | REPLAYS | {"trainer.steps": 1, "rollout.max_response_tokens": 6}
    (step,) = run_job(tmp_path / "run", settings)
    assert step["training/rollout_logprobs_diff_max"] < TOLERANCE
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert all(row["routes"] == routes_of(plain, row).tolist() for row in dumped(tmp_path / "run")[0])


ROW = {"group": 0, "prompt_ids": [5, 6], "response_ids": [7, 8], "reward": 1}
ROW |= {"sampling_sets": [[9, 7], []], "routes": [[[0, 299]], [[1, 2]], [[0, 3]]]}
ROUTING = Routing(layers=(1,), experts=300, per_token=2)


def test_a_dump_keeps_them(tmp_path):
    (sample,) = read_step(write_steps(tmp_path, [[ROW]]), 1, 10, ROUTING)
    assert sample.routes.dtype == np.int16
    write_step(tmp_path / "run/rollouts", 1, [sample])
    assert dumped(tmp_path / "run") == [[ROW | {"truncated": False, "episode": 0}]]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sampling_sets", [[7]], "must be 2 lists"),
        *(("sampling_sets", [[7], ids], "set 2 must be") for ids in ([7], [8, 8], [8, 10], [8, -1], [8.0], 8, "8")),
        ("routes", None, "has no routes"),
        *(
            ("routes", [[[0, 1]], [[0, 1]], last], "3 tokens")
            for last in ([[1, 1]], [[0, 300]], [[0]], [[0, 1.5]], None)
        ),
        *(("routes", routes, "3 tokens") for routes in ([[[0, 1]]] * 4, [], "AAAA", 3, {})),
    ],
)
def test_bad_ones_are_named(tmp_path, key, value, message):
    with pytest.raises(InputError, match=f"step_1.jsonl.*{message}"):
        read_step(write_steps(tmp_path, [[ROW | {key: value}]]), 1, 10, ROUTING)
