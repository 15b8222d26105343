"""Reads and writes Megatron's torch_dist format in place of Megatron's own routines, which read what this writes.

Its loader runs code from the index and verifies nothing. Its writer forks workers and spawns a Manager that imports
__main__ again and outlives a killed rank. Both need a process group.
"""

import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from rlmega.errors import InputError, RunError, first_line
from rlmega.models.checkpoint.archive import read_archive
from rlmega.models.checkpoint.index import index_bytes, parse_index, tensors_of
from rlmega.models.checkpoint.manifest import MANIFEST, way_back

_INDEX = ".metadata"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


@dataclass(frozen=True)
class Piece:
    """A box within the tensor called `key`. `data` has as many axes as that tensor."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    data: Tensor
    padded: bool = False  # the rows are a vocabulary, whose padding depends on the layout

    @classmethod
    def whole(cls, key: str, shape: tuple[int, ...], leading: tuple[int, ...], data: Tensor) -> "Piece":
        """The piece `tensor[leading]`."""
        return cls(key, shape, leading + (0,) * data.dim(), data[(None,) * len(leading)])


@dataclass(frozen=True)
class Record:
    """Where a piece was written."""

    key: str
    tensor: dcp.TensorStorageMetadata  # with this piece as its one chunk
    place: _StorageInfo


def write_shard(folder: Path, rank: int, pieces: Iterable[Piece]) -> list[Record]:
    """Holds one piece at a time. The pieces must be on the CPU."""
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    name = f"__{rank}_0.distcp"
    with (folder / name).open("wb") as file:
        for piece in pieces:
            data = piece.data
            buffer = io.BytesIO()  # torch.save on a file would hide a full disk behind its own error
            torch.save(data if data.untyped_storage().nbytes() == data.nbytes else data.clone(), buffer)
            chunk = dcp.ChunkStorageMetadata(torch.Size(piece.offset), data.shape)
            tensor = dcp.TensorStorageMetadata(dcp.TensorProperties(data.dtype), torch.Size(piece.shape), [chunk])
            records.append(Record(piece.key, tensor, _StorageInfo(name, file.tell(), buffer.tell())))
            file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())
    return records


def write_index(folder: Path, records: Iterable[Record]) -> None:
    """Takes the records of all ranks."""
    tensors: dict[str, Any] = {}
    places = {}
    for record in records:
        (chunk,) = record.tensor.chunks
        empty = dcp.TensorStorageMetadata(record.tensor.properties, record.tensor.size, [])
        chunks = tensors.setdefault(record.key, empty).chunks
        places[dcp.MetadataIndex(record.key, chunk.offsets, len(chunks))] = record.place
        chunks.append(chunk)
    for key, tensor in tensors.items():
        written = sum(chunk.sizes.numel() for chunk in tensor.chunks)
        if written != tensor.size.numel():
            raise RunError(f"The ranks wrote {written} elements of {key}, which has {tensor.size.numel()}.")
    common = io.BytesIO()
    torch.save({}, common)
    (folder / "common.pt").write_bytes(common.getvalue())
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
    (folder / _INDEX).write_bytes(index_bytes(dcp.Metadata(tensors, {}, places, version="1.0.0")))


class Reader:
    """A saved model's tensors, verified as they are read. It never opens common.pt.

    Opening one verifies the index, and checks that every shard is there and long enough.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = folder / _INDEX
        ends = defaultdict[str, int](int)
        try:
            index = parse_index(self.index.read_bytes(), ours=(folder.parent / MANIFEST).exists())
            self._tensors = tensors_of(index)
            self._places = index.storage_data
            self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
            for place in self._places.values():
                ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
            self._check_shards(ends)
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise self.damaged(f"Cannot read {self.index}: {first_line(error)}") from None
        self._corners: dict[str, np.ndarray] = {}

    def damaged(self, problem: str) -> InputError:
        """The error for a problem with one of the files, with what to do about it."""
        return InputError(f"{problem}. {way_back(self.folder.parent)}")

    def dtype(self, key: str) -> torch.dtype:
        return self._tensors[key].properties.dtype

    def read(self, key: str, leading: tuple[int, ...] = ()) -> Tensor:
        """`tensor[leading]`, as it was saved."""
        data = torch.empty(self.shapes[key][len(leading) :], dtype=self.dtype(key))
        self.fill(Piece.whole(key, self.shapes[key], leading, data))
        return data

    def check_shape(self, key: str, shape: tuple[int, ...], padded: bool) -> None:
        if key not in self.shapes:
            raise InputError(f"{self.index} lacks {key}, which the model in config.json has.")
        if self.shapes[key][padded:] != shape[padded:]:
            raise InputError(
                f"{key} in {self.index} has the shape {list(self.shapes[key])}, but the model in config.json "
                f"needs {list(shape)}."
            )

    def fill(self, *pieces: Piece) -> None:
        """Copies into each piece's `data` from however many pieces it was saved in, and reads each of those once.

        Padding that was not saved becomes 0.
        """
        copies: dict[tuple[str, int], list[tuple[Tensor, tuple[slice, ...]]]] = defaultdict(list)
        for piece in pieces:
            self.check_shape(piece.key, piece.shape, piece.padded)
            if piece.padded:
                piece.data.zero_()
            for number, target, box in self._overlaps(piece):
                copies[piece.key, number].append((target, box))
        for (key, number), targets in copies.items():
            saved = self._load(key, self._tensors[key].chunks[number])
            for target, box in targets:
                target.copy_(saved[box])

    def _overlaps(self, piece: Piece) -> Iterator[tuple[int, Tensor, tuple[slice, ...]]]:
        """For each saved piece that `piece` meets: its number, that part of `piece.data`, and that box within it."""
        key = piece.key
        if key not in self._corners:
            chunks = self._tensors[key].chunks
            self._corners[key] = np.array([(chunk.offsets, np.add(chunk.offsets, chunk.sizes)) for chunk in chunks])
        starts, stops = self._corners[key].swapaxes(0, 1)
        start = np.array(piece.offset)
        stop = np.minimum(start + piece.data.shape, self.shapes[key])
        lows = np.maximum(starts, start)
        highs = np.minimum(stops, stop)
        volumes = (highs - lows).clip(0).prod(1)
        if volumes.sum() != math.prod((stop - start).clip(0)):
            raise self.damaged(f"{self.index} lists only a part of {key}")
        for i in volumes.nonzero()[0].tolist():
            target = piece.data[tuple(map(slice, lows[i] - start, highs[i] - start))]
            yield i, target, tuple(map(slice, lows[i] - starts[i], highs[i] - starts[i]))

    def _check_shards(self, ends: dict[str, int]) -> None:
        for name, end in ends.items():
            path = self.folder / name
            if Path(name).name != name or not path.is_file():
                raise self.damaged(f"The shard {path} is missing, though {self.index} names it")
            size = path.stat().st_size
            if size < end:
                raise self.damaged(f"The shard {path} is truncated: it has {size} bytes, and {self.index} needs {end}")

    def _load(self, key: str, chunk: dcp.ChunkStorageMetadata) -> Tensor:
        place = self._places[dcp.MetadataIndex(key, chunk.offsets)]
        path = self.folder / place.relative_path
        try:
            tensor = read_archive(path, place.offset, place.length).reshape(chunk.sizes)
        except MemoryError:
            raise
        except Exception as error:  # as above
            problem = f"The shard {path} is damaged where {_INDEX} places {key} ({type(error).__name__})"
            raise self.damaged(problem) from None
        if tensor.dtype != self.dtype(key):
            raise self.damaged(f"{self.index} gives {key} as {self.dtype(key)}, and {path.name} as {tensor.dtype}")
        return tensor
