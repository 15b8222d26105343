"""The packed layout: a micro-batch is a flat run of tokens, each with its position and its segment.

A segment is what one sample adds to its bundle's trie, and its prefix lies in earlier segments. Context parallelism
deals every segment out in 2 x CP pieces, an early and a late one to each rank, which evens out causal attention. Only
the end of a rank's share is padded.

Invariants, which the tests assert:
- A token attends to its segment's prefix and to its own segment up to itself, and to nothing else.
- Every token that carries loss is a target on exactly one CP rank, at the row of the token before it.
- All CP ranks hold the same number of rows, a multiple of `align`.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlmega.batch.images import place_images
from rlmega.batch.microbatch import Bundle
from rlmega.batch.sample import Image, Sample
from rlmega.batch.trie import paths


@dataclass(frozen=True)
class Segment:
    sample: int
    prefix: tuple[range, ...]  # places in the flat run
    tokens: range

    @property
    def shared(self) -> int:
        return sum(map(len, self.prefix))

    def places(self) -> np.ndarray:
        """Of all the tokens that its sample feeds."""
        return _join([_places(piece) for piece in (*self.prefix, self.tokens)])


@dataclass
class Pack:
    """One CP rank's share of a micro-batch."""

    ids: np.ndarray  # [rows]
    positions: np.ndarray  # [rows], or with images [3, rows]: time, row and column
    query_lengths: list[int]  # consecutive rows that attend as one run; see kernels/attention.py
    keys: list[list[range]]  # each run's, among the rows of all CP ranks, concatenated
    rows: np.ndarray  # [targets] the row whose hidden state predicts each target
    labels: np.ndarray  # [targets]
    slots: np.ndarray  # [targets] each target's place among the replica's loss tokens
    tokens: int  # real tokens in the whole micro-batch
    pairs: int  # attended query-key pairs in the whole micro-batch
    images: list[Image]  # of every segment in the whole micro-batch
    image_rows: np.ndarray  # [their tokens] each one's row, or -1 if another CP rank or an earlier segment has it
    segments: list[Segment]  # of the whole micro-batch, in the order of the flat run
    home: np.ndarray  # [tokens] where each lies among the rows of all CP ranks, concatenated


def pack(
    samples: Sequence[Sample],
    first_slots: Sequence[int],
    bundles: Sequence[Bundle],
    cp: int = 1,
    cp_rank: int = 0,
    align: int = 1,
) -> Pack:
    """The loss tokens of `samples[i]` take the slots from `first_slots[i]` on."""
    segments = list(_segments(bundles))
    ids = _join([_fed(samples[segment.sample], segment.shared) for segment in segments])
    images, image_places = _images(samples, segments)
    positions = _positions(samples, segments, with_images=bool(images))
    places, labels, slots = _targets(samples, first_slots, segments)

    shares = _split_for_cp(segments, cp)
    held = [_join([_places(piece) for _, piece in share]) for share in shares]
    size = -(-max(1, *map(len, held)) // align) * align
    home = np.empty(len(ids), np.int64)
    for rank, tokens in enumerate(held):
        home[tokens] = rank * size + np.arange(len(tokens))

    mine = held[cp_rank]
    first = cp_rank * size
    queries = [len(piece) for _, piece in shares[cp_rank]]
    keys = _keys(shares[cp_rank], home)
    padding = size - len(mine)
    if padding:  # it attends to itself, so every row has a finite output
        queries.append(padding)
        keys.append([range(first + len(mine), first + size)])
    here = home[places] // size == cp_rank
    image_here = (image_places >= 0) & (home[image_places] // size == cp_rank)
    return Pack(
        ids=np.pad(ids[mine], (0, padding)),
        positions=np.pad(positions[..., mine], [(0, 0)] * (positions.ndim - 1) + [(0, padding)]),
        query_lengths=queries,
        keys=keys,
        rows=home[places[here]] - first,
        labels=labels[here],
        slots=slots[here],
        tokens=len(ids),
        pairs=sum(len(each.tokens) * (2 * each.shared + len(each.tokens) + 1) // 2 for each in segments),
        images=images,
        image_rows=np.where(image_here, home[image_places] - first, -1),
        segments=segments,
        home=home,
    )


def _segments(bundles: Sequence[Bundle]) -> Iterator[Segment]:
    start = 0
    for item in bundles:
        for branch, (*prefix, tokens) in zip(item.branches, paths(item.branches, start), strict=True):
            yield Segment(branch.sample, tuple(prefix), tokens)
        start += item.tokens


def _fed(sample: Sample, start: int) -> np.ndarray:
    """Nothing is predicted from the last token."""
    return np.array((sample.prompt_ids + sample.response_ids)[start:-1], np.int64)


def _positions(samples: Sequence[Sample], segments: Sequence[Segment], with_images: bool) -> np.ndarray:
    found = [np.empty((3, 0) if with_images else 0, np.int64)]
    for segment in segments:
        positions = np.arange(segment.shared + len(segment.tokens))
        if with_images:
            positions = np.tile(positions, (3, 1))
            place_images(positions, samples[segment.sample].images)
        found.append(positions[..., segment.shared :].copy())
    return np.concatenate(found, axis=-1)


def _images(samples: Sequence[Sample], segments: Sequence[Segment]) -> tuple[list[Image], np.ndarray]:
    """Those with tokens in a segment, and their tokens' places in the flat run. One in the prefix has -1."""
    images = []
    places = []
    for segment in segments:
        for image in samples[segment.sample].images:
            offsets = np.arange(image.tokens) + image.start - segment.shared
            if offsets[-1] >= 0:
                images.append(image)
                places.append(np.where(offsets >= 0, segment.tokens.start + offsets, -1))
    return images, _join(places)


def _targets(samples: Sequence[Sample], first_slots: Sequence[int], segments: Sequence[Segment]) -> np.ndarray:
    """[3, targets]: the place that predicts each, its label and its slot.

    They are in the order of their slots, so that a span which holds a whole batch lines up with the batch's columns.
    """
    targets = [np.empty((3, 0), np.int64)]
    for segment in segments:
        sample = samples[segment.sample]
        predicted = np.stack([segment.places()[len(sample.prompt_ids) - 1 :], np.asarray(sample.response_ids)])
        if sample.loss_mask is not None:
            predicted = predicted[:, np.asarray(sample.loss_mask, bool)]
        targets.append(np.vstack([predicted, first_slots[segment.sample] + np.arange(predicted.shape[1])]))
    joined = np.hstack(targets)
    return joined[:, np.argsort(joined[2], kind="stable")]


def _keys(pieces: Sequence[tuple[Segment, range]], home: np.ndarray) -> list[list[range]]:
    """As spans of rows, since a list of every key would grow as branches x their prefixes."""
    jumps = (np.flatnonzero(np.diff(home) != 1) + 1).tolist()

    def rows(places: range) -> Iterator[range]:
        within = jumps[bisect.bisect_right(jumps, places.start) : bisect.bisect_left(jumps, places.stop)]
        for start, stop in itertools.pairwise([places.start, *within, places.stop]):
            yield range(home[start], home[start] + stop - start)

    seen = ([*segment.prefix, range(segment.tokens.start, piece.stop)] for segment, piece in pieces)
    return [[span for places in path for span in rows(places)] for path in seen]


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
