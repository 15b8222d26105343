"""What benchmarks/flagship.py's comparison rests on: verl gets the same job, and the readings are what they say."""

import importlib
import shlex
from pathlib import Path

import pytest
import tiny

from rlmega.commands.main import main
from rlmega.config.load import load_config
from rlmega.config.schema import leaves

LEARNED_FROM = ("model.path", "data.", "algorithm.", "actor.", "rollout.", "trainer.steps", "trainer.validate_every")


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_verls_command_translates_back_into_the_recipe(benchmark, tmp_path, capsys):
    flagship = benchmark("flagship")
    ours = load_config(flagship.RECIPE, [*flagship.shared_settings(tmp_path), "rollout.temperature=0.8"])
    words = [*benchmark("trainers").verl_tuning(), *flagship.verl_settings(ours)]
    (tmp_path / "verl.sh").write_text(f"python -m verl.trainer.main_ppo {shlex.join(words)}\n")
    with pytest.raises(SystemExit, match="0"):
        main(["from-verl", str(tmp_path / "verl.sh")])
    (tmp_path / "verl.yaml").write_text(capsys.readouterr().out)
    theirs = {name: value for name, _, value in leaves(load_config(tmp_path / "verl.yaml"))}
    different = {name for name, _, value in leaves(ours) if name.startswith(LEARNED_FROM) and theirs[name] != value}
    assert different == {"rollout.backend", "rollout.sglang.args"}  # `auto` by name, and flags that rlmega sets itself


def test_a_change_that_verl_would_not_get_is_refused(benchmark):
    benchmark("flagship").check_shared(["actor.lr=1e-5"])
    with pytest.raises(SystemExit, match=r"verl would run without algorithm\.loss=gspo"):
        benchmark("flagship").check_shared(["actor.lr=1e-5", "algorithm.loss=gspo"])


def test_under_verl_too_a_response_that_fills_the_limit_scores_nothing(benchmark, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    response = "Answer: 12 30"
    tokens = len(tokenizer.encode(response, add_special_tokens=False))
    score = benchmark("flagship_reward").compute_score
    assert score(response, "12 30", str(tmp_path / "tokenizer.json"), limit=tokens + 1)["correct"] == 1
    assert score(response, "12 30", str(tmp_path / "tokenizer.json"), limit=tokens)["score"] == 0


@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("Sorted, they are [12, 30, 47]. Then 5 more", True),
        ("Take 12, leaving 47 30\nTake 30, leaving 47\nTake 47, leaving nothing\nAnswer: 12 30", True),
        ("Take 12, leaving 47 30\nTake 47, leaving 30\nTake 30, leaving nothing\nAnswer: 12 47 30", False),
        ("Answer: 112 30 47", False),
    ],
)
def test_the_lenient_reading_takes_the_order_in_any_form(benchmark, response, right):
    assert benchmark("flagship_answers").lenient(response, "12 30 47") == right


def test_the_time_to_the_goal_is_that_of_the_first_validation_to_reach_it(benchmark):
    flagship = benchmark("flagship")
    step = {"timing_s/step": 4}
    rows = [{flagship.ACCURACY: 0.2}, step, *(step | {flagship.ACCURACY: share} for share in (0.4, 0.6, 0.55))]
    result = benchmark("trainers").Result(rows, [10, 15, 20, 25, 30])
    assert flagship.describe(result) == ["20.0%", "55.0%", "25", "30", "16"]
