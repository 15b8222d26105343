"""A group's samples as a trie, in which a prefix that several of them share stands once.

Sorted by their tokens, samples come in the trie's depth-first order. So each one adds a single run of tokens: those
after what it shares with the sample before it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlmega.batch.sample import Sample


class Branch(NamedTuple):
    sample: int
    shared: int  # its first tokens, which the branch before it has too
    length: int  # with those

    @property
    def tokens(self) -> int:
        return self.length - self.shared


def branches(samples: Sequence[Sample], group: Sequence[int], by_routes: bool = False) -> list[Branch]:
    """Of the samples with these indices. With `by_routes`, a token is shared only if it went to the same experts."""
    images: dict[bytes, int] = {}
    tokens = {index: _distinct_tokens(samples[index], images, by_routes) for index in group}
    order = sorted(group, key=lambda index: tokens[index].tobytes())
    shared = [0, *(shared_length(tokens[one], tokens[other]) for one, other in itertools.pairwise(order))]
    return [Branch(index, count, len(tokens[index])) for index, count in zip(order, shared, strict=True)]


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    if one.shape[1] != other.shape[1]:  # only one has routes
        return 0
    length = min(len(one), len(other))
    differs = (one[:length] != other[:length]).any(axis=1)
    return int(differs.argmax()) if differs.any() else length


def paths(bundle: Sequence[Branch], start: int) -> list[list[range]]:
    """The places of each branch's tokens, if the branches lie one after another from `start`. The last is its own."""
    found: list[list[range]] = []
    for branch in bundle:
        path = []
        left = branch.shared
        for piece in found[-1] if found else ():
            if left and piece:
                path.append(piece[:left])
                left -= len(path[-1])
        found.append([*path, range(start, start + branch.tokens)])
        start += branch.tokens
    return found


def _distinct_tokens(sample: Sample, images: dict[bytes, int], by_routes: bool) -> np.ndarray:
    """[tokens, bytes] of those that are fed. Images of one size have the same ids, so each gets a number here."""
    ids = np.array(sample.prompt_ids + sample.response_ids[:-1], np.int32)
    for image in sample.images:
        ids[image.start] = images.setdefault(image.png, -1 - len(images))
    parts = [ids[:, None]]
    if by_routes and sample.routes is not None:
        parts.append(np.ascontiguousarray(sample.routes).reshape(len(ids), -1))
    return np.hstack([part.view(np.uint8) for part in parts])
