"""Every check, in the order that they are shown."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rlmega.commands.doctor import host
from rlmega.commands.doctor.finding import Finding
from rlmega.errors import first_line

PATIENCE_S = 600  # for all of the probe; a dead driver or network mount makes it hang


def examine(source: str | None, overrides: Sequence[str], trainer: str) -> Iterator[Finding]:
    """Raises InputError for a config that does not load."""
    facts = {"gpus": 0, "connections": 0, "shared_bytes": 0}
    yield from host.versions()
    yield from host.apex()
    try:
        from rlmega.config import Config
        from rlmega.config.load import load_config
    except ImportError as error:
        yield Finding("problem", "config", first_line(error), "Install what is missing above.")
    else:
        yield from _probe(load_config(source, overrides, trainer) if source else Config(), trainer, facts)
    yield from host.environment(facts["gpus"])
    yield from host.limits(**facts)


def _probe(config: Any, trainer: str, facts: dict[str, int]) -> Iterator[Finding]:
    command = [sys.executable, "-P", "-m", "rlmega.commands.doctor.probe", trainer]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:

        def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        assert process.stdin and process.stdout
        timer = threading.Timer(PATIENCE_S, end)
        topic = "probe"
        fix = "Install rlmega again."
        deadline = time.monotonic() + PATIENCE_S
        done = False
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(pickle.dumps(config))
            for message in map(json.loads, process.stdout):
                if "finding" in message:
                    yield Finding(*message["finding"])
                elif "trying" in message:
                    topic, fix = message["trying"]
                elif "done" in message:
                    done = True
                else:
                    facts.update(message)
            code = process.wait()
            if done:
                return
            fate = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            fate = f"hung for {PATIENCE_S} s" if time.monotonic() >= deadline else fate
            yield Finding("problem", topic, f"the process that tried it {fate}, so later checks did not run", fix)
        finally:
            timer.cancel()
            end()
