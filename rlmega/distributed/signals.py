"""The signals that ask a command to stop: SIGTERM, Ctrl-C, and SIGHUP from a terminal that is gone."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from rlmega.support.streams import flush_output

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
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


@contextlib.contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends the stop signals to `handler`, but for those that the caller had us ignore, as nohup does."""
    previous = {}
    for number in STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, lambda received, _frame: handler(received))
    try:
        yield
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
