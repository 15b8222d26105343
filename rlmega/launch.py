"""Where a process stands in its job, as the launcher tells it, and a launcher for the ranks of one node."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    rendezvous: str = "env://"

    @classmethod
    def from_environment(cls) -> "Placement":
        """Reads torchrun's variables. Without them the job is this one process."""
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_rank, local_ranks = (
            int(os.environ.get("LOCAL_RANK", rank)),
            int(os.environ.get("LOCAL_WORLD_SIZE", ranks)),
        )
        return cls(rank, ranks, local_rank, local_ranks, os.environ.get("RLMEGA_RENDEZVOUS", "env://"))


def launch_ranks(arguments: Sequence[str], ranks: int) -> int:
    """Runs `rlmega ARGUMENTS` once for each rank, and returns the first failure's exit code, or 0.

    The ranks meet through a file, so no port is opened for that, and a failure adds no traceback of the launcher's.
    """
    threads = max(1, (os.cpu_count() or 1) // ranks)
    with tempfile.TemporaryDirectory(prefix="rlmega-") as folder:
        shared = {"OMP_NUM_THREADS": str(threads), **os.environ, "RLMEGA_RENDEZVOUS": f"file://{folder}/rendezvous"}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "rlmega", *arguments], env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            )
            for rank in range(ranks)
        ]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.1)
            return next((code if code > 0 else 128 - code for code in codes if code), 0)
        finally:
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()
