"""The entry point of a rank that one of our launchers started. Its one argument is a connection to that launcher."""

import pkgutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from rlmega.distributed.launch import RANK_LEFT
from rlmega.distributed.lifeline import end_with_parent
from rlmega.distributed.signals import STOP_SIGNALS, leave, unwinding
from rlmega.errors import InputError, RlmegaError
from rlmega.support.streams import flush_output
from rlmega.support.versions import check_versions


def _run(launcher: Connection) -> None:
    function, argument = launcher.recv()
    end_with_parent(launcher.fileno())
    try:
        check_versions()  # on a cluster, this node's libraries need not be the launcher's
        pkgutil.resolve_name(function)(argument)
        return
    except RlmegaError as error:
        report = 2 if isinstance(error, InputError) else 1, str(error)
    except Exception:
        report = 1, traceback.format_exc().rstrip()
    flush_output()
    launcher.send(report)
    threading.Event().wait()  # leaving would fail the other ranks' collectives, and bury this error under theirs


if __name__ == "__main__":
    # Ray's workers block SIGINT and a shell's background jobs ignore it. Children inherit both.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    signal.pthread_sigmask(signal.SIG_BLOCK, [RANK_LEFT])
    with unwinding():
        try:
            _run(Connection(int(sys.argv[1])))
        except EOFError:  # the launcher has gone
            leave(signal.SIGINT)
