"""A LoRA checkpoint, seen as the merged model: its base's weights with the adapters added."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rlmega.errors import InputError
from rlmega.models.bridge import HEAD, VALUE_BIAS
from rlmega.models.checkpoint.manifest import SHARDS, LoraRecord
from rlmega.models.checkpoint.shards import Reader
from rlmega.models.source import ModelSource

DOWN = ".lora_A.weight"
UP = ".lora_B.weight"  # after a projection's name
_VALUE_HEAD = {"score.weight": HEAD, "score.bias": VALUE_BIAS}


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """A new tensor, summed in fp32 and rounded once."""
    return weight.to(torch.float32, copy=True).addmm_(up.float(), down.float(), alpha=scale).to(weight.dtype)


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

    def trained(self) -> Iterator[tuple[str, Tensor]]:
        keys = {name + end: name + end for name in sorted(self.projections) for end in (DOWN, UP)} | self.head
        return ((name, self.reader.read(key)) for name, key in keys.items())


class AdaptedWeights(SavedAdapters):
    """Reads like SavedWeights, in fp32: most of a small update is below what bf16 can add to a weight."""

    dtype = torch.float32

    def __init__(self, folder: Path, record: LoraRecord, base: ModelSource) -> None:
        super().__init__(folder, record)
        self._base = base
        self._run_dtype = self.reader.dtype(min(self.projections) + DOWN)

    def names(self) -> list[str]:
        """In the base's order, in which it reads each fused parameter once."""
        wanted = self._base.policy_tensors() - ({"lm_head.weight", *self.head} if self.is_critic else set())
        return [*(name for name in self._base.tensors if name in wanted), *self.head]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in self.names())

    def read(self, name: str) -> Tensor:
        if name in self.head:
            return self.reader.read(self.head[name]).float()
        weight = self._base.read(name)
        # The base as the run held it. A router's bias is fp32 in every run.
        weight = weight.to(torch.float32 if name.endswith("e_score_correction_bias") else self._run_dtype).float()
        projection = name.removesuffix(".weight")
        if projection not in self.projections:
            return weight
        down, up = (self.reader.read(projection + end) for end in (DOWN, UP))
        return merged(weight, down, up, self.record.alpha / self.record.rank)
