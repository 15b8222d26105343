"""The trainer's end of one scoring process."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from typing import Any

from rlmega.config.rl import RewardConfig
from rlmega.errors import InputError
from rlmega.rewards.worker import config_key
from rlmega.support.terminal import printable

_IMPORT_TIMEOUT_S = 300  # importing the user's file is not held to the limit for one response
_CHUNK = 2**16


class ScoringProcess:
    def __init__(self, scorer: str, config: RewardConfig) -> None:
        self._name = f"{config_key(scorer, config)} {scorer}"
        self._connection, theirs = Pipe()
        # Its own session: Ctrl-C does not reach it, and killing its group also ends whatever the scorer started.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "rlmega.rewards.worker", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,  # it ends when this closes
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        theirs.close()
        self._sender = ThreadPoolExecutor(1)  # a write blocks for as long as the scorer does
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        self._sender.submit(self._connection.send, (scorer, config))

    def wait_until_loaded(self) -> list[str]:
        """The reward.kwargs that the scorer takes. Raises InputError."""
        try:
            answer = self.receive(_IMPORT_TIMEOUT_S)
        except (EOFError, OSError):
            raise InputError(f"{self._name} did not load: its process ended.") from None
        if answer is None:
            raise InputError(f"{self._name} did not load in {_IMPORT_TIMEOUT_S} s.")
        if isinstance(answer, InputError):
            raise InputError(printable(str(answer)))
        return answer

    def send(self, pickled: bytes) -> None:
        self._sender.submit(self._connection.send_bytes, pickled)

    def receive(self, timeout: float) -> Any:
        """None if nothing comes in time. Raises EOFError or OSError once the process has ended."""
        return self._connection.recv() if self._connection.poll(timeout) else None

    def kill(self) -> None:
        """From any thread."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()
        self._relay.join(1)  # something that the scorer started in a session of its own may hold the pipe open

    def _relay_output(self) -> None:
        """Takes whatever the scorer prints to our own log, in whole lines, so that no secret is cut in two."""
        assert self._process.stdout
        held = b""
        with self._process.stdout as output:
            while chunk := output.read(_CHUNK):
                held += chunk
                end = len(held) if len(held) > 16 * _CHUNK else max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
                _log(held[:end])
                held = held[end:]
        _log(held)


def _log(output: bytes) -> None:
    with contextlib.suppress(OSError):  # on a full disk the pipe must still be emptied
        sys.stderr.write(printable(output.decode(errors="replace")))
        sys.stderr.flush()
