"""How a rank ends early: on a signal, on its own error, or on another rank's error or silence."""

import contextlib
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import psutil

from rlmega.distributed import signals
from rlmega.distributed.heartbeat import Heartbeat, Loss
from rlmega.distributed.launch import LOST, Placement
from rlmega.distributed.meeting import Meeting
from rlmega.errors import RlmegaError, RunError, SharedError, first_line
from rlmega.support.streams import Outlet
from rlmega.support.terminal import printable

_START_S = 5  # by then a launcher has started all of its ranks, and ended them if one has failed
_TELL_S = 2
_MEET_S = 600  # at least, for all ranks to start: imports from a busy file system can take minutes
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


class PeerFailure(RunError):
    """This rank failed because another had. The message is the other's."""


class Terminated(SystemExit):
    """The run stopped in good order on a signal, and has said so."""


class Watchdog:
    """Python runs signal handlers between bytecodes, so a rank that waits in a collective never sees them. A thread
    does, and ends the rank when waiting is of no use."""

    def __init__(self, logs: Path, placement: Placement) -> None:
        self.phase = "starting"
        self.step = 0
        self.can_save = False  # until then a signal ends the rank at once
        self.request = signals.StopRequest()
        self.say: Callable[[str], None] = lambda text: None
        self._logs = logs
        self._placement = placement
        self._note = logs / "failure.txt"  # the first rank to fail creates it
        self._farewell = logs / ".left"  # holds the signal on which a rank has left without waiting for the others
        self._has_folder = False  # until then those two may be another run's
        self._heartbeat: Heartbeat | None = None
        self._neighbours: dict[int, psutil.Process] = {}
        self._failed = False
        self._giving_up = threading.Lock()
        self._joining_since: float | None = None
        self._meet_s: float = _MEET_S

    @property
    def terminated(self) -> bool:
        """Whether this rank has been asked to stop."""
        return bool(self.request.signal)

    def __enter__(self) -> "Watchdog":
        self._stderr = os.dup(2)  # the terminal, before the display takes it
        self._signals, self._wakeup = socket.socketpair()
        self._signals.settimeout(0.2)
        self._wakeup.setblocking(False)
        self._restore = contextlib.ExitStack()
        self._restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._wakeup.fileno()))
        self._stop_signals = self._restore.enter_context(signals.handling(self.request.ask))
        self._thread = threading.Thread(target=self._watch, args=(os.getppid(),), name="watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._heartbeat:
            self._heartbeat.close(first_line(error) if isinstance(error, Exception) else None)
        self._restore.close()
        self._wakeup.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._wakeup.close()
        self._signals.close()
        os.close(self._stderr)
        if isinstance(error, PeerFailure) and self.terminated:  # the launcher has seen the root error already
            raise SystemExit(1)

    def meet(self, timeout_s: float) -> Meeting:
        """Waits for the other ranks, and from then on listens for their silence."""
        self._meet_s = max(_MEET_S, timeout_s)
        self._joining_since = time.monotonic()  # a launcher takes no notice of a rank that has exited with code 0
        self._meeting = Meeting(self._placement)
        self._joining_since = None
        if self._placement.ranks > 1:
            # torch aborts a rank four times this long after NCCL has lost a peer. The heartbeat must come first, since
            # it names that peer, and its exit code says whether a restart is of use.
            os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", str(max(int(300 * timeout_s), 15_000)))
            self._heartbeat = Heartbeat(self._meeting, timeout_s, self._give_up)
        return self._meeting

    def take_folder(self) -> None:
        """Call it once the run's folder is claimed, and on rank 0 before any other."""
        if self._placement.rank == 0:
            self._note.unlink(missing_ok=True)
            self._farewell.unlink(missing_ok=True)
        self._has_folder = True

    def watch_processes(self, pids: Mapping[int, int]) -> None:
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
            self._follow()
            self._failed = True
            if isinstance(error, RankFailure | PeerFailure):
                self._claim(str(error))
                raise
            if isinstance(error, RlmegaError):
                who = "The run" if isinstance(error, SharedError) else f"Rank {self._placement.rank}"
                self._claim(f"{who} failed {self._when()}: {error}")
                raise
            traceback.print_exc()
            if self._neighbours:
                time.sleep(0.2)  # a killed process closes its sockets a moment before it is seen to be gone
            loss = self._heartbeat.loss if self._heartbeat else None
            if loss and loss.code == LOST and not self._loss():
                self._give_up(loss)
            message = self._loss() or self.explain(error)
            if self._claim(message):
                raise RankFailure(message) from error
            raise PeerFailure(self.first_failure() or message) from error

    def first_failure(self) -> str:
        """The job's, if one is on record."""
        return self._note.read_text(encoding="utf-8") if self._note.exists() else ""

    def explain(self, error: BaseException, doing: str = "") -> str:
        """Words for an unexpected error of this rank. `doing` is more exact than the phase."""
        rank = self._placement.rank
        when = self._when(doing)
        where = f"The traceback is in {self._logs / f'rank_{rank}.log'}."
        if type(error).__name__ == "OutOfMemoryError" or "CUDA error: out of memory" in str(error):
            fix = _OUT_OF_MEMORY.get(self.phase, "raise parallel.tp or parallel.pp, or use more GPUs")
            return f"Rank {rank} ran out of GPU memory {when}. To fit, {fix}. {where}"
        return f"Rank {rank} failed {when}: {type(error).__name__}: {first_line(error).rstrip('.')}. {where}"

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

    def _when(self, doing: str = "") -> str:
        if not self.step:
            return f"at start-up ({doing or self.phase})"
        return f"in {doing}, in step {self.step}" if doing else f"in phase {self.phase} of step {self.step}"

    def _claim(self, message: str) -> bool:
        """True unless another failure is on record."""
        if not self._has_folder:
            return True
        try:
            with self._note.open("x", encoding="utf-8") as file:
                file.write(printable(message))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _leave(self, number: int) -> NoReturn:
        """Ends this rank now. The others find the note, and do not take that for a crash."""
        if self._has_folder:
            with contextlib.suppress(OSError), self._farewell.open("x") as file:
                file.write(str(int(number)))
        signals.leave(number)

    def _follow(self) -> None:
        """Leaves too if another rank has left on a signal."""
        if self._has_folder:
            with contextlib.suppress(OSError):
                signals.leave(int(self._farewell.read_text() or signal.SIGTERM))

    def _give_up(self, loss: Loss) -> NoReturn:
        """Ends this rank, since no collective call can end. Each node's first rank that is left says why."""
        self._failed = True
        self._giving_up.acquire()  # the main thread and the heartbeat's may both come here
        meeting = self._meeting
        left = [rank for rank, node in enumerate(meeting.nodes) if node == meeting.site.node and rank not in loss.ranks]
        advice = " The same command resumes from the last checkpoint." * (loss.code == LOST)
        message = f"{loss.message} The job ends {self._when()}.{advice}"

        def tell() -> None:
            Outlet(self._stderr).write(printable(f"rlmega: {message}\n").encode())
            self._claim(message)

        if left[:1] == [self._placement.rank]:
            telling = threading.Thread(target=tell, daemon=True)  # the file system may be across the same link
            telling.start()
            telling.join(_TELL_S)
        elif self._heartbeat:  # a launcher would end that rank as soon as this one has gone
            time.sleep(self._heartbeat.interval + _TELL_S)
        os._exit(loss.code)

    def _watch(self, parent: int) -> None:
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        while True:
            with contextlib.suppress(TimeoutError):
                numbers = self._signals.recv(64)
                if not numbers:
                    return
                for number in numbers:
                    self._receive(number, under_torchrun)
            if under_torchrun and os.getppid() != parent:  # killed, it leaves its ranks running
                self.request.ask(signal.SIGTERM)
            if self.request.at_once:
                self._leave(signal.SIGINT)
            if self.terminated and not self._failed:
                self._end_if_nothing_can_be_saved()
            since = self._joining_since
            if since and time.monotonic() - since > _START_S and self._placement.a_rank_has_left():
                self._abort(
                    f"Rank {self._placement.rank} waits in open_run for a rank that has exited. Every rank must make "
                    "the same calls in the same order."
                )
            if since and time.monotonic() - since > self._meet_s:
                self._abort(
                    f"Rank {self._placement.rank} has waited {self._meet_s:g} s for the job's other ranks. See their "
                    "nodes' output, and whether they reach the first. If they are slow to start, raise "
                    "trainer.heartbeat_timeout_s above that."
                )

    def _receive(self, number: int, under_torchrun: bool) -> None:
        if number not in self._stop_signals:
            return
        if under_torchrun and number == signal.SIGTERM and self.request.signal == signal.SIGINT:
            number = signal.SIGINT  # that is how torchrun passes on a second Ctrl-C
        self.request.receive(number)
        if number == signal.SIGINT and self.can_save and not self.request.at_once:
            # From a thread of its own, since a terminal can block.
            threading.Thread(target=self.say, args=("Stopping. A second Ctrl-C leaves at once.",), daemon=True).start()

    def _end_if_nothing_can_be_saved(self) -> None:
        """Launchers answer one rank's death with SIGTERM to the rest, which can then reach no safe point."""
        loss = self._loss()
        if loss:
            self._follow()
            self._abort(loss)
        if not self.can_save:
            self._leave(self.request.signal)

    def _abort(self, message: str) -> NoReturn:
        if self._claim(message):
            Outlet(self._stderr).write(printable(f"rlmega: {message}\n").encode())
        os._exit(1)
