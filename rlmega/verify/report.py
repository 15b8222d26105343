"""The findings, as lines on the terminal and as JSON for a bug report."""

import contextlib
import importlib.metadata
import json
import math
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rlmega.config.write import public_settings
from rlmega.distributed.world import Team, World
from rlmega.support.disk import write_whole
from rlmega.support.release import VERSION
from rlmega.support.terminal import printable
from rlmega.verify.finding import Finding
from rlmega.verify.request import Request

_LIBRARIES = ("torch", "triton", "megatron-core", "mbridge", "transformers", "transformer-engine", "sglang")
_LOG_END = 6000  # bytes


class Report:
    """The first rank writes the file anew with each finding, so a job that is killed leaves what it had found."""

    def __init__(self, request: Request, world: World, logs: Path, say: Callable[[str], None]) -> None:
        self.findings: list[Finding] = []
        self._request = request
        self._world = world
        self._logs = logs
        self._say = say
        self._log_ends: dict[str, str] = {}
        self._finished = False
        self._write()

    @property
    def failed(self) -> list[str]:
        return [finding.check for finding in self.findings if finding.status == "FAILED"]

    def add(self, finding: Finding) -> None:
        """An error may name a log, whose folder will be gone."""
        if finding.cause:
            any_ranks = rf"{re.escape(str(self._logs.parents[1]))}/rlmega-verify-\w+/logs/"
            finding = replace(finding, cause=re.sub(any_ranks, "the report's ", finding.cause))
        self.findings.append(finding)
        self._say(finding.line)
        self._write()

    def finish(self, other_logs: Callable[[], dict[str, str]]) -> None:
        """All ranks must call it together. After a failure the logs' ends are kept, since their folders go."""
        if self.failed:
            self._log_ends = log_ends(self._logs, self._world) | other_logs()
        self._finished = True
        self._write()
        self._say(f"report   {self._request.report}")

    def _write(self) -> None:
        if self._world.rank:
            return
        device = self._world.device
        content = {
            "ok": self._finished and not self.failed,
            "finished": self._finished,
            "checks": [vars(finding) for finding in self.findings],
            "ranks": self._world.size + self._request.config.rollout_ranks,
            "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            "versions": _versions(),
            "config": public_settings(self._request.config),
            "logs": self._log_ends,
        }
        write_whole(self._request.report, json.dumps(_publishable(content), indent=2) + "\n")


def log_ends(folder: Path, team: Team) -> dict[str, str]:
    """Of the logs in each rank's folder, by their names."""
    ends = {log.name: _end_of(log) for log in sorted(folder.glob("*.log"))}
    return {name: end for own in team.gather(ends) for name, end in own.items() if end}


def _end_of(log: Path) -> str:
    """Whole lines, since the half of a secret would not be recognised."""
    content = log.read_bytes()
    end = content[-_LOG_END:].partition(b"\n")[2] if len(content) > _LOG_END else content
    return printable(end.decode(errors="replace"))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "rlmega": VERSION}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _publishable(value: Any) -> Any:
    """Without secrets, and with null for a number that JSON cannot hold."""
    if isinstance(value, Mapping):
        return {key: _publishable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_publishable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return printable(value) if isinstance(value, str) else value
