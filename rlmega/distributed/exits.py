"""How an error of ours leaves a process: as one message for the whole job, and an exit code."""

import contextlib
import functools
import sys
import time
from types import TracebackType

from rlmega.distributed.launch import Placement
from rlmega.distributed.watchdog import PeerFailure, RankFailure
from rlmega.errors import InputError, RlmegaError
from rlmega.support.terminal import printable

_PATIENCE_S = 10


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal is gone, and the exit code still tells
        print(printable(text), file=sys.stderr, flush=True)


def report(error: RlmegaError) -> int:
    """Says it and returns the exit code.

    Bad input fails on every rank alike. The others give a node's first rank time to speak, and the launcher then ends
    them; a rank that is still here after that had an error of its own. Likewise for a rank that failed first.
    """
    placement = Placement.from_environment()
    named = isinstance(error, RankFailure | PeerFailure)
    if isinstance(error, PeerFailure) or (placement.local_rank and not named):
        time.sleep(_PATIENCE_S)
    rank = f"rank {placement.rank}: " if placement.rank and not named else ""
    say(f"rlmega: {rank}{error}")
    return 2 if isinstance(error, InputError) else 1


@functools.cache
def report_uncaught_errors() -> None:
    """Makes a user's script end as our commands do. It may still catch the error itself."""
    usual = sys.excepthook
    stderr = sys.stderr  # torch's hook goes around this one, and swaps it for a buffer that an exit would lose

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, RlmegaError) and not hasattr(sys, "ps1"):  # and no interactive session
            with contextlib.redirect_stderr(stderr):
                sys.exit(report(error))
        usual(kind, error, trace)

    sys.excepthook = hook
