"""A model's parameters, by how the ranks share them."""

import functools
from collections import Counter
from typing import NamedTuple

from rlmega.models.families import Family, Layer


class Count(NamedTuple):
    split: int  # over TP
    whole: int  # on every rank
    routed: int  # over EP and expert TP


@functools.cache
def count(layer: Layer) -> Count:
    sizes: Counter[str | None] = Counter()
    for block in layer:
        for weight in block.weights():
            sizes[weight.split] += weight.size
    return Count(sizes["tp"], sizes[None], sizes["experts"])


@functools.cache
def total(family: Family, tp: int = 1) -> int:
    """The whole policy, or a rank's share of it under TP alone."""
    weights = family.weights().values()
    split = sum(weight.size for weight in weights if weight.split)
    return split // tp + sum(weight.size for weight in weights if not weight.split)
