"""A run's folder."""

import contextlib
import fcntl
import importlib.metadata
import itertools
import json
import os
import platform
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

import rlmega
from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.disk import write_whole
from rlmega.errors import InputError
from rlmega.launch import Placement

RUN_FILE = "run.json"
_HEADER = "# The resolved config. rlmega writes this file anew at every start.\n"
_LIBRARIES = ("torch", "triton", "megatron-core", "mbridge", "transformers", "sglang")


def run_folder(config: Config) -> Path:
    return Path(config.trainer.output_dir).expanduser()


def replay_folder(config: Config) -> Path:
    return Path(str(config.rollout.replay_dir)).expanduser()


def check_folder(config: Config) -> None:
    folder = run_folder(config)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(
        nearest.is_dir() and os.access(nearest, os.W_OK),
        f"trainer.output_dir: cannot write to {folder}, since {nearest} is not a writable folder. Choose another.",
    )
    file = folder / "config.yaml"
    require(
        not file.is_file() or file.read_bytes().startswith(_HEADER.encode()) or (folder / RUN_FILE).exists(),
        f"A run writes its resolved config to {file}, and that file is yours. Rename it, or choose another "
        "trainer.output_dir.",
    )


@contextlib.contextmanager
def claim_folder(config: Config, placement: Placement) -> Iterator[None]:
    """The first rank holds a lock, which the system releases however the process ends."""
    folder = run_folder(config)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            if placement.rank == 0:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is using {folder}. Stop it, or choose another trainer.output_dir.") from None
        except OSError:
            pass  # a file system without locks, such as Lustre mounted with noflock
        yield


def read_metrics(folder: Path) -> dict[int, dict[str, Any]]:
    """The rows by step, without one that a crash cut short."""
    path, rows = folder / "metrics.jsonl", {}
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
            row = json.loads(line)
            rows[int(row["step"])] = row
    return rows


def describe_run(config: Config, identity: dict[str, Any], resumed: int) -> None:
    """Writes the resolved config and the run's identity, and drops the metrics of steps that will run again."""
    folder = run_folder(config)
    write_whole(folder / "config.yaml", _HEADER + yaml.safe_dump(asdict(config), sort_keys=False))
    versions = {"python": platform.python_version(), "rlmega": rlmega.__version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    write_whole(folder / RUN_FILE, json.dumps({"versions": versions, **identity}, indent=2))
    rows = read_metrics(folder)
    if any(rows) and not resumed:
        names = (folder / f"metrics.attempt_{number}.jsonl" for number in itertools.count(1))
        (folder / "metrics.jsonl").rename(next(name for name in names if not name.exists()))
    kept = [row for step, row in rows.items() if resumed and step <= resumed]
    write_whole(folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in kept))
