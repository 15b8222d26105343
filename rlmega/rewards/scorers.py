"""The built-in scorers, chosen by a row's data_source."""

import itertools
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from rlmega.config.rl import RewardConfig
from rlmega.errors import InputError, did_you_mean

_NUMBER = r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"


def gsm8k(solution_str: str, ground_truth: Any, method: str = "strict", **_: Any) -> dict[str, float]:
    """`strict` reads the number after the last ####, `flexible` the last number anywhere. Both are logged."""
    truth = number(ground_truth)
    marked, anywhere = (re.findall(pattern, solution_str) for pattern in (rf"####\s*\$?({_NUMBER})", _NUMBER))
    verdicts = {
        name: float(bool(found) and number(found[-1]) == truth)
        for name, found in (("strict", marked), ("flexible", anywhere))
    }
    if method not in verdicts:
        raise ValueError(f"method must be strict or flexible, not {method!r}")
    return {"score": verdicts[method], **verdicts}


def math(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 if math-verify finds the response's answer equal to the ground truth, which is LaTeX."""
    from math_verify import parse, verify

    if isinstance(ground_truth, float):  # LaTeX would read the e of 1e-05 as Euler's number
        ground_truth = f"{number(ground_truth):f}"
    # Its own time limits are off: they score a slow answer 0, where the worker pool reports a failure.
    truth = parse(f"\\boxed{{{str(ground_truth).strip().strip('$')}}}", parsing_timeout=None)
    if not truth:
        raise ValueError(f"math-verify cannot read the ground truth {ground_truth!r}")
    return float(verify(truth, parse(solution_str, parsing_timeout=None), timeout_seconds=None))


def geo3k(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    """0.9 if the last box holds the answer, and 0.1 for reasoning between <think> tags before a box."""
    solution_str = solution_str.replace("°", "^\\circ")  # math-verify reads only LaTeX's degrees
    before, opening, rest = solution_str.rpartition("\\boxed{")
    depths = itertools.accumulate((letter == "{") - (letter == "}") for letter in rest)
    end = next((place for place, depth in enumerate(depths) if depth < 0), None) if opening else None
    correct = 0.0 if end is None else math(f"\\boxed{{{rest[:end]}}}", ground_truth)
    tidy = float(end is not None and before.lstrip().startswith("<think>") and "</think>" in before)
    return {"score": 0.9 * correct + 0.1 * tidy, "correct": correct, "format": tidy}


def sums(solution_str: str, ground_truth: Any, **_: Any) -> dict[str, float]:
    """1 for the right number alone, and half marks if it is the last number among other words."""
    found = re.findall(_NUMBER, solution_str)
    correct = bool(found) and number(found[-1]) == number(ground_truth)
    brief = bool(found) and solution_str.strip().removesuffix(".") == found[-1]
    return {"score": correct * (1.0 if brief else 0.5), "correct": correct, "brief": brief}


def sorting(solution_str: str, ground_truth: Any, truncated: bool = False, **_: Any) -> dict[str, float]:
    """Half for the exact answer, and half for the share of digits that are in place."""
    wanted = re.findall(r"\d", str(ground_truth))
    given = [] if truncated else re.findall(r"\d", solution_str)
    in_place = sum(a == b for a, b in zip(given, wanted, strict=False)) / max(len(given), len(wanted))
    correct = float(given == wanted)
    return {"score": (correct + in_place) / 2, "correct": correct}


def number(text: Any) -> Decimal:
    try:
        if (value := Decimal(str(text).replace(",", ""))).is_finite():
            return value
    except InvalidOperation:
        pass
    raise ValueError(f"{text!r:.80} is not a number")


_MATH_SOURCES = ("math", "math_dapo", "lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
SCORERS: dict[str, Callable[..., Any]] = {
    "openai/gsm8k": gsm8k,
    "gsm8k": gsm8k,
    "hiyouga/geometry3k": geo3k,
    "geo3k": geo3k,
    "sums": sums,
    "sorting": sorting,
}
SCORERS.update(dict.fromkeys(_MATH_SOURCES, math))


def by_data_source(data_source: str, **arguments: Any) -> Any:
    return SCORERS[data_source](**arguments)


BUILT_IN: dict[str, Callable[..., Any]] = {scorer.__name__: scorer for scorer in (gsm8k, math, geo3k, sums, sorting)}


def scorer_for(data_source: str, config: RewardConfig) -> str:
    """The scorer of rows with that data_source: a name in BUILT_IN, or `file.py:name`."""
    if data_source in config.by_source:
        return str(config.by_source[data_source])
    if config.function:
        return config.function
    if data_source in SCORERS:
        return SCORERS[data_source].__name__
    raise InputError(f"no built-in scorer has the data_source {data_source!r}.{did_you_mean(data_source, SCORERS)}")
