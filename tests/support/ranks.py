"""Runs a function, or a whole job, on several CPU ranks. One server process imports everything; ranks fork from it."""

import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
from tiny import read_jsonl

from rlmega.config.load import load_config
from rlmega.distributed.launch import Placement
from rlmega.errors import RlmegaError

# Importing the trainer may start CUDA, which does not survive a fork.
_FORKS = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_FORKS.set_forkserver_preload(
    [
        "rlmega.trainer.job",
        "rlmega.trainer.ppo",
        "rlmega.trainer.entry",
        "rlmega.trainer.sft_preflight",
        "torch.utils.tensorboard",
        "torch._dynamo",
    ]
)


def on_ranks(ranks, function, *arguments, timeout=300):
    """What `function(placement, *arguments)` returns on each rank. The first failure ends the rest and is raised."""
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        waiting = {}
        results = [None] * ranks
        try:
            for rank in range(ranks):
                ours, theirs = _FORKS.Pipe(duplex=False)
                placement = Placement(rank, ranks, rank, ranks, f"file://{folder}/rendezvous")
                work = theirs, dict(os.environ), function, placement, arguments
                processes.append(_FORKS.Process(target=_rank, args=work))
                processes[-1].start()
                theirs.close()
                waiting[ours] = rank
            deadline = time.monotonic() + timeout
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {sorted(waiting.values())} still ran after {timeout} s"
                for connection in ready:
                    error, results[waiting.pop(connection)] = pickle.loads(connection.recv_bytes())
                    if error:
                        raise error
            return results
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(connection, environment, function, placement, arguments):
    gc.freeze()  # or a collection would walk, and so copy, all that the server imported
    os.environ.clear()
    os.environ.update(environment | placement.environment())
    torch.set_num_threads(1)
    try:
        reply = None, function(placement, *arguments)
    except RlmegaError as error:
        reply = error, None
    except BaseException:
        reply = AssertionError(f"rank {placement.rank}: {traceback.format_exc()}"), None
    connection.send_bytes(pickle.dumps(reply))
    time.sleep(600)  # leaving now would fail the other ranks' collectives, and hide the first error


def configure(folder, settings):
    """A config from dotted keys, through the loader that users go through."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder.with_name(f"{folder.name}.yaml")
    quiet = {"trainer.output_dir": folder, "trainer.loggers": [], "trainer.save_every": None}
    file.write_text(json.dumps(quiet | settings, default=str))
    return load_config(file)


def run_job(folder, settings, ranks=1, before=None, timeout=300):
    """The rows of metrics.jsonl. `before()` runs first on every rank, to inject a fault."""
    config = configure(folder, settings)
    on_ranks(ranks, _train, config, before, timeout=timeout)
    return read_jsonl(Path(config.trainer.output_dir) / "metrics.jsonl")


def terminal_of(folder):
    """What the jobs in this folder have shown the user."""
    return Path(f"{folder}.terminal").read_text()


def _train(placement, config, before):
    from rlmega.trainer.ppo import train

    with Path(f"{config.trainer.output_dir}.terminal").open("a") as terminal:
        os.dup2(terminal.fileno(), 1)
    if before:
        before()
    try:
        train(config)
    except SystemExit as leaving:  # a rank that only generates
        assert leaving.code == 0
