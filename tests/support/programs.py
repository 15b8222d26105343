"""Small programs for the launchers' tests. As a script: LAUNCHER PROGRAM RANKS [TEAM ADDRESS]."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from rlmega.distributed.launch import Placement, Program, launch_ranks
from rlmega.errors import InputError, RlmegaError, RunError


def _arrive():
    """Leaves this rank's environment in the working folder, and waits for the other ranks."""
    placement = Placement.from_environment()
    Path(f"{placement.rank}.tmp").write_text(json.dumps({**os.environ, "pid": os.getpid()}))
    os.rename(f"{placement.rank}.tmp", f"{placement.rank}.json")
    while len(list(Path().glob("*.json"))) < placement.ranks:
        time.sleep(0.05)
    return placement.rank


def describe(_):
    _arrive()


def save_on_signal(_):
    received = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.append(number))
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    rank = _arrive()
    while not received:
        time.sleep(0.05)
    Path(f"{rank}.saving").touch()
    time.sleep(float(os.environ.get("SAVE_S", 2)) * rank)  # longer than the other ranks of a failed job are given
    print(f"saved {rank}")
    sys.exit(128 + received[0])


def _fail(how):
    """Rank 0 is as deaf as one inside a collective."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN if os.environ["RANK"] == "0" else signal.getsignal(number))
    if _arrive() == 1:
        how()
    time.sleep(600)


def be_killed(_):
    _fail(lambda: os.kill(os.getpid(), signal.SIGKILL))


def crash(_):
    _fail(lambda: 1 / 0)


def give_up(_):
    if _arrive() == 1:
        raise RunError("The engine is gone.")
    time.sleep(600)


def refuse(_):
    raise InputError("The data is bad.")


if __name__ == "__main__":
    from rlmega.distributed.cluster import launch_on_ray

    launcher, name, ranks, team, address = (*sys.argv[1:], 1, None)[:5]
    program = Program(f"programs:{name}", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal, however the tests were started
    try:
        if launcher == "nproc":
            sys.exit(launch_ranks(program, int(ranks)))
        sys.exit(launch_on_ray(program, int(ranks), int(team), address, wait_s=60))
    except RlmegaError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
