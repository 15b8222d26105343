"""The quick start's task: four different digits, to be written in order."""

import itertools
import random
from typing import Any

_HELD_OUT_SETS = 50  # of the 210 sets of four digits
_TEST_ORDERS = 2  # prompts for each held-out set
_TRAIN_ORDERS = 8
_EXAMPLE = (7, 2, 9, 4)  # worked in every prompt, so its set is never asked

Digits = tuple[int, ...]


def train_rows() -> list[dict[str, Any]]:
    return _rows(_sets()[_HELD_OUT_SETS:], _TRAIN_ORDERS)


def test_rows() -> list[dict[str, Any]]:
    return _rows(_sets()[:_HELD_OUT_SETS], _TEST_ORDERS)


def _sets() -> list[Digits]:
    """Split by set, so that `3 1 2 0` is never trained on while `2 0 1 3` is held out."""
    sets: list[Digits] = [digits for digits in itertools.combinations(range(10), 4) if set(digits) != set(_EXAMPLE)]
    random.Random(0).shuffle(sets)
    return sets


def _rows(sets: list[Digits], orders: int) -> list[dict[str, Any]]:
    """`orders` rows for each set. None is in order already, since copying the question would then be right."""
    generator = random.Random(0)
    rows = []
    for digits in sets:
        unsorted = [order for order in itertools.permutations(digits) if order != digits]
        rows += [_row(order) for order in generator.sample(unsorted, orders)]
    generator.shuffle(rows)
    return rows


def _row(digits: Digits) -> dict[str, Any]:
    return {
        "data_source": "sorting",
        "prompt": [
            {"role": "system", "content": "Sort the digits."},
            {"role": "user", "content": _spell(_EXAMPLE)},
            {"role": "assistant", "content": _spell(tuple(sorted(_EXAMPLE)))},
            {"role": "user", "content": _spell(digits)},
        ],
        "reward_model": {"ground_truth": _spell(tuple(sorted(digits)))},
    }


def _spell(digits: Digits) -> str:
    return " ".join(map(str, digits))
