"""A run's folder."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

import rlmega
from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.data.prompts import Prompt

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
    metrics = folder / "metrics.jsonl"
    require(
        not (metrics.exists() and metrics.stat().st_size),
        f"{folder} already holds a run. Choose another trainer.output_dir, or delete that folder.",
    )


def describe_run(config: Config, prompts: Sequence[Prompt]) -> None:
    """Writes the resolved config, and beside it the library versions and a hash of the data."""
    folder = run_folder(config)
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(config), sort_keys=False), encoding="utf-8")
    versions = {"python": platform.python_version(), "rlmega": rlmega.__version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(
            repr((prompt.ids, prompt.row.data_source, prompt.row.ground_truth, prompt.row.extra_info)).encode()
        )
    (folder / "run.json").write_text(json.dumps({"versions": versions, "data_sha256": digest.hexdigest()}, indent=2))
