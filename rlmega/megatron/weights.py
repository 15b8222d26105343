"""Hugging Face tensors into and out of this rank's shards, one tensor at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlmega.errors import InputError
from rlmega.megatron.gpt import Chunk
from rlmega.models.bridge import EMBEDDING, HEAD, Bridge, expert_name, is_expert_stack
from rlmega.models.source import ModelSource


@dataclass(frozen=True)
class _Entry:
    """A parameter, as one rank holds it. For experts that is a stack of matrices, and TP cuts each of those."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    axis: int | None  # along which TP cuts it

    def cut(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        if self.axis is None or ranks == 1:
            return whole
        return torch.cat([half.chunk(ranks, self.axis)[rank] for half in whole.chunk(halves(self.name))])

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        if self.axis is None or len(shards) == 1:
            return shards[0]
        count = halves(self.name)
        return torch.cat([shard.chunk(count)[half] for half in range(count) for shard in shards], self.axis)


class Weights:
    def __init__(self, chunks: Sequence[Chunk], source: ModelSource, critic: bool) -> None:
        self._source = source
        self._critic = critic
        self.bridge = Bridge(source.family, critic)
        self._groups = chunks[0].pg_collection
        self._parameters = {
            global_name(chunk, name): tensor
            for chunk in chunks
            for name, tensor in chunk.state_dict(keep_vars=True).items()  # the routers' biases are buffers
            if tensor is not None and not name.endswith("_extra_state")
        }
        self._stages: list[list[_Entry]] = [[] for _ in range(self._groups.pp.size())]
        entries = [_Entry(name, p.shape, p.dtype, _tp_axis(p)) for name, p in self._parameters.items()]
        dist.all_gather_object(self._stages, entries, self._groups.pp)

    @torch.no_grad()
    def load(self) -> None:
        """Every rank reads its own parameters from the files."""
        groups = self._groups
        for entry in self._stages[groups.pp.rank()]:
            parameter = self._parameters[entry.name]
            if is_expert_stack(entry.name):
                for expert, matrix in enumerate(parameter, groups.ep.rank() * len(parameter)):
                    self._load(entry, expert_name(entry.name, expert), matrix, groups.expt_tp)
            else:
                self._load(entry, entry.name, parameter, groups.tp)

    def export(self, adapt: Callable[[Tensor], Tensor] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields every tensor whole, under its checkpoint name, on every rank. All ranks must run it together.

        A tensor may be a view of the live parameter. `adapt` gives what to send in the place of a parameter.
        """
        device = next(iter(self._parameters.values())).device
        groups = self._groups
        for stage, entries in enumerate(self._stages):
            for entry in entries:
                if entry.name == HEAD and self._source.hf.tie_word_embeddings and not self._critic:
                    continue
                if stage == groups.pp.rank():
                    parameter = self._parameters[entry.name]
                    tensor = (adapt(parameter) if adapt else parameter).detach()
                else:
                    tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device)
                if groups.pp.size() > 1:
                    dist.broadcast(tensor, group=groups.pp, group_src=stage)
                if is_expert_stack(entry.name):
                    yield from self._export_experts(entry, tensor)
                    continue
                if entry.axis is not None:
                    tensor = entry.join(_gather(tensor, groups.tp))
                if self._has_vocabulary(entry):
                    tensor = tensor[: self._source.hf.vocab_size]
                yield from self.bridge.to_hf(entry.name, tensor)

    def _export_experts(self, entry: _Entry, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
        """One expert from each EP rank at a time, so that a whole layer's never lie on one rank."""
        tp = self._groups.expt_tp.size()
        for index, matrix in enumerate(stack):
            shards = _gather(matrix, self._groups.tp_ep)  # expert TP varies fastest
            for owner in range(self._groups.ep.size()):
                whole = entry.join(shards[owner * tp : (owner + 1) * tp])
                yield from self.bridge.to_hf(expert_name(entry.name, owner * len(stack) + index), whole)

    def _load(self, entry: _Entry, name: str, target: Tensor, tp: dist.ProcessGroup) -> None:
        source = self._source
        names = self.bridge.hf_names(name)
        missing = [name for name in names if name not in source.tensors]
        if missing:
            if missing[0].startswith("score."):  # a critic that starts from a policy keeps its new head
                return
            raise InputError(f"{source.key}: the weights of {source.name} lack {missing[0]}. Fetch them again.")
        try:
            whole = self.bridge.to_megatron(name, [source.read(name) for name in names])
            if self._has_vocabulary(entry):
                whole = F.pad(whole, (0, 0, 0, len(target) * tp.size() - source.hf.vocab_size))
            shard = entry.cut(whole, tp.rank(), tp.size())
        except RuntimeError:
            shard = None
        if shard is None or shard.shape != target.shape:
            raise InputError(
                f"{source.key}: {names[0]} of {source.name} has the shape {list(source.read(names[0]).shape)}, "
                "which does not fit its config.json. Use the config that was saved with these weights."
            )
        target.copy_(shard)

    def _has_vocabulary(self, entry: _Entry) -> bool:
        return entry.name == EMBEDDING or (entry.name == HEAD and not self._critic)


def _gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    if group.size() == 1:
        return [tensor]
    shards = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(shards, tensor, group)
    return shards


def halves(name: str) -> int:
    """Gate and up are stacked, and TP cuts each by itself."""
    return 2 if re.fullmatch(r"decoder\..*\.linear_fc1\.(weight|bias)\d*", name) else 1


def global_name(chunk: Chunk, name: str) -> str:
    def renumber(match: re.Match[str]) -> str:
        return f"decoder.layers.{chunk.decoder.layers[int(match[1])].layer_number - 1}"

    return re.sub(r"^decoder\.layers\.(\d+)", renumber, name)


def _tp_axis(parameter: Tensor) -> int | None:
    return getattr(parameter, "partition_dim", None) if getattr(parameter, "tensor_model_parallel", False) else None
