"""A rank's weights and optimizer state, as pieces of tensors that do not depend on the layout.

The distributed optimizer gives each data-parallel rank a flat range of each parameter. Megatron gathers those ranges
before it saves. Here a range is cut into boxes, so a rank writes and reads its own share alone, under the keys of
Megatron's `fully_reshardable` format. Megatron's own optimizer loading is avoided too: it has no place for the step
count of torch's AdamW, and its parameter groups differ with expert parallelism.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from rlmega.megatron.gpt import Chunk
from rlmega.megatron.optimizer import MASTER, Optimizer
from rlmega.models.checkpoint.shards import Piece, Reader

_MASTER = f"optimizer.state.{MASTER}."


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the boxes that make up elements `start` to `stop` of a tensor, in order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        offset = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        count = min(shape[axis] - offset[axis], (stop - start) // strides[axis])
        yield offset, (1,) * axis + (count, *shape[axis + 1 :])
        start += count * strides[axis]


def model_pieces(chunks: Sequence[Chunk]) -> Iterator[tuple[Tensor, Piece, tuple[int, ...]]]:
    """Each piece is a view of the parameter that comes with it. The last item says which copy of the piece this rank
    holds, along PP, TP and DP."""
    for chunk in chunks:
        for entry in chunk.sharded_state_dict().values():
            for part in nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]):
                if isinstance(part, ShardedTensor):
                    data = part.data.detach()[(None,) * part.prepend_axis_num]
                    assert data.is_contiguous() and data.untyped_storage() is entry.data.untyped_storage(), part.key
                    shape = tuple(part.global_shape)
                    offset = tuple(part.global_offset)
                    yield entry.data, Piece(part.key, shape, offset, data, part.allow_shape_mismatch), part.replica_id


def snapshot(chunks: Sequence[Chunk], optimizer: Optimizer, updates: int) -> list[Piece]:
    """What this rank has to write, on the host. Before the first update the optimizer holds nothing new.

    All is copied but for state that lives there, which must be written before the next step.
    """
    weights = []
    state: list[Piece] = []
    shares = optimizer.shares if updates else {}
    unseen = set(shares)
    for parameter, piece, replica in model_pieces(chunks):
        unseen.discard(parameter)
        if not any(replica):
            weights.append(piece)
        if parameter in shares and not any(replica[:-1]):
            for name, flat in optimizer.state_of(parameter).items():
                state += _share(parameter, piece, f"optimizer.state.{name}.{piece.key}", flat, shares[parameter].first)
    assert not unseen, "the model's sharded state must hold the very parameters that are trained, not copies"
    return _copied(weights) + (state if optimizer.on_host else _copied(state))


def _copied(pieces: list[Piece]) -> list[Piece]:
    return [replace(piece, data=piece.data.to("cpu", copy=True)) for piece in pieces]


@torch.no_grad()
def load_weights(chunks: Sequence[Chunk], reader: Reader, skip: str | None = None) -> None:
    """Leaves alone the keys that start with `skip`."""
    pieces = []
    for _, piece, _ in model_pieces(chunks):
        if not (skip and piece.key.startswith(skip)):
            precise = piece.data.dtype == torch.float32
            pieces.append(replace(piece, key=_most_precise(piece.key, reader)) if precise else piece)
    reader.fill(*pieces)


@torch.no_grad()
def load_optimizer(chunks: Sequence[Chunk], optimizer: Optimizer, reader: Reader, updates: int) -> None:
    if not updates:
        return
    optimizer.resume(updates)
    parts: list[Piece] = []
    for parameter, piece, _ in model_pieces(chunks):
        if parameter in optimizer.shares:
            for name, flat in optimizer.state_of(parameter).items():
                key = _most_precise(piece.key, reader) if name == MASTER else f"optimizer.state.{name}.{piece.key}"
                parts += _share(parameter, piece, key, flat, optimizer.shares[parameter].first)
    reader.fill(*parts)


def _most_precise(key: str, reader: Reader) -> str:
    """A run in fp32 saves no master weights, since they are the model's own."""
    return _MASTER + key if _MASTER + key in reader.shapes else key


def _share(parameter: Tensor, piece: Piece, key: str, flat: Tensor, first: int) -> Iterator[Piece]:
    """`flat` belongs to the parameter's elements from `first` on. Yields views of it where it overlaps `piece`."""
    shift = first - int(piece.data.storage_offset() - parameter.storage_offset())  # of `flat` within the piece
    start = max(shift, 0)
    for offset, size in boxes(piece.data.shape, start, min(shift + len(flat), piece.data.numel())):
        corner = tuple(a + b for a, b in zip(piece.offset, offset, strict=True))
        data = flat.detach().narrow(0, start - shift, math.prod(size)).view(size)
        yield replace(piece, key=key, offset=corner, data=data)
        start += data.numel()
