"""A LoRA checkpoint, seen as the merged model: its base's weights with the adapters added."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rlmega.compat.checkpoint import Reader
from rlmega.errors import InputError
from rlmega.models.bridge import HEAD
from rlmega.models.manifest import SHARDS, LoraRecord
from rlmega.models.source import ModelSource

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # after a projection's name
_VALUE_HEAD = {"score.weight": HEAD, "score.bias": "output_layer.bias"}


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """A new tensor, summed in fp32 and rounded once."""
    return weight.to(torch.float32, copy=True).addmm_(up.float(), down.float(), alpha=scale).to(weight.dtype)


def saved_projections(reader: Reader) -> set[str]:
    return {key.removesuffix(DOWN) for key in reader.shapes if key.endswith(DOWN) and not key.startswith("optimizer.")}


class SavedAdapters:
    """What the checkpoint itself holds. This needs no base model."""

    def __init__(self, folder: Path, record: LoraRecord) -> None:
        self.reader, self.record = Reader(folder / SHARDS), record
        self.projections, self.is_critic = saved_projections(self.reader), HEAD in self.reader.shapes
        if not self.projections:
            raise InputError(f"{folder} names a base model, but holds no adapters.")
        self.dtype = self.reader.dtype(min(self.projections) + DOWN)  # the run's
        self.head = _VALUE_HEAD if self.is_critic else {}

    def trained(self) -> Iterator[tuple[str, Tensor]]:
        keys = {name + end: name + end for name in sorted(self.projections) for end in (DOWN, UP)} | self.head
        return ((name, self.reader.read(key)) for name, key in keys.items())


class AdaptedWeights(SavedAdapters):
    """Reads like SavedWeights."""

    def __init__(self, folder: Path, record: LoraRecord, base: ModelSource) -> None:
        super().__init__(folder, record)
        self._base = base

    def names(self) -> list[str]:
        names = self._base.policy_tensors()
        return sorted((names - {"lm_head.weight"}) | self.head.keys() if self.is_critic else names)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in self.names())

    def read(self, name: str) -> Tensor:
        if name in self.head:
            return self.reader.read(self.head[name])
        weight = self._base.read(name)
        # The base as the run held it. A router's bias is fp32 in every run.
        weight = weight.to(torch.float32 if name.endswith("e_score_correction_bias") else self.dtype)
        if (projection := name.removesuffix(".weight")) not in self.projections:
            return weight
        down, up = (self.reader.read(projection + end) for end in (DOWN, UP))
        return merged(weight, down, up, self.record.alpha / self.record.rank)
