"""Collects a step's metrics, with the seconds and the memory of each phase."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import psutil
import torch

# Dense bf16, from NVIDIA's data sheets. A name is matched against the card's in this order.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


def peak_flops(device: torch.device) -> float | None:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in card), None)


def peak_memory(device: torch.device) -> int:
    """The whole card, the engine included, with this process at its peak. On a CPU, this process."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()


class Metrics:
    def __init__(self, device: torch.device, announce: Callable[[str], None]) -> None:
        self._device = device
        self._announce = announce
        self.values: dict[str, float] = defaultdict(float)

    def add(self, metrics: Mapping[str, float]) -> None:
        self.values.update(metrics)

    def take(self) -> dict[str, float]:
        metrics = dict(self.values)
        self.values = defaultdict(float)
        return metrics

    def clock(self) -> float:
        """Seconds, read once the GPU has finished what it was given."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Phases do not nest. One that comes twice in a step adds up its seconds and keeps its higher memory."""
        self._announce(name)
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = self.clock()
        with torch.profiler.record_function(name):
            yield
        self.values[f"timing_s/{name}"] += self.clock() - start
        memory = peak_memory(self._device) / 2**30
        self.values[f"memory/{name}_gib"] = max(self.values[f"memory/{name}_gib"], memory)
