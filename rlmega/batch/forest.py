"""A pack's tokens in the order in which a recurrence reads them: segments, cut wherever another branches off,
parents before their children.

Under context parallelism this covers the rows of all ranks, concatenated. Their padding is a segment of its own.
"""

import bisect
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlmega.batch.pack import Pack


class _Node(NamedTuple):
    rows: np.ndarray
    before: np.ndarray  # the rows that a convolution reads ahead of them
    depth: int
    place: int  # among the nodes of that depth
    parent: int | None  # likewise, in the depth before


@dataclass
class Forest:
    order: np.ndarray  # [all rows], depth by depth
    lengths: list[list[int]]  # of each depth's segments
    parents: list[list[int] | None]
    sources: np.ndarray  # for kernels.delta.causal_conv
    kept: np.ndarray
    own: np.ndarray  # [rows] the place in `order` of each of this rank's


def forest(item: Pack, history: int, cp: int, cp_rank: int) -> Forest:
    """`history` is the number of earlier tokens that the convolution reads."""
    size = len(item.ids)
    nothing = np.full(history, cp * size)
    depths: list[list[_Node]] = [[]]
    nodes: dict[int, _Node] = {}  # by where they stop in the flat run

    def add(rows: np.ndarray, parent: _Node | None) -> _Node:
        depth = parent.depth + 1 if parent else 0
        if depth == len(depths):
            depths.append([])
        earlier = np.concatenate([parent.before, parent.rows]) if parent else nothing
        before = earlier[len(earlier) - history :]
        depths[depth].append(_Node(rows, before, depth, len(depths[depth]), parent.place if parent else None))
        return depths[depth][-1]

    forks = sorted({segment.prefix[-1].stop for segment in item.segments if segment.prefix and segment.tokens})
    for segment in (segment for segment in item.segments if segment.tokens):
        tokens = segment.tokens
        within = forks[bisect.bisect_right(forks, tokens.start) : bisect.bisect_left(forks, tokens.stop)]
        parent = nodes[segment.prefix[-1].stop] if segment.prefix else None
        for start, stop in itertools.pairwise([tokens.start, *within, tokens.stop]):
            parent = add(item.home[start:stop], parent)
            nodes[stop] = parent
    padding = np.flatnonzero(np.bincount(item.home, minlength=cp * size) == 0)
    if len(padding):
        add(padding, None)

    ordered = [node for depth in depths for node in depth]
    order = np.concatenate([node.rows for node in ordered])
    passed = np.repeat(np.arange(len(ordered)), [len(node.rows) for node in ordered])
    return Forest(
        order,
        lengths=[[len(node.rows) for node in depth] for depth in depths],
        parents=[None, *([node.parent or 0 for node in depth] for depth in depths[1:])],
        sources=np.concatenate([part for node in ordered for part in (node.before, node.rows)]),
        kept=np.arange(len(order)) + history * passed,
        own=np.argsort(order)[cp_rank * size : (cp_rank + 1) * size],
    )
