"""Which data-parallel replica trains on which groups.

Invariants, which the tests assert:
- Every group with a trainable sample goes, whole, to one replica in one update.
- Updates take the groups in order, whatever the number of replicas.
- An update's token and sample counts are global, so loss denominators do not depend on the split.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rlmega.batch.sample import Summary


@dataclass(frozen=True)
class Flops:
    """The cost of a forward pass, from a model's shape."""

    per_token: float
    per_pair: float  # a query and a key that it attends to
    per_target: float  # the head, for a token that carries loss

    def of(self, tokens: float, pairs: float, targets: float) -> float:
        return tokens * self.per_token + pairs * self.per_pair + targets * self.per_target

    def of_group(self, samples: Sequence[Summary], share_prompts: bool) -> float:
        tokens = pairs = targets = 0
        for sample in samples:
            length = sample.prompt_tokens + sample.response_tokens - 1
            tokens += length
            pairs += length * (length + 1) // 2
            targets += sample.loss_tokens
        repeats, prompt = (len(samples) - 1) * share_prompts, samples[0].prompt_tokens
        return self.of(tokens - repeats * prompt, pairs - repeats * prompt * (prompt + 1) // 2, targets)


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    groups: list[list[int]]  # for each replica
    samples: int
    loss_tokens: int
    imbalance: float  # the busiest replica's FLOPs over the mean


def plan_updates(
    summaries: Sequence[Summary], updates: int, replicas: int, flops: Flops, share_prompts: bool
) -> list[Update]:
    """An update that is left with no trainable sample is dropped."""
    members: dict[int, list[Summary]] = defaultdict(list)
    for summary in summaries:
        if summary.trainable:
            members[summary.group].append(summary)
    order = sorted({summary.group for summary in summaries})
    size, longer = divmod(len(order), updates)

    plan = []
    for index in range(updates):
        start, end = (size * i + min(i, longer) for i in (index, index + 1))
        if groups := [group for group in order[start:end] if group in members]:
            costs = [flops.of_group(members[group], share_prompts) for group in groups]
            parts = partition(costs, replicas)
            plan.append(
                Update(
                    groups=[[groups[item] for item in part] for part in parts],
                    samples=sum(len(members[group]) for group in groups),
                    loss_tokens=sum(sample.loss_tokens for group in groups for sample in members[group]),
                    imbalance=max(sum(costs[item] for item in part) for part in parts) * replicas / sum(costs),
                )
            )
    return plan


def partition(costs: Sequence[float], count: int) -> list[list[int]]:
    """Splits the indices of `costs` into `count` parts of near-equal sum, by Karmarkar and Karp's differencing.

    Each item starts as a partition of its own. The two most lopsided partitions merge, the heaviest part of one with
    the lightest of the other, until one is left. Empty parts are left out until the end.
    """
    heap = [(-cost, item, [(cost, [item])]) for item, cost in enumerate(costs)]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, name, first), (_, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        overlap = max(len(first) + len(second) - count, 0)
        for _ in range(overlap):  # parts are sorted heaviest first, so the overlap is the light end of both
            index = count - len(second)
            cost, items = second.pop()
            first[index] = (first[index][0] + cost, first[index][1] + items)
        merged = sorted(first + second, key=lambda part: -part[0])
        lightest = merged[-1][0] if len(merged) == count else 0
        heapq.heappush(heap, (lightest - merged[0][0], name, merged))
    parts = [sorted(items) for _, items in heap[0][2]] if heap else []
    return parts + [[] for _ in range(count - len(parts))]
