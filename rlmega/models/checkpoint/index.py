"""`.metadata`, the pickle that says where each piece of each tensor lies.

Megatron's loader unpickles it without restriction, which runs whatever code the file names, and nothing there notices
damage. Ours ends with its own SHA-256, after the point where an unpickler stops. One without that, as from Megatron,
is checked by what it says: pieces fill their tensors exactly, and share no byte of a shard.
"""

import hashlib
import io
import itertools
import math
import pickle
import pickletools
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.filesystem import _StorageInfo

_SEAL = b"\nsha256:"
_SEAL_BYTES = len(_SEAL) + 64
_OPTIMIZER = "optimizer.state."


def index_bytes(index: dcp.Metadata) -> bytes:
    content = pickle.dumps(index)
    return content + _seal(content)


def parse_index(content: bytes, ours: bool) -> dcp.Metadata:
    """A damaged index can raise anything. `ours` says that rlmega wrote it, and so which optimizer state it holds."""
    body = content[:-_SEAL_BYTES]
    seal = content[-_SEAL_BYTES:]
    if seal.startswith(_SEAL):
        if seal != _seal(body):
            raise ValueError("its SHA-256 is wrong")
        return _DataOnly(io.BytesIO(body)).load()
    _check_opcodes(content)
    index = _DataOnly(io.BytesIO(content)).load()
    tensors = tensors_of(index)
    for key, tensor in tensors.items():
        if ours or "optimizer." not in key:  # Megatron's own optimizer state has other forms, and is never read
            _check_pieces(key, tensor, index)
    _check_places(index)
    if ours:
        _check_keys(tensors, index)
    return index


def tensors_of(index: dcp.Metadata) -> dict[str, dcp.TensorStorageMetadata]:
    entries = index.state_dict_metadata.items()
    return {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}


def _seal(content: bytes) -> bytes:
    return _SEAL + hashlib.sha256(content).hexdigest().encode()


def _check_opcodes(content: bytes) -> None:
    """A wrong length or memo slot would have the unpickler take gigabytes. genops raises on the former."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > len(content):
            raise ValueError("it is not a whole pickle")


def _check_pieces(key: str, tensor: dcp.TensorStorageMetadata, index: dcp.Metadata) -> None:
    """Boxes fill a tensor, each element once, exactly if their signed corners add up to the tensor's own."""
    corners: Counter[tuple[int, ...]] = Counter()
    for chunk in tensor.chunks:
        corners.update(_corners(chunk.offsets, chunk.sizes))
    corners.subtract(_corners([0] * len(tensor.size), tensor.size))
    if any(corners.values()) or not isinstance(tensor.properties.dtype, torch.dtype):
        raise ValueError(f"the pieces of {key} do not make up that tensor")
    if any(dcp.MetadataIndex(key, chunk.offsets) not in index.storage_data for chunk in tensor.chunks):
        raise ValueError(f"a piece of {key} lies in no shard")


def _corners(offsets: Sequence[int], sizes: Sequence[int]) -> Counter[tuple[int, ...]]:
    edges = [((start, -1), (start + size, 1)) for start, size in zip(offsets, sizes, strict=True)]
    corners: Counter[tuple[int, ...]] = Counter()
    for corner in itertools.product(*edges):
        corners[tuple(position for position, _ in corner)] += math.prod(sign for _, sign in corner)
    return corners


def _check_places(index: dcp.Metadata) -> None:
    places = sorted((place.relative_path, place.offset, place.length) for place in index.storage_data.values())
    for (shard, offset, length), (next_shard, next_offset, _) in itertools.pairwise(places):
        if shard == next_shard and offset + length > next_offset:
            raise ValueError(f"two pieces overlap in {shard}")


def _check_keys(tensors: dict[str, dcp.TensorStorageMetadata], index: dcp.Metadata) -> None:
    """A misspelt or lost key would pass for a tensor that was not saved, such as the master of a weight."""
    if sum(len(tensor.chunks) for tensor in tensors.values()) != len(index.storage_data):
        raise ValueError("it places pieces that belong to no tensor")
    trained = {key.removeprefix(_OPTIMIZER).partition(".")[2] for key in tensors if key.startswith(_OPTIMIZER)}
    for key in sorted(trained):
        has_master = key in tensors and tensors[key].properties.dtype != torch.float32
        states = ["exp_avg", "exp_avg_sq", *(["param"] if has_master else [])]
        for needed in (key, *(f"{_OPTIMIZER}{state}.{key}" for state in states)):
            if needed not in tensors:
                raise ValueError(f"it lacks {needed}")


class _DataOnly(pickle.Unpickler):
    """Builds the plain records that torch and Megatron put into an index, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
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
