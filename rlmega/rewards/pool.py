"""Scores responses in worker processes, so that a scorer that hangs, crashes or exits costs one sample."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

from rlmega.config.rl import RewardConfig
from rlmega.data.rows import Row
from rlmega.errors import InputError
from rlmega.rewards.worker import ARGUMENTS, Score

_IMPORT_TIMEOUT_S = 300  # importing the user's file is not held to the limit for one response


class _Worker:
    def __init__(self, config: RewardConfig) -> None:
        self._config, self._ready = config, False
        self._connection, theirs = Pipe()
        # Its own session: Ctrl-C does not reach it, and killing its group also ends whatever the scorer started.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rlmega.rewards.worker", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,  # it ends when this closes
            start_new_session=True,
        )
        theirs.close()
        self._connection.send((config.function, config.kwargs))

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def wait_until_ready(self) -> None:
        if not self._ready:
            try:
                problem = self._receive(_IMPORT_TIMEOUT_S)
            except (EOFError, OSError) as error:
                problem = f"reward.function {self._config.function} did not load: {self._fate(error)}."
            if problem:
                self.kill()
                raise InputError(problem)
            self._ready = True

    def score(self, arguments: dict[str, Any]) -> Score:
        try:
            self.wait_until_ready()
            self._connection.send(arguments)
            return Score(*self._receive(self._config.timeout_s))
        except InputError as error:  # the file has changed since the run began
            return Score(None, error=str(error))
        except (EOFError, OSError) as error:
            return Score(None, error=self._fate(error))

    def kill(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            raise TimeoutError(f"no answer in {timeout:g} s")
        return self._connection.recv()

    def _fate(self, error: Exception) -> str:
        timed_out = isinstance(error, TimeoutError)
        self.kill()
        return f"{error} (reward.timeout_s)" if timed_out else "the scorer's process ended"


def no_score(_row: Row, _response: str) -> Future[Score]:
    """In the place of `RewardPool.submit`, when a reward model scores alone."""
    future: Future[Score] = Future()
    future.set_result(Score(0.0))
    return future


class RewardPool:
    """Starting one imports the user's function, and raises InputError if that fails."""

    def __init__(self, config: RewardConfig) -> None:
        self._config, self._closed = config, False
        self._workers = [_Worker(config)]
        self._workers[0].wait_until_ready()
        self._workers += [_Worker(config) for _ in range(config.workers - 1)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(config.workers):
            self._idle.put(index)
        self._threads = ThreadPoolExecutor(config.workers, thread_name_prefix="reward")

    def submit(self, row: Row, response: str) -> Future[Score]:
        """The future never raises: a failure is a Score with an error."""
        values = row.data_source, response, row.ground_truth, row.extra_info
        return self._threads.submit(self._score, dict(zip(ARGUMENTS, values, strict=True)))

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()

    def _score(self, arguments: dict[str, Any]) -> Score:
        index = self._idle.get()
        try:
            if not self._workers[index].alive and not self._closed:
                self._workers[index] = _Worker(self._config)
            return self._workers[index].score(arguments)
        finally:
            self._idle.put(index)
