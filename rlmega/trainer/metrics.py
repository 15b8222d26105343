"""Metrics that come from lengths and scores alone, under verl's names."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch

from rlmega.batch.groups import groups_with_signal
from rlmega.batch.sample import Summary
from rlmega.data.prompts import Prompt

# Dense bf16, from NVIDIA's data sheets. A name is matched against the card's in this order.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}


def peak_flops(device: torch.device) -> float | None:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in card), None)


def rollout_metrics(summaries: Sequence[Summary]) -> dict[str, float]:
    """At least one sample must have a reward."""
    scores = [summary.reward for summary in summaries if summary.reward is not None]
    lengths = [summary.response_tokens for summary in summaries]
    groups = {summary.group for summary in summaries}
    return {
        "critic/score/mean": fmean(scores),
        "critic/score/min": min(scores),
        "critic/score/max": max(scores),
        "reward/failed": len(summaries) - len(scores),
        "reward/no_signal_ratio": 1 - len(groups_with_signal(summaries)) / len(groups),
        **{f"reward/{name}/mean": mean for name, mean in _mean_extras(summaries).items()},
        "response_length/mean": fmean(lengths),
        "response_length/max": max(lengths),
        "response_length/clip_ratio": fmean(summary.truncated for summary in summaries),
        "prompt_length/mean": fmean(summary.prompt_tokens for summary in summaries),
        "perf/total_num_tokens": sum(lengths) + sum(summary.prompt_tokens for summary in summaries),
    }


def validation_metrics(summaries: Sequence[Summary], prompts: Sequence[Prompt], n: int) -> dict[str, float]:
    """A response that could not be scored is counted, and left out of the mean."""
    by_source = defaultdict(list)
    for summary in summaries:
        by_source[prompts[summary.group].row.data_source].append(summary)
    metrics: dict[str, float] = {}
    for source, members in sorted(by_source.items()):
        if scores := [member.reward for member in members if member.reward is not None]:
            metrics[f"val-core/{source}/reward/mean@{n}"] = fmean(scores)
        means = _mean_extras(members) | {"response_length": fmean(member.response_tokens for member in members)}
        metrics |= {f"val-aux/{source}/{name}/mean@{n}": mean for name, mean in means.items()}
        metrics |= {f"val-aux/{source}/scored": len(scores), f"val-aux/{source}/failed": len(members) - len(scores)}
    return metrics


def _mean_extras(summaries: Sequence[Summary]) -> dict[str, float]:
    values = defaultdict(list)
    for summary in summaries:
        for name, value in summary.extras.items():
            values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
