"""Which of a replica's samples run together.

Invariants, which the tests assert:
- Every sample is in exactly one bundle, and every bundle in exactly one micro-batch.
- No micro-batch holds more than `capacity` tokens.
- `spread` gives exactly the number of micro-batches asked for, so that all replicas run the same number.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlmega.batch.balance import partition
from rlmega.batch.sample import Sample


@dataclass
class Bundle:
    """Samples that share one copy of their prompt."""

    samples: list[int]
    tokens: int


def bundle(
    samples: Sequence[Sample], chosen: Iterable[int], capacity: int, share_prompts: bool, by_routes: bool = False
) -> list[Bundle]:
    """A group too large for one micro-batch becomes several bundles, each with the prompt.

    With `by_routes`, samples share their prompt only if the engine sent it to the same experts.
    """
    bundles: list[Bundle] = []
    latest: list[Bundle] = []  # of the current prompt, one for each of its routings
    for index in chosen:
        sample = samples[index]
        fed = len(sample.response_ids) - 1  # nothing is predicted from the last token
        if len(sample.prompt_ids) + fed > capacity:
            raise ValueError(f"a sample of {len(sample.prompt_ids) + fed} tokens exceeds the budget of {capacity}")
        if not (share_prompts and latest and sample.same_prompt(samples[latest[0].samples[0]])):
            latest = []
        alike = (each for each in latest if not by_routes or sample.same_prompt_routes(samples[each.samples[0]]))
        last = next(alike, None)
        if last and last.tokens + fed <= capacity:
            last.samples.append(index)
            last.tokens += fed
        else:
            bundles.append(Bundle([index], len(sample.prompt_ids) + fed))
            latest = [each for each in latest if each is not last] + bundles[-1:]
    return bundles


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
