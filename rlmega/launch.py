"""Where a process stands in its job, and how our launchers start, watch and end a job's ranks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, NamedTuple

from rlmega.errors import InputError, RunError

_POLL_S = 0.1
_UNWIND_S = 3  # for interrupted ranks, before they are killed
_SAVE_S = 30  # after SIGTERM, from the first rank that ends badly: the others may still be completing a checkpoint


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    rendezvous: str = "env://"

    @classmethod
    def from_environment(cls) -> "Placement":
        """Reads torchrun's variables. Without them the job is this one process."""
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_rank, local_ranks = (
            int(os.environ.get("LOCAL_RANK", rank)),
            int(os.environ.get("LOCAL_WORLD_SIZE", ranks)),
        )
        return cls(rank, ranks, local_rank, local_ranks, os.environ.get("RLMEGA_RENDEZVOUS", "env://"))

    def environment(self) -> dict[str, str]:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RLMEGA_RENDEZVOUS"
        return dict(zip(names, map(str, vars(self).values()), strict=True))


class Program(NamedTuple):
    """What every rank runs. The function goes by name, so that the launcher need not import torch."""

    function: str  # module:name
    argument: Any


class Ending(NamedTuple):
    rank: int
    host: str
    code: int  # as from Popen: negative for a signal
    message: str = ""  # only a rank that caught its error has one


class Rank:
    """A child process that runs rlmega/rank.py, and ends when this process does. `options` go to Popen."""

    def __init__(self, program: Program, placement: Placement, environment: Mapping[str, str], **options: Any) -> None:
        self._where = placement.rank, socket.gethostname()
        self._ending: Ending | None = None
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rlmega.rank", str(theirs.fileno())],
            env={**environment, **placement.environment()},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # it gets each signal once, from us, and its group holds whatever it forks
            **options,
        )
        theirs.close()
        self._connection.send(program)

    def poll(self) -> Ending | None:
        if not self._ending and self._connection.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                self._ending = Ending(*self._where, *self._connection.recv())
        if not self._ending and (code := self._process.poll()) is not None:
            self._ending = Ending(*self._where, code)
        return self._ending

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def end_ranks(ranks: Sequence[Rank]) -> None:
    """With SIGINT, since SIGTERM asks for a checkpoint, which needs every rank alive."""
    for rank in ranks:
        rank.send_signal(signal.SIGINT)
    deadline = time.monotonic() + _UNWIND_S
    for rank in ranks:
        rank.kill(deadline)


def watch(poll: Callable[[], list[Ending | None]], terminate: Callable[[], Any]) -> int:
    """Waits until all ranks have ended, or one has failed, and raises that one's error. Passes SIGTERM on."""
    received, passed_on, deadline = threading.Event(), False, None
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        while not all(endings := poll()):
            if received.is_set() and not passed_on:
                terminate()
                passed_on = True
            if any(ending and ending.code for ending in endings):
                # A rank that died silently may be seen a moment after the peers that tripped over its death.
                deadline = deadline or time.monotonic() + (_SAVE_S if passed_on else 0.5)
                if time.monotonic() > deadline:
                    break
            time.sleep(_POLL_S)
    finally:
        signal.signal(signal.SIGTERM, previous)

    stopped = {128 + signal.SIGTERM, -signal.SIGTERM} if passed_on else {128 + signal.SIGTERM}
    if failures := [ending for ending in endings if ending and ending.code and ending.code not in stopped]:
        raise _error(min(failures, key=lambda ending: bool(ending.message)))
    return 128 + signal.SIGTERM if any(ending and ending.code for ending in endings) else 0


def _error(ending: Ending) -> InputError | RunError:
    elsewhere = ending.host != socket.gethostname()
    who = f"rank {ending.rank} on {ending.host}" if elsewhere else f"rank {ending.rank}"
    if ending.message and ending.code == 2:  # bad input fails alike on every rank that sees the same files
        return InputError(f"{who}: {ending.message}" if elsewhere else ending.message)
    if ending.message:  # those of trainer/watch.py name their rank already
        return RunError(ending.message if ending.message.startswith("Rank ") else f"{who}: {ending.message}")
    fate = f"exited with code {ending.code}" if ending.code > 0 else f"was killed by signal {-ending.code}"
    if ending.code == -signal.SIGKILL:
        fate += ", which often means that the host ran out of memory"
    return RunError(f"{who} {fate}. See logs/rank_{ending.rank}.log in the run's folder.")


def thread_share(ranks: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks))}


def launch_ranks(program: Program, count: int) -> int:
    """Runs the ranks of one node. They meet through a file, so no port is opened for that."""
    ranks: list[Rank] = []

    def terminate() -> None:
        for rank in ranks:
            rank.send_signal(signal.SIGTERM)

    with tempfile.TemporaryDirectory(prefix="rlmega-") as folder:
        try:
            for index in range(count):
                placement = Placement(index, count, index, count, f"file://{folder}/rendezvous")
                ranks.append(Rank(program, placement, {**thread_share(count), **os.environ}))
            return watch(lambda: [rank.poll() for rank in ranks], terminate)
        finally:
            end_ranks(ranks)
