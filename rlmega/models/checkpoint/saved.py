"""A model's weights in a Megatron checkpoint, seen under their Hugging Face names."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rlmega.errors import InputError
from rlmega.models.bridge import EMBEDDING, HEAD, VALUE_BIAS, Bridge, expert_name, is_expert_stack
from rlmega.models.checkpoint.manifest import SHARDS
from rlmega.models.checkpoint.shards import Reader
from rlmega.models.families import Family


def parameters_of(key: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Megatron stacks experts, and layers where all are alike. Yields each one's name and its index in the stack."""
    layers = bool(re.match(r"decoder\.layers\.\D", key))
    experts = is_expert_stack(key)
    for index in itertools.product(*map(range, shape[: layers + experts])):
        name = key.replace("decoder.layers.", f"decoder.layers.{index[0]}.") if layers else key
        yield expert_name(name, index[-1]) if experts else name, index


class SavedWeights:
    def __init__(self, folder: Path, family: Family) -> None:
        self.reader = Reader(folder / SHARDS)
        self._vocabulary = family.hf.vocab_size
        shapes = self.reader.shapes
        self.is_critic = VALUE_BIAS in shapes or (HEAD in shapes and shapes[HEAD][0] == 1)
        self._unread: dict[str, Tensor] = {}  # the other tensors of the fused parameter that was read last
        self._bridge = Bridge(family, self.is_critic)
        self.keys = sorted(key for key in shapes if not key.startswith("optimizer."))
        if family.hf.tie_word_embeddings and not self.is_critic and HEAD in shapes:
            raise InputError(f"{folder} holds an output layer of its own, but its config.json says that it is tied.")
        if self.is_critic:
            self.reader.check_shape(HEAD, (1, family.hf.hidden_size), padded=False)
        for key in self._vocabulary_keys():
            if shapes[key][0] < self._vocabulary:
                raise InputError(f"{key} in {folder} has {shapes[key][0]} rows, and config.json {self._vocabulary}.")

    @property
    def dtype(self) -> torch.dtype:
        return self.reader.dtype(EMBEDDING)

    def names(self) -> list[str]:
        return list(self._places)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """One parameter is in memory at a time."""
        for place in self._parameters():
            yield from self._read(*place)

    def read(self, name: str) -> Tensor:
        if name not in self._unread:
            self._unread = dict(self._read(*self._places[name]))
        return self._unread.pop(name)

    @functools.cached_property
    def _places(self) -> dict[str, tuple[str, str, tuple[int, ...]]]:
        try:
            return {hf_name: place for place in self._parameters() for hf_name in self._bridge.hf_names(place[1])}
        except (LookupError, NotImplementedError, ValueError, AssertionError) as error:  # mbridge's, of a name
            raise InputError(f"{self.reader.index} lists a tensor that the model has no place for: {error}") from None

    def _read(self, key: str, name: str, index: tuple[int, ...]) -> list[tuple[str, Tensor]]:
        tensor = self.reader.read(key, index)
        return self._bridge.to_hf(name, tensor[: self._vocabulary] if key in self._vocabulary_keys() else tensor)

    def _parameters(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        return ((key, *found) for key in self.keys for found in parameters_of(key, self.reader.shapes[key]))

    def _vocabulary_keys(self) -> list[str]:
        return [key for key in (EMBEDDING, HEAD)[: 2 - self.is_critic] if key in self.reader.shapes]
