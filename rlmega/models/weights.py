"""Hugging Face tensors into and out of this rank's shards, one tensor at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from safetensors import safe_open
from torch import Tensor

from rlmega.errors import InputError
from rlmega.models.bridge import EMBEDDING, HEAD, Bridge
from rlmega.models.gpt import Chunk
from rlmega.models.source import ModelSource


@dataclass(frozen=True)
class _Entry:
    """A parameter, as one TP rank holds it."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    axis: int | None  # along which TP cuts it

    @property
    def halves(self) -> int:
        """Gate and up are stacked, and each is cut by itself."""
        return 2 if self.name.endswith("linear_fc1.weight") else 1

    def cut(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        if self.axis is None or ranks == 1:
            return whole
        return torch.cat([half.chunk(ranks, self.axis)[rank] for half in whole.chunk(self.halves)])

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        assert self.axis is not None
        return torch.cat([shard.chunk(self.halves)[half] for half in range(self.halves) for shard in shards], self.axis)


class Weights:
    def __init__(self, chunks: Sequence[Chunk], source: ModelSource, critic: bool) -> None:
        self._source, self._critic = source, critic
        self._bridge = Bridge(source.family, critic)
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._pp = parallel_state.get_pipeline_model_parallel_group()
        self._parameters = {
            _global_name(chunk, name): parameter for chunk in chunks for name, parameter in chunk.named_parameters()
        }
        self._stages: list[list[_Entry]] = [[] for _ in range(self._pp.size())]
        entries = [_Entry(name, p.shape, p.dtype, _tp_axis(p)) for name, p in self._parameters.items()]
        dist.all_gather_object(self._stages, entries, self._pp)

    @torch.no_grad()
    def load(self) -> None:
        """Every rank reads its own parameters from the files."""
        source = self._source
        for entry in self._stages[self._pp.rank()]:
            names = self._bridge.hf_names(entry.name)
            if missing := [name for name in names if name not in source.tensors]:
                if missing[0].startswith("score."):  # a critic that starts from a policy keeps its new head
                    continue
                raise InputError(f"{source.key}: the weights of {source.name} lack {missing[0]}. Fetch them again.")
            try:
                whole = self._bridge.to_megatron(entry.name, [self._read(name) for name in names])
                if self._has_vocabulary(entry):
                    whole = F.pad(whole, (0, 0, 0, entry.shape[0] * self._tp.size() - source.hf.vocab_size))
                shard = entry.cut(whole, self._tp.rank(), self._tp.size())
            except RuntimeError:
                shard = None
            if shard is None or shard.shape != entry.shape:
                raise InputError(
                    f"{source.key}: {names[0]} of {source.name} has the shape {list(self._read(names[0]).shape)}, "
                    "which does not fit its config.json. Use the config that was saved with these weights."
                )
            self._parameters[entry.name].copy_(shard)

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """Yields every tensor whole, under its checkpoint name, on every rank. All ranks must run it together.

        A tensor may be a view of the live parameter.
        """
        device = next(iter(self._parameters.values())).device
        for stage, entries in enumerate(self._stages):
            for entry in entries:
                if entry.name == HEAD and self._source.hf.tie_word_embeddings and not self._critic:
                    continue
                if stage == self._pp.rank():
                    tensor = self._parameters[entry.name].detach()
                else:
                    tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device)
                if self._pp.size() > 1:
                    dist.broadcast(tensor, group=self._pp, group_src=stage)
                if entry.axis is not None and self._tp.size() > 1:
                    shards = [torch.empty_like(tensor) for _ in range(self._tp.size())]
                    dist.all_gather(shards, tensor, self._tp)
                    tensor = entry.join(shards)
                if self._has_vocabulary(entry):
                    tensor = tensor[: self._source.hf.vocab_size]
                yield from self._bridge.to_hf(entry.name, tensor)

    def _has_vocabulary(self, entry: _Entry) -> bool:
        return entry.name == EMBEDDING or (entry.name == HEAD and not self._critic)

    def _read(self, name: str) -> Tensor:
        with safe_open(self._source.tensors[name], "pt") as file:
            return file.get_tensor(name)


def _global_name(chunk: Chunk, name: str) -> str:
    def renumber(match: re.Match[str]) -> str:
        return f"decoder.layers.{chunk.decoder.layers[int(match[1])].layer_number - 1}"

    return re.sub(r"^decoder\.layers\.(\d+)", renumber, name)


def _tp_axis(parameter: Tensor) -> int | None:
    return getattr(parameter, "partition_dim", None) if getattr(parameter, "tensor_model_parallel", False) else None
