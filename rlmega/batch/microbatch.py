"""Which of a replica's samples run together.

Invariants, which the tests assert:
- Every sample is in exactly one bundle, and every bundle in exactly one micro-batch.
- No micro-batch holds more than `capacity` tokens, and no other cuts of a trie repeat fewer.
- `spread` gives exactly the number of micro-batches asked for, so that all replicas run the same number.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlmega.batch.balance import partition
from rlmega.batch.sample import Sample
from rlmega.batch.trie import Branch, branches


@dataclass
class Bundle:
    """Samples of one group that run together, as a trie."""

    branches: list[Branch]
    tokens: int


def bundle(
    samples: Sequence[Sample], chosen: Iterable[int], capacity: int, share: bool, by_routes: bool = False
) -> list[Bundle]:
    """A trie too large for one micro-batch becomes several bundles, each with the prefixes that it needs."""
    bundles: list[Bundle] = []
    for _, group in itertools.groupby(chosen, key=lambda index: samples[index].group if share else index):
        found = branches(samples, list(group), by_routes)
        longest = max(branch.length for branch in found)
        if longest > capacity:
            raise ValueError(f"a sample of {longest} tokens exceeds the budget of {capacity}")
        for start, stop in itertools.pairwise(_cuts(found, capacity)):
            own = [found[start]._replace(shared=0), *found[start + 1 : stop]]
            bundles.append(Bundle(own, sum(branch.tokens for branch in own)))
    return bundles


def _cuts(trie: Sequence[Branch], capacity: int) -> list[int]:
    """Where bundles start, and the end. A cut repeats what its branch shares, and these repeat the least in all."""
    before = [0, *itertools.accumulate(branch.tokens for branch in trie)]
    starts = []  # for the first n + 1 branches, that of their last bundle
    candidates: deque[tuple[int, int]] = deque()  # the tokens repeated up to a start, ascending, and that start
    repeated = 0
    for place, branch in enumerate(trie):
        cost = repeated + branch.shared
        while candidates and candidates[-1][0] >= cost:
            candidates.pop()
        candidates.append((cost, place))
        while trie[candidates[0][1]].shared + before[place + 1] - before[candidates[0][1]] > capacity:
            candidates.popleft()
        repeated, start = candidates[0]
        starts.append(start)
    cuts = [len(trie)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1] - 1])
    return cuts[::-1]


def fit(bundles: Sequence[Bundle], capacity: int) -> list[list[Bundle]]:
    """Few micro-batches: the largest bundle first, each into the fullest micro-batch that has room."""
    batches: list[list[Bundle]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, micro-batch), ascending
    for item in sorted(bundles, key=lambda item: -item.tokens):
        place = bisect.bisect_left(rooms, (item.tokens, 0))
        if place < len(rooms):
            free, index = rooms.pop(place)
        else:
            free = capacity
            index = len(batches)
            batches.append([])
        batches[index].append(item)
        bisect.insort(rooms, (free - item.tokens, index))
    return batches


def spread(bundles: Sequence[Bundle], capacity: int, count: int) -> list[list[Bundle]]:
    """`count` micro-batches of near-equal size, some empty if need be. `count` is at least what `fit` gives."""

    def tokens(batch: list[Bundle]) -> int:
        return sum(item.tokens for item in batch)

    batches = [[bundles[index] for index in part] for part in partition([item.tokens for item in bundles], count)]
    if max(map(tokens, batches)) > capacity:
        batches = fit(bundles, capacity)
        batches += [[] for _ in range(count - len(batches))]
    # The largest first: the others then fit into the blocks that it leaves in torch's allocator.
    return sorted(batches, key=tokens, reverse=True)
