"""Keeps a user's loop from hanging the job.

Every public call that needs the other ranks starts by meeting them and naming itself. A rank whose loop raises comes to
the same meeting with its error. So the ranks always learn that one has failed, or has taken another way, before any of
them enters a collective, and they can still save together.
"""

import contextlib
import itertools
from collections.abc import Iterator

from torch import Tensor

from rlmega.batch.batch import Replicas
from rlmega.errors import SharedError, UsageError
from rlmega.megatron.mesh import Mesh


class Lockstep(Replicas):
    def __init__(self, mesh: Mesh) -> None:
        self.device = mesh.device
        self.batch_numbers = itertools.count(1)  # all ranks make their batches together
        self._mesh = mesh
        self._inside: str | None = None  # the call that is under way, or that has failed on this rank alone

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        if self._inside:
            raise UsageError(
                f"{name} needs all ranks, so a loss cannot call it. Work that out first, and put it in a column."
            )
        self._inside = name
        try:
            self._mesh.world.check(place=name)
            yield
        except SharedError:
            self._inside = None
            raise
        self._inside = None

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Goes around the user's loop. An error of its own code becomes a SharedError on every rank."""
        try:
            yield
        except SharedError:
            raise
        except Exception as error:
            if self._inside:  # the others may be in a collective
                raise
            self._mesh.world.check(self._mesh.world.describe(error, "the loop"))

    def total(self, tensor: Tensor) -> Tensor:
        with self.call(f"a total of {_kind(tensor)} {list(tensor.shape)}"):
            return self._mesh.total(tensor.detach().to(self.device).contiguous())

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Each replica's tensor. Their lengths may differ."""
        mesh = self._mesh
        with self.call(f"a gather of {_kind(tensor)}"):
            is_first = mesh.replica_of_rank.index(mesh.replica) == mesh.world.rank
            parts = mesh.world.gather(tensor.detach().cpu().clone() if is_first else None)
            return [part.to(self.device) for part in parts if part is not None]

    def broadcast(self, name: str, tensor: Tensor) -> Tensor:
        with self.call(f"assigning the column {name!r} ({_kind(tensor)})"):
            return self._mesh.broadcast(tensor.contiguous().clone())


def _kind(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
