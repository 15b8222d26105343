"""Keeps a process from outliving the one that started it."""

import os
import signal

from rlmega.distributed.signals import STOP_SIGNALS


def end_with_parent(lifeline: int, closing: int | None = None) -> None:
    """Forks a guard that kills this process's group once its parent is gone, however that died. A thread would not
    do: it needs the GIL, and Ray may kill a rank alone. The guard closes `closing`, so its other end sees us exit."""
    if os.fork() == 0:
        try:
            if closing is not None:
                os.close(closing)
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            os.read(lifeline, 1)  # the parent sends nothing more
        finally:
            os.killpg(0, signal.SIGKILL)
