"""Output that cannot fail a run: a terminal may be gone, a pipe closed, and a log's disk full."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rlmega.support.terminal import printable


class Outlet(io.RawIOBase):
    """Writes to a file descriptor, and drops what that does not take. `on_broken_pipe` hears that the reader left."""

    def __init__(self, descriptor: int, on_broken_pipe: Callable[[], None] = lambda: None) -> None:
        self._descriptor = descriptor
        self._on_broken_pipe = on_broken_pipe

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        rest = bytes(data)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except BrokenPipeError:
            self._on_broken_pipe()
        except OSError:
            pass
        return len(data)


@contextlib.contextmanager
def printable_output() -> Iterator[None]:
    """Whatever Python code prints passes `printable`, is written at once, and raises nothing.

    The streams are changed in place, since loggers hold on to them.
    """
    streams: dict[int, Any] = {1: sys.stdout, 2: sys.stderr}
    flush_output()
    for descriptor, stream in streams.items():
        stream.write = functools.partial(_write_printable, Outlet(descriptor))
    try:
        yield
    finally:
        for stream in streams.values():
            vars(stream).pop("write", None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()


def _write_printable(outlet: Outlet, text: str) -> int:
    outlet.write(printable(text).encode())
    return len(text)
