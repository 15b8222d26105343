"""Where the segments of a forest lie among its tokens, and their chunks. Tokens come depth by depth."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlmega.kernels.upload import upload

CHUNK = 64


@dataclass
class Segments:
    """Their tokens lie back to back. Each is cut into chunks of its own."""

    lengths: list[int]
    offsets: Tensor  # of each one's first token, and the end
    chunk_offsets: Tensor  # likewise, among the chunks
    chunks: Tensor  # [chunks, 2]: each one's segment, and its place in it

    @classmethod
    def on(cls, device: torch.device, lengths: list[int]) -> "Segments":
        """The host makes the tables: fla would wait for the GPU to do it."""
        counts = [-(-length // CHUNK) for length in lengths]
        offsets = [0, *itertools.accumulate(lengths)]
        chunk_offsets = [0, *itertools.accumulate(counts)]
        chunks = [(segment, place) for segment, count in enumerate(counts) for place in range(count)]
        return cls(lengths, *(upload(torch.tensor(table), device) for table in (offsets, chunk_offsets, chunks)))


@dataclass
class Depth:
    tokens: slice
    segments: Segments
    parents: Tensor | None  # each segment's place in the depth before


@dataclass
class Depths:
    each: list[Depth]
    together: Segments

    @classmethod
    def on(cls, device: torch.device, lengths: Sequence[list[int]], parents: Sequence[list[int] | None]) -> "Depths":
        each = []
        stop = 0
        for own, above in zip(lengths, parents, strict=True):
            tokens = slice(stop, stop + sum(own))
            places = None if above is None else upload(torch.tensor(above), device)
            each.append(Depth(tokens, Segments.on(device, own), places))
            stop = tokens.stop
        return cls(each, Segments.on(device, [*itertools.chain(*lengths)]))
