"""Metrics that come from lengths and scores alone, under verl's names."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from statistics import fmean

from rlmega.batch.groups import groups_with_signal
from rlmega.batch.sample import Summary


def rollout_metrics(summaries: Sequence[Summary], unscored: Container[str | None] = ()) -> dict[str, float]:
    """`unscored` are the data sources that only a teacher teaches."""
    rewarded = [summary for summary in summaries if summary.data_source not in unscored]
    lengths = [summary.response_tokens for summary in summaries]
    prompts = sum(each.prompt_tokens + each.later_prompt_tokens for each in summaries)
    return {
        **(_reward_metrics(rewarded) if rewarded else {}),
        "response_length/mean": fmean(lengths),
        "response_length/max": max(lengths),
        "response_length/clip_ratio": fmean(summary.truncated for summary in summaries),
        "prompt_length/mean": fmean(summary.prompt_tokens for summary in summaries),
        "perf/total_num_tokens": sum(lengths) + prompts,
    }


def _reward_metrics(summaries: Sequence[Summary]) -> dict[str, float]:
    """Scores are those that train, so they include what failures were given."""
    scores = _scores(summaries)
    spread = {"mean": fmean(scores), "min": min(scores), "max": max(scores)} if scores else {}
    by_source = {source: _scores(members) for source, members in _by_source(summaries).items()}
    groups = {summary.group for summary in summaries}
    return {
        **{f"critic/score/{name}": value for name, value in spread.items()},
        **{f"reward/by_source/{source}/mean": fmean(own) for source, own in by_source.items() if own},
        "reward/failed": sum(bool(summary.error) for summary in summaries),
        "reward/skipped": sum(summary.skipped for summary in summaries),
        "reward/no_signal_ratio": 1 - len(groups_with_signal(summaries)) / len(groups),
        **{f"reward/{name}/mean": mean for name, mean in _mean_extras(summaries).items()},
    }


def staleness_metrics(summaries: Sequence[Summary], step: int) -> dict[str, float]:
    """Over the step's groups, each of which is as stale as its oldest token."""
    by_group: dict[int, int] = defaultdict(int)
    for summary in summaries:
        if summary.oldest_version is not None:
            by_group[summary.group] = max(by_group[summary.group], step - 1 - summary.oldest_version)
    if not by_group:
        return {}
    return {"rollout/staleness/mean": fmean(by_group.values()), "rollout/staleness/max": max(by_group.values())}


def validation_metrics(
    summaries: Sequence[Summary], lowest: float, n: int, unscored: Container[str] = ()
) -> dict[str, float]:
    """Means over all responses. One without a score counts as `lowest`, and as 0 in the extras that it lacks."""
    metrics: dict[str, float] = {}
    for source, members in _by_source(summaries).items():
        scores = _scores(members)
        if source not in unscored:
            metrics[f"val-core/{source}/reward/mean@{n}"] = fmean(scores + [lowest] * (len(members) - len(scores)))
            metrics |= {f"val-core/{source}/reward/pass@{k}": rate for k, rate in _pass_rates(members, n).items()}
        zeros = dict.fromkeys(_mean_extras(members), 0.0)
        filled = [each if each.reward is not None else each._replace(extras=zeros | each.extras) for each in members]
        means = _mean_extras(filled) | {"response_length": fmean(member.response_tokens for member in members)}
        metrics |= {f"val-aux/{source}/{name}/mean@{n}": mean for name, mean in means.items()}
        metrics[f"val-aux/{source}/scored"] = len(scores)
        metrics[f"val-aux/{source}/failed"] = sum(bool(member.error) for member in members)
    return metrics


def _pass_rates(summaries: Sequence[Summary], n: int) -> dict[int, float]:
    """For each k, the chance that k of a prompt's n responses hold a pass, without bias (Chen et al., 2021)."""
    misses: Counter[int] = Counter()
    for summary in summaries:
        misses[summary.group] += not summary.passes
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))})
    return {k: fmean(1 - math.comb(missed, k) / math.comb(n, k) for missed in misses.values()) for k in sizes}


def _scores(summaries: Sequence[Summary]) -> list[float]:
    return [summary.reward for summary in summaries if summary.reward is not None]


def _by_source(summaries: Sequence[Summary]) -> dict[str, list[Summary]]:
    """A replayed sample may have none."""
    members = defaultdict(list)
    for summary in summaries:
        if summary.data_source:
            members[summary.data_source].append(summary)
    return dict(sorted(members.items()))


def _mean_extras(summaries: Sequence[Summary]) -> dict[str, float]:
    values = defaultdict(list)
    for summary in summaries:
        for name, value in summary.extras.items():
            if math.isfinite(value):
                values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
