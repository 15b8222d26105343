"""Which data-parallel replica trains on which groups.

Invariants, which the tests assert:
- Every group with a trainable sample goes, whole, to one replica in one update.
- Updates take the groups in order, whatever the number of replicas.
- An update's token and sample counts are global, so loss denominators do not depend on the split.
"""

import bisect
import heapq
import operator
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import astuple, dataclass

from rlmega.batch.sample import Summary


@dataclass(frozen=True)
class Flops:
    """The cost of a forward pass, from a model's shape."""

    per_token: float = 0
    per_pair: float = 0  # a query and a key that it attends to
    per_target: float = 0  # the head, for a token that carries loss
    per_image_token: float = 0  # the vision tower

    def __add__(self, other: "Flops") -> "Flops":
        return Flops(*map(operator.add, astuple(self), astuple(other)))

    def of(self, tokens: float, pairs: float, targets: float) -> float:
        return tokens * self.per_token + pairs * self.per_pair + targets * self.per_target

    def of_group(self, samples: Sequence[Summary], share_prompts: bool) -> float:
        tokens = pairs = targets = 0
        for sample in samples:
            later = sample.history_tokens if share_prompts else sample.later_prompt_tokens
            length = sample.prompt_tokens + later + sample.response_tokens - 1
            tokens += length
            pairs += length * (length + 1) // 2
            targets += sample.loss_tokens
        repeats = (len(samples) - 1) * share_prompts
        prompt = samples[0].prompt_tokens
        text = self.of(tokens - repeats * prompt, pairs - repeats * prompt * (prompt + 1) // 2, targets)
        return text + samples[0].image_tokens * self.per_image_token


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    groups: list[list[int]]  # for each replica
    samples: int
    loss_tokens: int


def plan_updates(
    summaries: Sequence[Summary],
    updates: int,
    replicas: int,
    flops: Flops,
    share_prompts: bool,
    busy: Container[int] | None = None,
) -> list[Update]:
    """An update that is left with no trainable sample is dropped.

    If only the `busy` groups are expected to run in the update, they are balanced by themselves. So are the others,
    which still run in forward passes.
    """
    members: dict[int, list[Summary]] = defaultdict(list)
    for summary in summaries:
        if summary.trainable:
            members[summary.group].append(summary)
    order = sorted({summary.group for summary in summaries})
    size, longer = divmod(len(order), updates)

    def spread(groups: list[int]) -> list[list[int]]:
        costs = [flops.of_group(members[group], share_prompts) for group in groups]
        return [[groups[item] for item in part] for part in partition(costs, replicas)]

    plan = []
    for index in range(updates):
        start, end = (size * i + min(i, longer) for i in (index, index + 1))
        groups = [group for group in order[start:end] if group in members]
        if groups:
            running = spread([group for group in groups if busy is None or group in busy])
            resting = spread([group for group in groups if busy is not None and group not in busy])
            plan.append(
                Update(
                    groups=[sorted(one + other) for one, other in zip(running, reversed(resting), strict=True)],
                    samples=sum(len(members[group]) for group in groups),
                    loss_tokens=sum(sample.loss_tokens for group in groups for sample in members[group]),
                )
            )
    return plan


def partition(costs: Sequence[float], count: int) -> list[list[int]]:
    """Splits the indices of `costs` into `count` parts of near-equal sum.

    Items go, the heaviest first, to the lightest part. Then the heaviest part trades with the others while that helps.
    """
    parts: list[list[int]] = [[] for _ in range(count)]  # each with its heaviest item first
    loads = [(0.0, part) for part in range(count)]
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, part = loads[0]
        parts[part].append(item)
        heapq.heapreplace(loads, (load + costs[item], part))

    loads.sort()
    enough = 1.001 * max(sum(costs) / count, max(costs, default=0))  # no split beats either
    for _ in range(4 * count):
        if loads[-1][0] <= enough:
            break
        most, heavy = loads.pop()
        for place, (load, light) in enumerate(loads):
            moved = _trade(parts[heavy], parts[light], costs, most - load)
            if moved:
                del loads[place]
                bisect.insort(loads, (most - moved, heavy))
                bisect.insort(loads, (load + moved, light))
                break
        else:
            break
    return [sorted(part) for part in parts]


def _trade(heavy: list[int], light: list[int], costs: Sequence[float], gap: float) -> float:
    """Swaps the two items that best even out parts whose sums are `gap` apart. Returns the cost moved, or 0."""

    def order(item: int) -> float:
        return -costs[item]

    best = gap
    swap = None
    for give in heavy:
        place = bisect.bisect(light, gap / 2 - costs[give], key=order)
        for take in light[max(place - 1, 0) : place + 1]:
            left = abs(gap - 2 * (costs[give] - costs[take]))
            if left < best:
                best = left
                swap = (give, take)
    if swap is None:
        return 0
    for part, (old, new) in ((heavy, swap), (light, swap[::-1])):
        part.remove(old)
        bisect.insort(part, new, key=order)
    return costs[swap[0]] - costs[swap[1]]
