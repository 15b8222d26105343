"""The signals that ask a command to stop: SIGTERM, Ctrl-C, SIGHUP from a terminal that is gone, and a scheduler's."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NoReturn

from rlmega.support.streams import flush_output

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)  # that the job's time is running out
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *_WARNINGS)
_ECHO_S = 0.1  # one Ctrl-C may arrive twice: from the terminal, and from a parent that passes it on


class StopRequest:
    """What the signals so far ask for."""

    def __init__(self) -> None:
        self.signal = 0  # the first
        self.at_once = False  # after a second Ctrl-C
        self._pressed_at: float | None = None

    def ask(self, number: int) -> None:
        """Asks for an orderly stop. Repeating it changes nothing."""
        self.signal = self.signal or number

    def receive(self, number: int) -> None:
        """Call it once for each signal, as that arrives."""
        self.ask(number)
        if number != signal.SIGINT:
            return
        if self._pressed_at is None:
            self._pressed_at = time.monotonic()
        elif time.monotonic() - self._pressed_at > _ECHO_S:
            self.at_once = True


@dataclass
class _Handler:
    function: Callable[[int], None]

    def __call__(self, number: int, _frame: object) -> None:
        self.function(number)


def _is_ours(number: int) -> bool:
    """Not one that the caller had us ignore, as nohup does, nor a SIGUSR1 that a user's script has a use for."""
    current = signal.getsignal(number)
    if number in _WARNINGS:
        return current == signal.SIG_DFL or isinstance(current, _Handler)
    return number == signal.SIGTERM or current != signal.SIG_IGN


@contextlib.contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[Collection[int]]:
    """Sends the stop signals to `handler`, and gives those that it has taken."""
    previous = {}
    for number in filter(_is_ours, STOP_SIGNALS):
        previous[number] = signal.signal(number, _Handler(handler))
    try:
        yield list(previous)
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """A stop signal unwinds the block, which removes half-written output, and then ends the process.

    All are raised as KeyboardInterrupt, which no library takes for an error of its own.
    """
    request = StopRequest()

    def interrupt(number: int) -> None:
        repeated_hangup = request.signal and number == signal.SIGHUP  # the shell sends one, and the kernel another
        request.ask(number)
        if not repeated_hangup:
            raise KeyboardInterrupt

    try:
        with handling(interrupt):
            yield
    except KeyboardInterrupt:
        flush_output()
        leave(request.signal or signal.SIGINT)


def leave(number: int) -> NoReturn:
    """Exits as a signal asked. Python's own exit would wait for threads and process groups."""
    os._exit(exit_code(number))


def exit_code(number: int) -> int:
    return 128 + number


def cause(number: int) -> str:
    """As in "stopped by SIGTERM"."""
    names: dict[int, str] = {signal.SIGINT: "Ctrl-C", signal.SIGPIPE: "a closed output"}
    return names.get(number, signal.Signals(number).name)
