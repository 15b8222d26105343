"""GPU timing that the benchmarks share."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    ms: float
    mib: float  # the peak over what was allocated before the call


def print_profile(name: str, call: Callable[[], Any], rows: int = 25) -> None:
    """The GPU's time in one call, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"\n{name}: {sum(kernel.self_device_time_total for kernel in kernels) / 1e3:.1f} ms in kernels")
    for kernel in kernels[:rows]:
        print(f"{kernel.self_device_time_total / 1e3:9.2f} ms {kernel.count:6} x {kernel.key:.150}", flush=True)


def time_in_turns(calls: Mapping[str, Callable[[], Any]], rounds: int = 15) -> dict[str, Timing]:
    """Medians. A card slows down under load, so the calls take turns, in a new order each round."""
    for call in [*calls.values()] * 2:
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    peaks = {}
    for number in range(rounds):
        for name, call in random.Random(number).sample([*calls.items()], len(calls)):
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            start.record()
            call()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end))
            peaks[name] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return {name: Timing(statistics.median(times[name]), peaks[name]) for name in calls}
