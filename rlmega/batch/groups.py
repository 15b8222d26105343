"""What is decided a group at a time: ReMax's baselines, and which groups dynamic sampling replaces."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlmega.batch.sample import Sample, Summary


def with_baselines(samples: Sequence[Sample], greedy: Iterable[Sample]) -> list[Sample]:
    """Gives each sample the score of its group's greedy response. If that has none, the group does not train."""
    by_group = {sample.group: sample for sample in greedy}

    def join(sample: Sample) -> Sample:
        if (other := by_group.get(sample.group)) is None or sample.reward is None:
            return sample
        if other.reward is None:
            return replace(sample, reward=None, error=f"for the greedy baseline, {other.error}")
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
