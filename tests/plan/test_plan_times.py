"""The model of a step's time: against the runs of docs/benchmarks.md, and in what it advises."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from rlmega.config.load import load_config
from rlmega.plan import search
from rlmega.plan.phases import Estimate
from rlmega.plan.scenario import GIB, Cluster, open_scenario
from rlmega.plan.timing import step_time

QWEN = json.loads((Path(__file__).parents[2] / "docs/shapes/Qwen2-7B/config.json").read_text())
SMALL = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
SHAPES = {"7b": QWEN, "1.5b": QWEN | SMALL | {"vocab_size": 151936, "tie_word_embeddings": True}}
H200 = Cluster(1, 1, 139.8 * GIB)


def scenario(folder, shape, cluster, mean, *overrides):
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    config = load_config("gsm8k_grpo_qwen25_05b", [f"model.path={folder}", "algorithm.updates_per_step=1", *overrides])
    return replace(open_scenario(config, "ppo", cluster), mean_response=mean)


@pytest.mark.parametrize(
    ("prompt", "response", "generation", "training", "step"),
    [(1024, 512, 4.39, 4.71, 9.46), (128, 2048, 16.26, 16.15, 32.70)],
)
def test_it_gives_the_measured_steps(tmp_path, prompt, response, generation, training, step):
    sizes = f"data.max_prompt_tokens={prompt}", f"rollout.max_response_tokens={response}"
    job = scenario(tmp_path, "1.5b", H200, None, "data.prompts_per_step=32", "rollout.samples_per_prompt=8", *sizes)
    time = step_time(Estimate(job))
    assert (time.generation, time.training, time.total) == pytest.approx((generation, training, step), rel=0.15)


@pytest.mark.parametrize(
    ("bound", "generation", "training", "step"),
    [(0, 19.35, 8.51, 28.22), (2, 8.58, 8.90, 17.82), (8, 7.27, 8.36, 15.95)],
)
def test_it_gives_the_measured_steps_with_long_tails(tmp_path, bound, generation, training, step):
    sizes = "data.prompts_per_step=32", "rollout.samples_per_prompt=8", "data.max_prompt_tokens=256"
    rollout = "rollout.max_response_tokens=6144", f"rollout.max_staleness={bound}", "rollout.memory_fraction=0.3"
    job = scenario(tmp_path, "1.5b", H200, 1000, *sizes, *rollout, "actor.tokens_per_microbatch=8192")
    time = step_time(Estimate(job))
    assert (time.generation, time.training, time.total) == pytest.approx((generation, training, step), rel=0.2)
    assert time.total == pytest.approx(step, rel=0.08)


def best(*arguments):
    return search.ranked(search.search(scenario(*arguments)))[0].job


def test_long_responses_get_an_engine_with_room_for_their_cache(tmp_path):
    def engine(mean):
        return best(
            tmp_path,
            "7b",
            Cluster(4, 4, 40 * GIB),
            mean,
            f"rollout.max_response_tokens={2 * mean}",
            "actor.lora.rank=8",
        )

    assert engine(128).config.rollout.tp == 1 < engine(8000).config.rollout.tp


def test_engines_get_gpus_of_their_own_only_where_they_can_run_beside_the_trainer(tmp_path):
    def apart(staleness):
        settings = "rollout.max_response_tokens=16000", "data.prompts_per_step=32", f"rollout.max_staleness={staleness}"
        return best(tmp_path, "7b", Cluster(8, 8, 80 * GIB), 3000, *settings).config.rollout.gpus

    assert apart(0) == 0 < apart(4)
