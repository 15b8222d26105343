"""Sampling sets: for each of a run of tokens, the ids that top-p and top-k left to draw it from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class SamplingSets:
    """Two flat arrays, since a step has millions. A token with an empty set has the whole vocabulary."""

    ids: np.ndarray  # one set after another
    sizes: np.ndarray  # [tokens]

    @classmethod
    def of(cls, sets: Sequence[Sequence[int]]) -> "SamplingSets":
        ids = np.fromiter(itertools.chain.from_iterable(sets), np.int32)
        return cls(ids, np.fromiter(map(len, sets), np.int32))

    @classmethod
    def empty(cls, tokens: int) -> "SamplingSets":
        return cls(np.empty(0, np.int32), np.zeros(tokens, np.int32))

    @classmethod
    def joined(cls, parts: Sequence["SamplingSets"]) -> "SamplingSets":
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.sizes for part in parts]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingSets) and self.tolist() == other.tolist()

    def at(self, tokens: np.ndarray) -> "SamplingSets":
        """Those of the tokens at these places."""
        sizes = self.sizes[tokens]
        shifts = np.cumsum(self.sizes)[tokens] - np.cumsum(sizes)
        return SamplingSets(self.ids[np.repeat(shifts, sizes) + np.arange(sizes.sum())], sizes)

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        edges = itertools.accumulate(self.sizes.tolist(), initial=0)
        return [ids[start:stop] for start, stop in itertools.pairwise(edges)]
