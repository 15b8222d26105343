"""The built-in scorers, and users' functions that misbehave."""

import contextlib

import pytest

from rlmega.config.rl import RewardConfig
from rlmega.data.rows import Row
from rlmega.errors import InputError
from rlmega.rewards.checks import check_scorable
from rlmega.rewards.pool import RewardPool
from rlmega.rewards.score import Response, Turn

FUNCTIONS = """
import asyncio, os, sys
from neighbour import HALF

def moody(solution_str, **_):
    if solution_str == "loop":
        while True: pass
    if solution_str == "exit": sys.exit(0)
    if solution_str == "crash": os.abort()
    return {"fine": HALF, "nan": float("nan"), "none": None, "text": "1", "no score": {"acc": 1}}[solution_str]

async def detailed(data_source, solution_str, ground_truth, extra_info, bonus):
    await asyncio.sleep(0)
    return {"score": extra_info["base"] + bonus, "hit": solution_str == ground_truth, "note": data_source}

def narrow(solution_str): ...
"""


def row(source="gsm8k", truth="4"):
    return Row("rows.jsonl, line 3", "prompt", source, truth, {"base": 2})


def said(text):
    return Response((Turn(text),), truncated=False)


@pytest.fixture
def pool_of(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    (tmp_path / "neighbour.py").write_text("HALF = 0.5")
    (tmp_path / "broken.py").write_text("\nimport not_installed")
    return lambda name, **more: contextlib.closing(RewardPool(RewardConfig(f"{tmp_path}/{name}", workers=2, **more)))


def test_math_through_a_worker():
    cases = {r"So \boxed{0.5}": 1, r"$\boxed{\frac{2}{4}}$": 1, r"\boxed{\frac{1}{3}}": 0, "no idea": 0}
    with contextlib.closing(RewardPool(RewardConfig(workers=1))) as pool:
        scores = {text: pool.submit(row("lighteval/MATH", r"\frac{1}{2}"), said(text)).result().value for text in cases}
    assert scores == cases


def test_a_number_too_large_to_work_out_is_a_failed_response_and_holds_up_no_other():
    with contextlib.closing(RewardPool(RewardConfig(workers=1, timeout_s=2))) as pool:
        tower, plain = (pool.submit(row("math"), said(text)) for text in (r"\boxed{9^{9^{9^9}}}", r"\boxed{4}"))
        assert tower.result().value is None and "no answer in 2 s" in tower.result().error
        assert plain.result().value == 1


def test_an_async_function_with_its_own_arguments_and_numbers(pool_of):
    with pool_of("mine.py:detailed", kwargs={"bonus": 0.25}) as pool:
        score = pool.submit(row(), said("4")).result()
    assert (score.value, score.extras, score.error) == (2.25, {"hit": 1.0}, None)


def test_a_scorer_that_misbehaves_costs_one_sample(pool_of):
    causes = {
        "loop": "no answer in 1 s",
        "exit": "SystemExit",
        "crash": "process ended",
        "raise": "KeyError: 'raise'",
        **dict.fromkeys(["nan", "none", "text", "no score"], "not a finite number"),
    }
    with pool_of("mine.py:moody", timeout_s=1) as pool:
        pairs = {text: (pool.submit(row(), said(text)), pool.submit(row(), said("fine"))) for text in causes}
        for text, (bad, good) in pairs.items():
            assert bad.result(60).value is None and causes[text] in bad.result().error
            assert good.result(60).value == 0.5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py", "Write it as file.py:name"),
        ("gone.py:moody", "does not exist"),
        ("mine.py:mody", "Did you mean moody"),
        ("mine.py:narrow", "must take the keywords data_source"),
        ("broken.py:score", "fails at line 2: ModuleNotFoundError"),
    ],
)
def test_a_function_that_cannot_be_used_is_named(pool_of, name, message):
    with pytest.raises(InputError, match=message):
        pool_of(name)


@pytest.mark.parametrize(
    ("bad", "kwargs", "message"),
    [
        (row("gsm8"), {}, "line 3: no built-in scorer.*Did you mean gsm8k"),
        (row(truth=None), {}, "line 3 has no reward_model.ground_truth"),
        (row(truth="so it is 4"), {}, "line 3: the ground truth .* is not a number"),
        (row(), {"metod": "strict"}, "reward.kwargs.metod is read by none"),
        (row(), {"method": "loose"}, "must be strict or flexible"),
    ],
)
def test_what_could_never_be_scored_is_found_before_training(bad, kwargs, message):
    with pytest.raises(InputError, match=message):
        check_scorable([row(), bad], RewardConfig(kwargs=kwargs))
