"""The weights' way to GPUs that only generate: a process group of the first training rank and all of those.

The engines' own processes are not in it. Each rank hands what it receives to its engine, as on shared GPUs, so an
engine can die and come back without breaking the group.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlmega.distributed.meeting import Meeting
from rlmega.distributed.rendezvous import TIMEOUT
from rlmega.inference.buckets import flatten, in_buckets, view_of
from rlmega.inference.sync import NamedTensors, WeightSync


class Channel:
    """NCCL on GPUs and gloo on CPUs. Rank 0 and the `receivers` must make one together."""

    def __init__(self, meeting: Meeting, receivers: range, device: torch.device) -> None:
        members = [0, *receivers]
        kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        store = dist.PrefixStore("weights", meeting.store)
        self._group = kind(store, members.index(meeting.placement.rank), len(members), TIMEOUT)
        self._device = device

    def send(self, tensors: NamedTensors, bucket_bytes: int) -> None:
        for bucket in in_buckets(tensors, bucket_bytes):
            flat, starts = flatten(bucket)
            entries = [
                (name, start, str(tensor.dtype).removeprefix("torch."), tensor.shape)
                for start, (name, tensor) in zip(starts, bucket, strict=True)
            ]
            index = torch.frombuffer(bytearray(json.dumps(entries).encode()), dtype=torch.uint8).to(self._device)
            for tensor in (self._sizes(len(index), len(flat)), index, flat):
                self._broadcast(tensor)
            del flat, bucket, tensor
        self.end()

    def end(self) -> None:
        """Of one sync."""
        self._broadcast(self._sizes(0, 0))

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """One sync's tensors, a bucket at a time. The sender waits until all have been taken."""
        while True:
            sizes = self._broadcast(self._sizes(0, 0)).tolist()
            if not any(sizes):
                return
            index, flat = (self._broadcast(torch.empty(n, dtype=torch.uint8, device=self._device)) for n in sizes)
            for name, start, dtype, shape in json.loads(index.cpu().numpy().tobytes()):
                yield name, view_of(flat, start, getattr(torch, dtype), shape)
            del flat

    def close(self) -> None:
        """Not after a failure, when a member may never answer."""
        self._group.shutdown()

    def _sizes(self, index: int, flat: int) -> Tensor:
        return torch.tensor([index, flat], device=self._device)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()  # from the first member
        return tensor


class BroadcastSync(WeightSync):
    """Every training rank takes part in gathering each tensor, and the first, which has the channel, sends it."""

    def __init__(self, channel: Channel | None, bucket_mib: int) -> None:
        self._channel = channel
        self._bucket_bytes = bucket_mib * 2**20

    def _send(self, tensors: NamedTensors) -> None:
        if self._channel:
            self._channel.send(tensors, self._bucket_bytes)
            return
        for _ in tensors:
            pass
