"""Runs checks on all ranks, so that one which raises is a finding and the later ones still run."""

import datetime
import traceback
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist

from rlmega.distributed.signals import exit_code
from rlmega.distributed.watchdog import RankFailure, Terminated, Watchdog
from rlmega.distributed.world import TIMEOUT, World
from rlmega.errors import RlmegaError, first_line
from rlmega.verify.finding import Finding
from rlmega.verify.report import Report

PATIENCE = datetime.timedelta(seconds=120)  # of a rank that has raised, for the others to come to the check's end


class Runner:
    def __init__(self, world: World, report: Report, watchdog: Watchdog, announce: Callable[[str], None]) -> None:
        self._team = world.teams(world.size)  # of its own: the others may be inside any of the world's collectives
        self._report = report
        self._watchdog = watchdog
        self._announce = announce

    def run(self, names: Sequence[str], check: Callable[[], Iterable[Finding]]) -> bool:
        """`check` gives a finding for each name, at least on the first rank. Returns whether it ran to its end."""
        self._announce(f"checking {', '.join(names)}")
        findings: list[Finding] = []
        error = None
        try:
            for finding in check():
                findings.append(finding)
        except Exception as raised:
            traceback.print_exc()
            error = self._describe(raised)
        self._meet(names, error)
        firsts, errors, signals = zip(*self._team.gather((findings, error, self._watchdog.request.signal)), strict=True)
        if any(signals):
            raise Terminated(exit_code(next(filter(None, signals))))
        error = next(filter(None, errors), None)
        found = {finding.check: finding for finding in firsts[0]}
        for name in names:
            self._report.add(found.get(name) or _stopped(name, error))
        return error is None

    def skip(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            self._report.add(Finding("skipped", name, reason))

    def _describe(self, error: Exception) -> str:
        what = str(error) if isinstance(error, RlmegaError) else f"{type(error).__name__}: {first_line(error)}"
        return f"on rank {self._team.rank}, {what}" if self._team.size > 1 else what

    def _meet(self, names: Sequence[str], error: str | None) -> None:
        """If this rank has raised alone, the others may wait for it in a collective, and the job cannot go on."""
        options = dist.AllreduceOptions()
        options.timeout = PATIENCE if error else TIMEOUT
        try:
            self._team.group.allreduce([torch.zeros(1)], options).wait()
        except RuntimeError:
            if not error:
                raise
            self._report.add(_stopped(names[0], error))
            raise RankFailure(
                f"Rank {self._team.rank} failed alone in the check {', '.join(names)}, so no later one ran: {error}"
            ) from None


def _stopped(name: str, error: str | None) -> Finding:
    return Finding("FAILED", name, "it stopped with an error", (error or "").rstrip("."))
