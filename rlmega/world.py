"""The ranks of a job, and the messages between them that are not tensors on a GPU."""

import datetime
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlmega.errors import InputError
from rlmega.launch import Placement

T = TypeVar("T")
# Ranks wait for one another while the slowest engine finishes, and long generations take this long.
TIMEOUT = datetime.timedelta(hours=3)


@dataclass
class Team:
    """Some ranks that talk over gloo, which leaves the GPUs free while an engine generates."""

    group: dist.ProcessGroup

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, self.group)
        return items

    def exchange(self, items: Sequence[T]) -> list[T]:
        """Sends items[r] to rank r, and returns what each rank sent here."""
        if self.size == 1:
            return list(items)
        parcels = [pickle.dumps(item) for item in items]
        sizes_out, sizes_in = (
            torch.tensor([len(parcel) for parcel in parcels]),
            torch.empty(self.size, dtype=torch.long),
        )
        dist.all_to_all_single(sizes_in, sizes_out, group=self.group)
        sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        received = torch.empty(int(sizes_in.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, sizes_in.tolist(), sizes_out.tolist(), group=self.group)
        return [pickle.loads(parcel.numpy().tobytes()) for parcel in received.split(sizes_in.tolist())]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.group)


@dataclass
class World(Team):
    """All ranks."""

    device: torch.device

    def teams(self, size: int) -> Team:
        """Cuts the world into teams of `size` consecutive ranks, and returns this rank's."""
        return Team(dist.new_subgroups(size, timeout=TIMEOUT, backend="gloo")[0])


def pick_device(placement: Placement) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if placement.local_rank >= torch.cuda.device_count():
        raise InputError(
            f"This node runs {placement.local_ranks} ranks but shows {torch.cuda.device_count()} GPU(s). "
            "Start one rank for each GPU."
        )
    return torch.device("cuda", placement.local_rank)


def pick_dtype(setting: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if setting == "bf16" or (setting == "auto" and device.type == "cuda") else torch.float32


def join_world(placement: Placement, device: torch.device) -> World:
    if placement.ranks == placement.local_ranks:  # one node: nothing needs to listen beyond loopback
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        rank=placement.rank,
        world_size=placement.ranks,
        timeout=TIMEOUT,
        store=dist.HashStore() if placement.ranks == 1 else None,
        init_method=None if placement.ranks == 1 else placement.rendezvous,
    )
    return World(dist.new_group(backend="gloo", timeout=TIMEOUT), device)
