"""The packed layout: a micro-batch is a flat run of tokens, each with its position and its segment.

A segment may continue a parent segment: a bundle's prompt is one parent, and each response a child. Context
parallelism deals every segment out in 2 x CP pieces, an early and a late one to each rank, which evens out causal
attention. Only the end of a rank's share is padded.

Invariants, which the tests assert:
- A token attends to its parent and to its own segment up to itself, and to nothing else.
- Every token that carries loss is a target on exactly one CP rank, at the row of the token before it.
- All CP ranks hold the same number of rows, a multiple of `align`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlmega.batch.images import place_images
from rlmega.batch.microbatch import Bundle
from rlmega.batch.sample import Image, Sample


@dataclass(frozen=True)
class Segment:
    tokens: range  # places in the flat run
    parent: range = range(0)


@dataclass
class Pack:
    """One CP rank's share of a micro-batch."""

    ids: np.ndarray  # [rows]
    positions: np.ndarray  # [rows], or with images [3, rows]: time, row and column
    query_lengths: list[int]  # consecutive rows that attend as one run; see kernels/attention.py
    key_lengths: list[int]
    key_index: np.ndarray | None  # into the rows of all CP ranks, concatenated; None if that is the identity
    rows: np.ndarray  # [targets] the row whose hidden state predicts each target
    labels: np.ndarray  # [targets]
    slots: np.ndarray  # [targets] each target's place among the replica's loss tokens
    tokens: int  # real tokens in the whole micro-batch
    pairs: int  # attended query-key pairs in the whole micro-batch
    images: list[Image]  # of every prompt in the whole micro-batch
    image_rows: np.ndarray  # [their tokens] each one's row, or -1 if another CP rank has it
    segments: list[Segment]  # of the whole micro-batch, each after its parent
    home: np.ndarray  # [tokens] where each lies among the rows of all CP ranks, concatenated
    bundles: Sequence[Bundle]  # in the order of the flat run


def pack(
    samples: Sequence[Sample],
    first_slots: Sequence[int],
    bundles: Sequence[Bundle],
    cp: int = 1,
    cp_rank: int = 0,
    align: int = 1,
) -> Pack:
    """The loss tokens of `samples[i]` take the slots from `first_slots[i]` on."""
    ids, segments, (places, labels, slots) = _flatten(samples, first_slots, bundles)
    positions = _join([np.arange(len(s.parent), len(s.parent) + len(s.tokens)) for s in segments])
    pairs = int(positions.sum()) + len(ids)
    positions, images, image_places = _add_images(samples, bundles, positions)

    shares = _split_for_cp(segments, cp)
    held = [_join([_places(piece) for _, piece in share]) for share in shares]
    size = -(-max(1, *map(len, held)) // align) * align
    home = np.empty(len(ids), np.int64)
    for rank, tokens in enumerate(held):
        home[tokens] = rank * size + np.arange(len(tokens))

    mine = held[cp_rank]
    first = cp_rank * size
    queries = [len(piece) for _, piece in shares[cp_rank]]
    keys = [
        home[_join([_places(segment.parent), np.arange(segment.tokens.start, piece.stop)])]
        for segment, piece in shares[cp_rank]
    ]
    padding = size - len(mine)
    if padding:  # it attends to itself, so every row has a finite output
        queries.append(padding)
        keys.append(np.arange(first + len(mine), first + size))
    key_index = _join(keys)
    here = home[places] // size == cp_rank
    return Pack(
        ids=np.pad(ids[mine], (0, padding)),
        positions=np.pad(positions[..., mine], [(0, 0)] * (positions.ndim - 1) + [(0, padding)]),
        query_lengths=queries,
        key_lengths=[len(run) for run in keys],
        key_index=None if cp == 1 and np.array_equal(key_index, np.arange(size)) else key_index,
        rows=home[places[here]] - first,
        labels=labels[here],
        slots=slots[here],
        tokens=len(ids),
        pairs=pairs,
        images=images,
        image_rows=np.where(home[image_places] // size == cp_rank, home[image_places] - first, -1),
        segments=segments,
        home=home,
        bundles=bundles,
    )


def _add_images(
    samples: Sequence[Sample], bundles: Sequence[Bundle], positions: np.ndarray
) -> tuple[np.ndarray, list[Image], np.ndarray]:
    """The positions given the images, the images, and the places of their tokens in the flat run."""
    images: list[Image] = []
    places = []
    start = 0
    for item in bundles:
        own = samples[item.samples[0]].images
        if own:
            positions = positions if images else np.tile(positions, (3, 1))
            place_images(positions[:, start : start + item.tokens], own)
            images += own
            places += [start + image.start + np.arange(image.tokens) for image in own]
        start += item.tokens
    return positions, images, _join(places)


def _flatten(
    samples: Sequence[Sample], first_slots: Sequence[int], bundles: Sequence[Bundle]
) -> tuple[np.ndarray, list[Segment], np.ndarray]:
    """The flat run, its segments, and [3, targets]: the place that predicts each target, its label and its slot."""
    ids: list[int] = []
    segments: list[Segment] = []
    targets = [np.empty((3, 0), np.int64)]
    for item in bundles:
        prompt = range(len(ids), len(ids) + len(samples[item.samples[0]].prompt_ids))
        ids += samples[item.samples[0]].prompt_ids
        children = []
        for index in item.samples:
            sample = samples[index]
            children.append(range(len(ids), len(ids) + len(sample.response_ids) - 1))
            ids += sample.response_ids[:-1]
            predicted = np.stack([np.append(prompt[-1], _places(children[-1])), np.asarray(sample.response_ids)])
            if sample.loss_mask is not None:
                predicted = predicted[:, np.asarray(sample.loss_mask, bool)]
            targets.append(np.vstack([predicted, first_slots[index] + np.arange(predicted.shape[1])]))
        if len(children) == 1:
            segments.append(Segment(range(prompt.start, len(ids))))
        else:
            segments += [Segment(prompt), *(Segment(child, prompt) for child in children)]
    return np.asarray(ids, np.int64), segments, np.hstack(targets)


def _split_for_cp(segments: Sequence[Segment], cp: int) -> list[list[tuple[Segment, range]]]:
    """Each rank's pieces. Left-over tokens go round the ranks, so their shares differ by one token at most."""
    owners = [*range(cp), *reversed(range(cp))] if cp > 1 else [0]
    shares: list[list[tuple[Segment, range]]] = [[] for _ in range(cp)]
    turn = 0
    for segment in segments:
        size, left_over = divmod(len(segment.tokens), len(owners))
        sizes = [size] * len(owners)
        for extra in range(left_over):
            rank = (turn + extra) % cp
            sizes[rank if extra < cp else -1 - rank] += 1
        turn += left_over
        edges = itertools.accumulate(sizes, initial=segment.tokens.start)
        for owner, (start, stop) in zip(owners, itertools.pairwise(edges), strict=True):
            if stop > start:
                shares[owner].append((segment, range(start, stop)))
    return shares


def _places(span: range) -> np.ndarray:
    return np.arange(span.start, span.stop)


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])
