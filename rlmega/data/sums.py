"""The quick start's task: small sums, to be answered with the number alone."""

import itertools
import random
from typing import Any

_HELD_OUT = 24  # pairs of numbers


def train_rows() -> list[dict[str, Any]]:
    return _rows(_pairs()[_HELD_OUT:])


def test_rows() -> list[dict[str, Any]]:
    return _rows(_pairs()[:_HELD_OUT])


def _pairs() -> list[tuple[int, int]]:
    """Unordered, so that 3 + 4 is never trained on while 4 + 3 is held out."""
    pairs = list(itertools.combinations(range(1, 16), 2))
    random.Random(0).shuffle(pairs)
    return pairs


def _rows(pairs: list[tuple[int, int]]) -> list[dict[str, Any]]:
    return [
        {
            "data_source": "sums",
            "prompt": [
                {"role": "system", "content": "Answer with just the number."},
                {"role": "user", "content": f"What is {a} + {b}?"},
            ],
            "reward_model": {"ground_truth": str(a + b)},
        }
        for pair in pairs
        for a, b in (pair, pair[::-1])
    ]
