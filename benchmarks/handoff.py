"""Runs a job with SGLang on one GPU, offloading in every step, and shows what the handoff costs and leaves behind.

python -m benchmarks.workload FOLDER --shape 3b
python -m benchmarks.handoff FOLDER [--card GiB] [key=value ...]
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from benchmarks.timing import time_in_turns
from benchmarks.trainers import RECIPE, Job, overrides, rlmega_settings
from rlmega.config.load import load_config
from rlmega.megatron.offload import OffloadBuffer
from rlmega.plan import launch
from rlmega.runs.folder import read_metrics
from rlmega.trainer import handoff, ppo

GIB = 2**30


_FILL = """
import sys, torch
torch.zeros(1, device="cuda").item()
rest = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def shrink_card(size: int) -> subprocess.Popen[bytes]:
    """Another process takes all but `size` bytes, until this one ends. The trainer takes that for the card."""
    filler = subprocess.Popen([sys.executable, "-c", _FILL, str(size)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if not (filler.stdout and filler.stdout.readline()):
        sys.exit("--card must be less than the GPU's free memory")
    real = torch.cuda.mem_get_info
    torch.cuda.mem_get_info = lambda device=None: (real(device)[0], size)
    launch.gpu_memory = lambda local_rank=0: size
    return filler


def memory(filler: int | None) -> dict[str, float]:
    """GiB. The driver's count of a process includes its CUDA context and its loaded kernels."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = [line.split(",") for line in subprocess.check_output(query, text=True).splitlines()]
    on_card = {int(pid): int(mib) / 1024 for pid, mib in rows}
    trainer = psutil.Process()
    others = [each for each in trainer.children(recursive=True) if each.pid != filler and each.is_running()]
    return {
        "Trainer on the card": on_card.get(trainer.pid, float("nan")),
        "Engine on the card": sum(on_card.get(each.pid, 0) for each in others),
        "Trainer on the host": trainer.memory_info().rss / GIB,
        "Engine and reward workers on the host": sum(each.memory_info().rss for each in others) / GIB,
    }


def pinned_bandwidth() -> dict[str, float]:
    """GiB/s of one large copy from and to torch's own pinned memory."""
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    card = torch.empty(GIB, dtype=torch.uint8).cuda()
    copies = {"offload": lambda: host.copy_(card, non_blocking=True), "restore": lambda: card.copy_(host, True)}
    return {name: 1e3 / timing.ms for name, timing in time_in_turns(copies).items()}


def counted(method: Callable[[OffloadBuffer], None], log: list[tuple[int, float]]) -> Callable[[OffloadBuffer], None]:
    """Logs the bytes and the seconds of each call that copies, with its allocations."""

    def call(buffer: OffloadBuffer) -> None:
        torch.cuda.synchronize()
        copies = buffer._keep and (buffer.changed or method.__name__ == "restore")
        before = torch.cuda.memory_allocated()
        start = time.perf_counter()
        method(buffer)
        torch.cuda.synchronize()
        size = abs(torch.cuda.memory_allocated() - before)
        if copies and size:
            log.append((size, time.perf_counter() - start))

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--card", type=float, metavar="GiB", help="leave only this much of a larger GPU free")
    options = parser.parse_intermixed_args()
    filler = shrink_card(int(options.card * GIB)) if options.card else None
    settings = rlmega_settings(Job(options.folder, response_tokens=32, steps=20, prompts=12))
    settings |= {"rollout.memory_fraction": 0.9, "rollout.offload": "always", "actor.tokens_per_microbatch": "auto"}
    settings |= {"trainer.output_dir": options.folder / "handoff"}
    shutil.rmtree(options.folder / "handoff", ignore_errors=True)
    config = load_config(RECIPE, overrides(settings) + options.overrides)

    cycles: list[dict[str, float]] = []
    in_flight: list[int] = []
    copies: dict[str, list[tuple[int, float]]] = {"offload": [], "restore": []}
    for name, log in copies.items():
        setattr(OffloadBuffer, name, counted(getattr(OffloadBuffer, name), log))
    to_trainer = handoff.Handoff.to_trainer

    def look_and_hand_over(self: Any) -> None:
        if not self.generating:
            return
        cycles.append(memory(filler.pid if filler else None))  # generation has ended, and the engine is still awake
        in_flight.append(len(self._inference.scheduler._needing_engine[False]))
        if len(cycles) == 2:  # the first step made the pinned buffers
            for log in copies.values():
                log.clear()
        to_trainer(self)

    handoff.Handoff.to_trainer = look_and_hand_over  # type: ignore[method-assign]
    ppo.train(config)

    total = torch.cuda.mem_get_info()[1] / GIB
    print(f"\n{torch.cuda.get_device_name()}, {total:.1f} GiB, memory fraction {config.rollout.memory_fraction}\n")
    shown = sorted({2, *range(10, len(cycles), 10), len(cycles)})
    print(f"| GiB at the end of generation | {' | '.join(f'Step {step}' for step in shown)} | Most |")
    print("|---" * (len(shown) + 2) + "|")
    for name in cycles[0]:
        values = [*(cycles[step - 1][name] for step in shown), max(cycle[name] for cycle in cycles)]
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in values)} |")
    print(f"\nresponses in flight at each handoff: {in_flight}")
    for name, limit in pinned_bandwidth().items():
        size, seconds = (sum(column) for column in zip(*copies[name], strict=True))
        rate = size / GIB / seconds
        each = size / GIB / (len(cycles) - 1)
        print(f"{name}: {each:.1f} GiB a step at {rate:.1f} GiB/s, {rate / limit:.0%} of a pinned copy's {limit:.1f}")
    steps = [row for step, row in read_metrics(config.run_folder).items() if step > 1]
    print(f"weight sync: {median(row['timing_s/update_weights'] for row in steps):.3f} s")
    print(f"the card at its fullest: {max(v for row in steps for k, v in row.items() if k[:7] == 'memory/'):.1f} GiB")


if __name__ == "__main__":
    main()
