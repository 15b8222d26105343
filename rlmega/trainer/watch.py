"""How a rank ends early: on a signal, on its own error, or on another rank's."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from rlmega.errors import RlmegaError, RunError, first_line
from rlmega.launch import Placement

_CTRL_C_GRACE_S = 5
_FORWARD = "lower {0}.tokens_per_microbatch, or raise parallel.tp, parallel.pp or parallel.cp"
_UPDATE = "set {0}.recompute=true, " + _FORWARD
_OUT_OF_MEMORY = {
    **dict.fromkeys(["ref", "old_log_prob"], _FORWARD.format("actor")),
    "reward_model": _FORWARD.format("actor"),
    "values": _FORWARD.format("critic"),
    "update_actor": _UPDATE.format("actor"),
    "update_critic": _UPDATE.format("critic"),
    **dict.fromkeys(["gen", "testing"], "lower rollout.embedded_batch, or use SGLang"),
    "update_weights": "lower rollout.bucket_mib or rollout.memory_fraction, or raise rollout.tp",
    "wake": "lower rollout.memory_fraction",
}


class RankFailure(RunError):
    """The job's first error. Its message names the rank."""


class Aftershock(RunError):
    """This rank failed because another had. The message is the other's."""


class Terminated(SystemExit):
    """The run stopped in good order on SIGTERM, and has said so."""


class Watch:
    """Python runs signal handlers between bytecodes, so a rank that waits in a collective never sees them. A thread
    does, and ends the rank when waiting is of no use."""

    def __init__(self, logs: Path, placement: Placement) -> None:
        self.phase, self.step = "starting", 0
        self.can_save = False  # until then SIGTERM ends the rank at once
        self.terminated = False
        self._logs, self._placement = logs, placement
        self._note = logs / "failure.txt"  # the first rank to fail creates it
        self._interrupted_at: float | None = None
        self._neighbours: dict[int, psutil.Process] = {}
        self._failed = False

    def __enter__(self) -> "Watch":
        if self._placement.rank == 0:
            self._note.unlink(missing_ok=True)
        self._stderr = os.dup(2)  # the terminal, before the display takes it
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._old_wakeup = signal.set_wakeup_fd(self._wakeup.fileno())
        self._old_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        self._thread = threading.Thread(target=self._watch, args=(os.getppid(),), name="watch", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        signal.signal(signal.SIGTERM, self._old_handler)
        signal.set_wakeup_fd(self._old_wakeup)
        self._wakeup.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._wakeup.close()
        self._signals.close()
        os.close(self._stderr)
        if isinstance(error, Aftershock) and self.terminated:  # the launcher has seen the root error already
            raise SystemExit(1)

    def meet(self, pids: Mapping[int, int]) -> None:
        """Takes the process of each rank on this node."""
        for rank, pid in pids.items():
            with contextlib.suppress(psutil.NoSuchProcess):  # in another container
                self._neighbours[rank] = psutil.Process(pid)

    def part(self) -> None:
        """From here on, another rank may exit without having failed."""
        self._neighbours = {}

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Goes inside whatever other ranks depend on, so that the root error is on record before they fail too."""
        try:
            yield
        except Exception as error:
            if self._interrupted_at:
                raise KeyboardInterrupt from None
            self._failed = True
            if isinstance(error, RlmegaError):
                self._claim(f"Rank {self._placement.rank} failed {self._when()}: {error}")
                raise
            traceback.print_exc()
            if self._neighbours:
                time.sleep(0.2)  # a killed process closes its sockets a moment before it is seen to be gone
            if self._claim(message := self._loss() or self._explain(error)):
                raise RankFailure(message) from error
            raise Aftershock(self._note.read_text() or message) from error

    def _explain(self, error: Exception) -> str:
        rank = self._placement.rank
        where = f"The traceback is in {self._logs / f'rank_{rank}.log'}."
        if type(error).__name__ == "OutOfMemoryError" or "CUDA error: out of memory" in str(error):
            fix = _OUT_OF_MEMORY.get(self.phase, "raise parallel.tp or parallel.pp, or use more GPUs")
            return f"Rank {rank} ran out of GPU memory {self._when()}. To fit, {fix}. {where}"
        return f"Rank {rank} failed {self._when()}: {type(error).__name__}: {first_line(error).rstrip('.')}. {where}"

    def _loss(self) -> str | None:
        for rank, process in self._neighbours.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    continue
            return (
                f"Rank {rank} was killed or crashed {self._when()}. The usual cause is a node out of host memory "
                f"(see dmesg). Its log is {self._logs / f'rank_{rank}.log'}."
            )
        return None

    def _when(self) -> str:
        return f"in phase {self.phase} of step {self.step}" if self.step else f"at start-up ({self.phase})"

    def _claim(self, message: str) -> bool:
        """True unless another failure is on record."""
        try:
            with self._note.open("x") as file:
                file.write(message)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _watch(self, parent: int) -> None:
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        while True:
            if select.select([self._signals], [], [], 0.2)[0]:
                if not (numbers := self._signals.recv(64)):
                    return
                self.terminated |= signal.SIGTERM in numbers
                if signal.SIGINT in numbers and not self._interrupted_at:
                    self._interrupted_at = time.monotonic()
            self.terminated |= under_torchrun and os.getppid() != parent  # killed, it leaves its ranks running
            if self._interrupted_at:
                if time.monotonic() - self._interrupted_at > _CTRL_C_GRACE_S:
                    os._exit(128 + signal.SIGINT)
            elif self.terminated and not self._failed:
                # Launchers answer one rank's death with SIGTERM to the rest, which can then reach no safe point.
                if (loss := self._loss()) and self._claim(loss):
                    os.write(self._stderr, f"rlmega: {loss}\n".encode())
                if loss or not self.can_save:
                    sys.stdout.flush()
                    os._exit(1 if loss else 128 + signal.SIGTERM)
