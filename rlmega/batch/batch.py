"""One replica's part of a step."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rlmega.batch.balance import Update
from rlmega.batch.sample import Sample


class Batch:
    """The replica's trainable samples, update by update and group by group.

    Every per-token quantity (log-probs, values, advantages) is one flat vector over their loss tokens, in this order.
    A place in that vector is a slot.
    """

    def __init__(self, samples: Iterable[Sample], plan: Sequence[Update], replica: int) -> None:
        members = defaultdict(list)
        self.thinned: set[int] = set()  # groups that have lost a sample
        for sample in samples:
            if sample.summary().trainable:
                members[sample.group].append(sample)
            else:
                self.thinned.add(sample.group)
        self.plan = plan
        self.samples: list[Sample] = []
        self.updates: list[range] = []  # the samples of each optimizer step
        for update in plan:
            start = len(self.samples)
            self.samples += [sample for group in update.groups[replica] for sample in members[group]]
            self.updates.append(range(start, len(self.samples)))
        self.lengths = [sample.loss_tokens for sample in self.samples]
        self.first_slots = list(itertools.accumulate(self.lengths, initial=0))

    @property
    def size(self) -> int:
        return self.first_slots[-1]

    def only(self, chosen: Sequence[int]) -> "Batch":
        """For a forward pass over some of the samples. They keep their slots."""
        part = copy.copy(self)
        part.updates = [chosen]  # type: ignore[list-item]
        return part

    def slots(self, update: int) -> slice:
        return slice(self.first_slots[self.updates[update].start], self.first_slots[self.updates[update].stop])
