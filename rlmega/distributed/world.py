"""The ranks of a job, and the messages between them that are not tensors on a GPU."""

import contextlib
import datetime
import functools
import itertools
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlmega.distributed.launch import Placement
from rlmega.errors import InputError, PluginError, RlmegaError, SharedError, first_line

T = TypeVar("T")
# Ranks wait for one another while the slowest engine finishes, and long generations take this long.
TIMEOUT = datetime.timedelta(hours=3)
_JOINS = itertools.count()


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

    def all_to_all(self, items: Sequence[T]) -> list[T]:
        """Sends items[r] to rank r, and returns what each rank sent here."""
        if self.size == 1:
            return list(items)
        parcels = [pickle.dumps(item) for item in items]
        sizes_out = torch.tensor([len(parcel) for parcel in parcels])
        sizes_in = torch.empty(self.size, dtype=torch.long)
        dist.all_to_all_single(sizes_in, sizes_out, group=self.group)
        sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        received = torch.empty(int(sizes_in.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, sizes_in.tolist(), sizes_out.tolist(), group=self.group)
        return [pickle.loads(parcel.numpy().tobytes()) for parcel in received.split(sizes_in.tolist())]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.group)


class _Announced(SharedError):
    """All ranks have heard of it."""


@dataclass
class World(Team):
    """All ranks."""

    device: torch.device
    # Words for an unexpected error of this rank, given what it was doing.
    explain: Callable[[BaseException, str], str] = lambda error, doing: f"{doing} failed: {first_line(error)}"

    @contextlib.contextmanager
    def together(self, doing: str = "") -> Iterator[None]:
        """If the block fails on any rank, all raise SharedError. Every rank must enter it, and a collective call inside
        must come right after `check`."""
        failure = None
        try:
            yield
        except _Announced:
            raise
        except (Exception, SystemExit) as error:  # a user's function may call sys.exit
            failure = self.describe(error, doing)
        self.check(failure)

    def describe(self, error: BaseException, doing: str) -> str:
        """An error of this rank as one message. The traceback of an unexpected one goes to the log."""
        if isinstance(error, PluginError) and error.__cause__:
            return self.describe(error.__cause__, str(error))
        if isinstance(error, RlmegaError):
            return str(error)
        traceback.print_exception(error)
        return self.explain(error, doing)

    def check(self, failure: str | None = None, place: str = "") -> None:
        """Raises SharedError on every rank if any gives a failure, or if they have not all come to the same `place`."""
        failures, places = zip(*self.gather((failure, place)), strict=True)
        for found in failures:
            if found is not None:
                raise _Announced(found)
        for rank, found in enumerate(places):
            if found != places[0]:
                raise _Announced(
                    f"Rank 0 has come to {places[0]}, and rank {rank} to {found}. Every rank must make the same "
                    "calls in the same order, so branch only on what all of them know, such as a total."
                )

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
    """On one node, nothing listens beyond loopback."""
    from_variables = placement.ranks > 1 and placement.rendezvous == "env://"
    one_node = placement.ranks == placement.local_ranks
    only_assumed = from_variables and "LOCAL_WORLD_SIZE" not in os.environ
    if one_node:
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = os.environ.get(name, loopback) if only_assumed else loopback
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    meets_here = not only_assumed or os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1")
    on_loopback = from_variables and one_node and meets_here and not launcher_serves
    store = dist.HashStore() if placement.ranks == 1 else _shared_store(placement, on_loopback)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        rank=placement.rank,
        world_size=placement.ranks,
        timeout=TIMEOUT,
        store=dist.PrefixStore(f"rlmega/{next(_JOINS)}", store) if placement.ranks > 1 else store,
    )
    return World(dist.new_group(backend="gloo", timeout=TIMEOUT), device)


@functools.cache
def _shared_store(placement: Placement, on_loopback: bool) -> dist.Store:
    """It lasts as long as the process, since a script may open one run after another."""
    if on_loopback:
        return _loopback_store(placement)
    store, _, _ = next(dist.rendezvous(placement.rendezvous, placement.rank, placement.ranks, timeout=TIMEOUT))
    store.set_timeout(TIMEOUT)
    return store


def _loopback_store(placement: Placement) -> dist.Store:
    """The store that torch would open listens on every interface, whatever MASTER_ADDR says."""
    port = int(os.environ["MASTER_PORT"])
    serves = placement.rank == 0
    listener = socket.create_server(("127.0.0.1", port)).detach() if serves else None
    return dist.TCPStore("127.0.0.1", port, placement.ranks, serves, TIMEOUT, master_listen_fd=listener)
