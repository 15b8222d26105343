"""Reads and writes Megatron's torch_dist format in place of Megatron's own routines, which read what this writes.

Its loader unpickles `.metadata` without restriction, which runs whatever code the file names. Its writer forks workers
and spawns a Manager that imports __main__ again and outlives a killed rank. Both need a process group.
"""

import io
import json
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.filesystem import _StorageInfo

from rlmega.errors import InputError, RunError, first_line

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
    records, name = [], f"__{rank}_0.distcp"
    with (folder / name).open("wb") as file:
        for piece in pieces:
            data, buffer = piece.data, io.BytesIO()  # torch.save on a file would hide a full disk behind its own error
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
        if (written := sum(chunk.sizes.numel() for chunk in tensor.chunks)) != tensor.size.numel():
            raise RunError(f"The ranks wrote {written} elements of {key}, which has {tensor.size.numel()}.")
    common = io.BytesIO()
    torch.save({}, common)
    (folder / "common.pt").write_bytes(common.getvalue())
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
    (folder / _INDEX).write_bytes(pickle.dumps(dcp.Metadata(tensors, {}, places, version="1.0.0")))


class Reader:
    """Opening one checks that every shard is there and long enough. It never opens common.pt."""

    def __init__(self, folder: Path) -> None:
        self.folder, ends = folder, defaultdict[str, int](int)
        try:
            with (folder / _INDEX).open("rb") as file:
                index = _DataOnly(file).load()
            self._tensors = {
                key: entry
                for key, entry in index.state_dict_metadata.items()
                if isinstance(entry, dcp.TensorStorageMetadata)
            }
            self._places = index.storage_data
            for place in self._places.values():
                ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"Cannot read {folder / _INDEX}: {first_line(error)}.") from None
        for name, end in ends.items():
            if Path(name).name != name or not (folder / name).is_file():
                raise InputError(f"The shard {folder / name} is missing.")
            if (size := (folder / name).stat().st_size) < end:
                raise InputError(f"The shard {folder / name} is truncated: it has {size} bytes of {end}.")
        self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
        self._corners: dict[str, np.ndarray] = {}

    def dtype(self, key: str) -> torch.dtype:
        return self._tensors[key].properties.dtype

    def read(self, key: str, leading: tuple[int, ...] = ()) -> Tensor:
        """`tensor[leading]`, as it was saved."""
        data = torch.empty(self.shapes[key][len(leading) :], dtype=self.dtype(key))
        self.fill(Piece.whole(key, self.shapes[key], leading, data))
        return data

    def check_shape(self, key: str, shape: tuple[int, ...], padded: bool) -> None:
        if key not in self.shapes:
            raise InputError(f"{self.folder} lacks {key}, which the model in config.json has.")
        if self.shapes[key][padded:] != shape[padded:]:
            raise InputError(
                f"{key} in {self.folder} has the shape {list(self.shapes[key])}, but the model in config.json "
                f"needs {list(shape)}."
            )

    def fill(self, piece: Piece) -> None:
        """Copies into `piece.data` from however many pieces it was saved in. Padding that was not saved becomes 0."""
        key = piece.key
        self.check_shape(key, piece.shape, piece.padded)
        chunks = self._tensors[key].chunks
        if key not in self._corners:
            self._corners[key] = np.array([(chunk.offsets, np.add(chunk.offsets, chunk.sizes)) for chunk in chunks])
        starts, stops = self._corners[key].swapaxes(0, 1)
        start = np.array(piece.offset)
        stop = np.minimum(start + piece.data.shape, self.shapes[key])
        lows, highs = np.maximum(starts, start), np.minimum(stops, stop)
        volumes = (highs - lows).clip(0).prod(1)
        if volumes.sum() != math.prod((stop - start).clip(0)):
            raise InputError(f"{self.folder} holds only a part of {key}.")
        if piece.padded:
            piece.data.zero_()
        for i in volumes.nonzero()[0]:
            saved = self._load(key, chunks[i])[tuple(map(slice, lows[i] - starts[i], highs[i] - starts[i]))]
            piece.data[tuple(map(slice, lows[i] - start, highs[i] - start))].copy_(saved)

    def _load(self, key: str, chunk: dcp.ChunkStorageMetadata) -> Tensor:
        place = self._places[dcp.MetadataIndex(key, chunk.offsets)]
        path = self.folder / place.relative_path
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                return torch.load(io.BytesIO(file.read(place.length)), "cpu", weights_only=True).reshape(chunk.sizes)
        except Exception as error:  # as above
            raise InputError(f"The shard {path} is damaged where it holds {key} ({type(error).__name__}).") from None


class _DataOnly(pickle.Unpickler):
    """Builds the plain records that torch and Megatron put into an index, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and rlmega runs no code from a checkpoint")
        return _ALLOWED[module, name]


_RECORDS: list[Any] = [
    *(dcp.Metadata, dcp.MetadataIndex, dcp.StorageMeta, dcp.ChunkStorageMetadata, dcp.TensorStorageMetadata),
    *(dcp.BytesStorageMetadata, dcp.TensorProperties, dcp._MEM_FORMAT_ENCODING, _StorageInfo, torch.Size),
    *(planner.SavePlan, planner.WriteItem, planner.WriteItemType, planner.TensorWriteData),
    torch.serialization._get_layout,
]
_ALLOWED = {(kind.__module__, kind.__name__): kind for kind in _RECORDS}
_ALLOWED |= {(module, "PosixPath"): PurePosixPath for module in ("pathlib", "pathlib._local")}
