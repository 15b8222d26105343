"""What is decided once scores are in: those of failures, ReMax's baselines, and which groups are replaced."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlmega.batch.sample import Sample, Summary


def lowest_score(summaries: Iterable[Summary]) -> float:
    """What a response gets that could not be scored: 0, or the lowest of these scores if that is less."""
    return min([0.0, *(summary.reward for summary in summaries if summary.reward is not None)])


def penalised(summaries: Iterable[Summary], lowest: float) -> list[Summary]:
    """With that score for each failure."""
    return [summary._replace(reward=lowest) if summary.failed_response else summary for summary in summaries]


def with_baselines(samples: Sequence[Sample], greedy: Iterable[Sample]) -> list[Sample]:
    """Gives each sample the score of its group's greedy response. If that has none, the group does not train."""
    by_group = {sample.group: sample for sample in greedy}

    def join(sample: Sample) -> Sample:
        other = by_group.get(sample.group)
        if other is None or sample.skipped:
            return sample
        if other.skipped:
            return replace(sample, reward=None, error=None, skipped=True)
        if other.reward is None and sample.reward is not None:
            return replace(sample, reward=None, error=f"for the greedy baseline, {other.error}", source=other.source)
        return replace(sample, baseline=other.reward)

    return [join(sample) for sample in samples]


def groups_with_signal(summaries: Iterable[Summary]) -> list[int]:
    """Those whose trainable samples do not all have the same score, in order."""
    scores = defaultdict(set)
    for summary in summaries:
        if summary.trainable:
            scores[summary.group].add(summary.reward)
    return sorted(group for group, distinct in scores.items() if len(distinct) > 1)


def refill_size(missing: int, found: int, tried: int, most: int) -> int:
    """Prompts to try for `missing` more groups with signal. Half as many again, since a round costs its slowest."""
    return min(math.ceil(1.5 * missing * tried / found), most) if found else most
