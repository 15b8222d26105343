"""A LoRA checkpoint, seen as the merged model: its base's weights with the adapters added."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmega.errors import InputError
from rlmega.models.bridge import HEAD, VALUE_BIAS
from rlmega.models.checkpoint.manifest import SHARDS, LoraRecord
from rlmega.models.checkpoint.shards import Reader
from rlmega.models.families import CARRIED
from rlmega.models.pairs import DOWN, UP
from rlmega.models.source import ModelSource

_VALUE_HEAD = {"score.weight": HEAD, "score.bias": VALUE_BIAS}


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """A new tensor, summed in fp32 and rounded once."""
    return weight.to(torch.float32, copy=True).addmm_(up.float(), down.float(), alpha=scale).to(weight.dtype)


def as_one_pair(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """For the weight that fuses their projections: the As below each other, and the Bs along a diagonal."""
    rank = sum(down.shape[-2] for down, _ in pairs)
    ups = []
    before = 0
    for _, up in pairs:
        ups.append(F.pad(up, (before, rank - before - up.shape[-1])))
        before += up.shape[-1]
    return torch.cat([down for down, _ in pairs], dim=-2), torch.cat(ups, dim=-2)


def no_pair(down: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """One of rank 0, for a projection that is fused with that of `down` and has no adapter."""
    return down.new_zeros(*down.shape[:-2], 0, down.shape[-1]), down.new_zeros(*down.shape[:-2], outputs, 0)


def saved_projections(reader: Reader) -> set[str]:
    """Refuses an index that lists anything but whole pairs of adapters, and a value head, beside any adapter."""
    keys = {key for key in reader.shapes if not key.startswith("optimizer.")}
    projections = {key.removesuffix(DOWN) for key in keys if key.endswith(DOWN)}
    expected = {name + end for name in projections for end in (DOWN, UP)}
    expected |= set(_VALUE_HEAD.values()) if keys & set(_VALUE_HEAD.values()) else set()
    if keys != expected and any(key.endswith((DOWN, UP)) for key in keys):
        raise reader.damaged(f"{reader.index} does not list whole adapters: see {min(keys ^ expected)}")
    return projections


class SavedAdapters:
    """What the checkpoint itself holds. This needs no base model."""

    def __init__(self, folder: Path, record: LoraRecord) -> None:
        self.reader = Reader(folder / SHARDS)
        self.record = record
        self.projections = saved_projections(self.reader)
        self.is_critic = HEAD in self.reader.shapes
        if not self.projections:
            raise InputError(f"{folder} names a base model, but holds no adapters.")
        self.head = _VALUE_HEAD if self.is_critic else {}

    def pair(self, projection: str, expert: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
        return self.reader.read(projection + DOWN, expert), self.reader.read(projection + UP, expert)


class AdaptedWeights(SavedAdapters):
    """Reads like SavedWeights, in fp32: most of a small update is below what bf16 can add to a weight."""

    dtype = torch.float32

    def __init__(self, folder: Path, record: LoraRecord, base: ModelSource) -> None:
        super().__init__(folder, record)
        self._base = base
        self._run_dtype = self.reader.dtype(min(self.projections) + DOWN)

    def names(self) -> list[str]:
        """In the base's order, in which it reads each fused parameter once."""
        wanted = self._base.exported_tensors() - ({"lm_head.weight", *self.head} if self.is_critic else set())
        return [*(name for name in self._base.tensors if name in wanted), *self.head]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in self.names())

    def read(self, name: str) -> Tensor:
        if name in self.head:
            return self.reader.read(self.head[name]).float()
        weight = self._base.read(name)
        if name.startswith(CARRIED):
            return weight
        # The base as the run held it. A router's bias is fp32 in every run.
        weight = weight.to(torch.float32 if name.endswith("e_score_correction_bias") else self._run_dtype).float()
        expert = re.search(r"(?<=\.experts\.)\d+", name)
        projection = re.sub(r"(?<=\.experts\.)\d+", "{}", name).removesuffix(".weight")
        if projection not in self.projections:
            return weight
        pair = self.pair(projection, (int(expert[0]),) if expert else ())
        return merged(weight, *pair, self.record.alpha / self.record.rank)
