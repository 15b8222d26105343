"""data.weights: which data source each place of each step draws from.

Invariants, which the tests assert:
- In every step a source has its share of the prompts, rounded down or up.
- The roundings even out, so a share of less than one prompt a step still gets its turns.
- A place's source and its number within that source depend on the weights and the step's size alone.
"""

import functools
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple


@dataclass
class Census:
    """Of a run's rows. It is taken only for data.weights or a teacher."""

    members: dict[str, "array[int]"] = field(default_factory=dict)  # each data_source's places in the training data
    unscored: dict[str, set[str]] = field(default_factory=dict)  # of "train" and "val": the sources with no reward


class EarlierMix(NamedTuple):
    """Settings that a run had until it resumed or branched with others."""

    weights: Mapping[str, float]  # empty if it had none
    size: int  # of a step
    end: int  # the first place after it


class Mixture:
    def __init__(self, weights: Mapping[str, float], size: int) -> None:
        """A step has `size` places."""
        exact = {source: Fraction(str(weights[source])) for source in sorted(weights) if weights[source]}
        self.shares = {source: weight / sum(exact.values()) for source, weight in exact.items()}
        self._size = size
        self._step = 0  # the one after those that `_drawn` counts
        self._drawn = dict.fromkeys(self.shares, 0)
        self._places_of = functools.lru_cache(maxsize=1024)(self._lay_out)  # a stream's open places span many steps

    def at(self, place: int) -> tuple[str, int]:
        """The source, and how many earlier places it has. Places count from 0, over all steps."""
        step, index = divmod(place, self._size)
        return self._places_of(step)[index]

    def drawn_before(self, place: int) -> Counter[str]:
        step, index = divmod(place, self._size)
        within = Counter(source for source, _ in self._lay_out(step)[:index])
        return Counter(self._drawn) + within

    def _lay_out(self, step: int) -> list[tuple[str, int]]:
        """Each source is spread evenly, so that every part of a step has about the same mix."""
        if step < self._step:
            self._step = 0
            self._drawn = dict.fromkeys(self.shares, 0)
        while self._step < step:
            self._drawn = {source: self._drawn[source] + count for source, count in self._counts().items()}
            self._step += 1
        spread = [
            ((number + 0.5) / count, source, self._drawn[source] + number)
            for source, count in self._counts().items()
            for number in range(count)
        ]
        return [(source, number) for _, source, number in sorted(spread)]

    def _counts(self) -> dict[str, int]:
        """Of `_step`. What rounding down leaves over goes to the sources that are furthest behind."""
        due = {source: share * self._size for source, share in self.shares.items()}
        counts = {source: int(share) for source, share in due.items()}
        behind = {
            source: due[source] * (self._step + 1) - self._drawn[source] - count
            for source, count in counts.items()
            if count < due[source]
        }
        for source in sorted(behind, key=behind.__getitem__, reverse=True)[: self._size - sum(counts.values())]:
            counts[source] += 1
        return counts
