"""A replica's samples for one step, with named per-token columns."""

import copy
import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlmega.batch.balance import Update
from rlmega.batch.grouped import Grouped, check_length
from rlmega.batch.sample import Sample
from rlmega.batch.sets import SamplingSets
from rlmega.errors import UsageError


class Replicas:
    """How a batch reaches the other ranks. This one stands for a job of one rank."""

    device = torch.device("cpu")

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all replicas."""
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Each replica's tensor. Their lengths may differ."""
        return [tensor]

    def broadcast(self, name: str, tensor: Tensor) -> Tensor:
        """A copy of what the replica's first rank has given."""
        return tensor.clone()


class Batch(Grouped):
    """The replica's trainable samples, update by update and group by group. It may hold none.

    An episode of several samples counts as one, whose tokens are theirs, one after another.
    A column is one flat vector over their loss tokens, in this order. A place in that vector is a slot.
    """

    def __init__(
        self, samples: Iterable[Sample], plan: Sequence[Update], replica: int, replicas: Replicas | None = None
    ) -> None:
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
        lengths = [sum(each.loss_tokens for each in sample.episode) for sample in self.samples]
        self.first_slots = list(itertools.accumulate(lengths, initial=0))

        # What a model reads: every episode's samples that carry loss.
        episodes = [_with_loss(sample) for sample in self.samples]
        self.sequences = list(itertools.chain.from_iterable(episodes))
        self.sequence_slots = list(itertools.accumulate((each.loss_tokens for each in self.sequences), initial=0))
        self._first_sequences = list(itertools.accumulate(map(len, episodes), initial=0))
        self.sampling_sets: SamplingSets | None = None  # one a slot
        if any(each.sampling_sets is not None for each in self.sequences):
            self.sampling_sets = SamplingSets.joined([each.loss_sets() for each in self.sequences])

        self._replicas = replicas or Replicas()
        self.device = self._replicas.device
        self.lengths = torch.tensor(lengths, dtype=torch.long, device=self.device)
        self.groups = self.lengths.new_tensor([sample.group for sample in self.samples])
        self.scores = torch.tensor([sample.reward for sample in self.samples], dtype=torch.float64, device=self.device)
        self.columns: dict[str, Tensor] = {}
        self.name = "a batch"  # the same on every rank, and on no other batch
        self.is_whole = True  # and not one of its minibatches

    @property
    def size(self) -> int:
        """This replica's loss tokens, which is the length of a column."""
        return self.first_slots[-1]

    @property
    def total_samples(self) -> int:
        """Over all replicas."""
        return sum(update.samples for update in self.plan)

    @property
    def total_tokens(self) -> int:
        """The loss tokens of all replicas."""
        return sum(update.loss_tokens for update in self.plan)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.columns:
            raise UsageError(f"The batch has no column {name!r}. It has: {', '.join(self.columns)}.")
        return self.columns[name]

    def __setitem__(self, name: str, column: Tensor) -> None:
        """The column becomes the same on all of the replica's ranks, since a GPU adds in any order."""
        check_length(f"The column {name!r}", column, self.size, "tokens")
        self.columns[name] = self._replicas.broadcast(name, column.detach().to(self.device))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all replicas."""
        return self._replicas.total(tensor)

    def all_samples(self) -> list[Sample]:
        """Copies of every replica's samples, by group. Every rank gets the same list, as `run.make_batch` needs."""
        own = [self.samples[index] for update in self.updates for index in update]
        parcels = self._replicas.gather(torch.frombuffer(bytearray(pickle.dumps(own)), dtype=torch.uint8))
        samples = [sample for parcel in parcels for sample in pickle.loads(parcel.cpu().numpy().tobytes())]
        return sorted(samples, key=lambda sample: sample.group)

    def mean(self, tokens: Tensor) -> float:
        """Of one value a token, over all replicas."""
        check_length("batch.mean or batch.variance", tokens, self.size, "tokens")
        return float(self.total(tokens.double().sum())) / max(self.total_tokens, 1)

    def variance(self, tokens: Tensor) -> float:
        """Likewise, and unbiased."""
        mean = self.mean(tokens)
        squares = (tokens.double() - mean) ** 2
        return float(self.total(squares.sum())) / max(self.total_tokens - 1, 1)

    def at_ends(self, per_sample: Tensor) -> Tensor:
        """[tokens]: each sample's value on its last token, and 0 elsewhere."""
        check_length("batch.at_ends", per_sample, len(self.samples), "samples")
        tokens = per_sample.new_zeros(self.size)
        tokens[self.lengths.cumsum(0) - 1] = per_sample
        return tokens

    def minibatches(self) -> list["Batch"]:
        """One for each optimizer step of an epoch. They share this batch's columns, and keep their slots."""
        parts = [copy.copy(self) for _ in self.plan]
        for index, part in enumerate(parts):
            part.name = f"minibatch {index + 1} of {self.name}" if self.is_whole else self.name
            part.plan = [self.plan[index]]
            part.updates = [self.updates[index]]
            part.is_whole = False
        return parts

    def sequences_of(self, samples: Iterable[int]) -> list[int]:
        firsts = self._first_sequences
        return [sequence for index in samples for sequence in range(firsts[index], firsts[index + 1])]

    def tokens_of(self, samples: Iterable[int]) -> int:
        """Those that carry loss."""
        return sum(self.first_slots[index + 1] - self.first_slots[index] for index in samples)

    def slots(self, update: int) -> slice:
        return slice(self.first_slots[self.updates[update].start], self.first_slots[self.updates[update].stop])


def check_batch(batch: Batch) -> None:
    if not isinstance(batch, Batch):
        raise UsageError(f"The batch is a {type(batch).__name__}. Take one from run.collect or run.make_batch.")


def _with_loss(sample: Sample) -> list[Sample]:
    """Only an episode's last sample keeps its group's number up to date."""
    earlier = [replace(each, group=sample.group) for each in sample.earlier]
    return [each for each in (*earlier, sample) if each.loss_tokens]
