"""GPU timing that the benchmarks share."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    ms: float
    mib: float  # the peak over what was allocated before the call


def time_in_turns(calls: Mapping[str, Callable[[], Any]], rounds: int = 9) -> dict[str, Timing]:
    """Medians. The calls take turns, so that a card that heats up and slows down does so for all of them."""
    for call in [*calls.values()] * 2:
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    peaks = {}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            call()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end))
            peaks[name] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return {name: Timing(statistics.median(times[name]), peaks[name]) for name in calls}
