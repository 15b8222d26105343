"""Weights as SGLang's flattened buckets, passed by handle: CUDA IPC on a GPU, shared memory on a CPU."""

import base64
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

Named = list[tuple[str, Tensor]]
_ALIGNMENT = 256  # bytes; SGLang views each slice as its own dtype
# SGLang fuses these two of a DeepSeek layer, which we send in this order,
# and silently drops one that comes without the other.
_PAIR = ("q_a_proj.weight", "kv_a_proj_with_mqa.weight")
_DEVICE_ARGUMENT = 6  # of torch's rebuild_cuda_tensor


def in_buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[Named]:
    """No bucket is over `limit` bytes, except one that holds a single tensor or had to wait for a pair."""
    bucket: Named = []
    size = 0
    unpaired = False
    for name, tensor in tensors:
        if bucket and not unpaired and size + _padded(tensor) > limit:
            yield bucket
            bucket = []
            size = 0
        bucket.append((name, tensor))
        size += _padded(tensor)
        unpaired = name.endswith(_PAIR[0]) or (unpaired and not name.endswith(_PAIR[1]))
    if bucket:
        yield bucket


def share(bucket: Named, server_device: int) -> tuple[Tensor, str]:
    """The flat copy, which must outlive the server's read, and the handle to send.

    `server_device` is this GPU's index as the server counts them.
    """
    size = sum(_padded(tensor) for _, tensor in bucket)
    device = bucket[0][1].device
    flat = torch.empty(size, dtype=torch.uint8, device=device)
    metadata = []
    start = 0
    for name, tensor in bucket:
        end = start + tensor.nbytes
        flat[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        place = {"start_idx": start, "end_idx": end, "numel": tensor.nbytes}
        metadata.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **place))
        start += _padded(tensor)

    if flat.is_cuda:
        torch.cuda.synchronize(device)  # the server reads on a stream of its own
    else:  # the default passes a file descriptor, which only our own children may receive
        torch.multiprocessing.set_sharing_strategy("file_system")
    payload = {"flattened_tensor": _OnDevice(flat, server_device) if flat.is_cuda else flat, "metadata": metadata}
    return flat, base64.b64encode(ForkingPickler.dumps(payload)).decode()


class _OnDevice:
    """Pickles as a CUDA IPC handle that opens under another device index."""

    def __init__(self, tensor: Tensor, index: int) -> None:
        self._tensor = tensor
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments = reduce_tensor(self._tensor)
        return rebuild, (*arguments[:_DEVICE_ARGUMENT], self._index, *arguments[_DEVICE_ARGUMENT + 1 :])


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
