"""LoRA as PEFT has it: a pair of matrices for each Hugging Face projection, also where Megatron fuses several.

Every TP rank holds the pairs whole and uses the part that meets its shard, so their gradients are summed over TP.
Each routed expert has pairs of its own, which lie in stacks with the expert and are likewise whole under expert TP.

An adapter is `rounded` if the engine cannot compute it. Its output is then that of the merged weight which the engine
gets, and its gradient is still that of the exact sum.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from rlmega.config.lora import LoraConfig
from rlmega.megatron.experts import GroupedLinear, expert_stack, grouped_product, sharded_stack
from rlmega.megatron.gpt import Chunk, ValueHead
from rlmega.megatron.layers import Adaptable, ColumnLinear, RowLinear, replicated
from rlmega.megatron.weights import global_name, halves
from rlmega.models.bridge import Bridge, expert_name, is_expert_stack
from rlmega.models.checkpoint.adapted import as_one_pair, merged, no_pair
from rlmega.models.families import Family
from rlmega.models.pairs import DOWN, UP

_GROUPED_ALIGNMENT = 8  # a grouped matrix product wants rows of a multiple of 16 bytes
_MERGED_AT_ONCE = 8  # experts, whose sum is in fp32


def initial_down(seed: int, projection: str, rank: int, inputs: int) -> Tensor:
    """PEFT's distribution for A, from a generator of the projection's own, which no layout can disturb."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {projection}".encode()))
    return torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


class _WithValue(torch.autograd.Function):
    """What `value` returns, with the gradient of `tensor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Callable[[], Tensor]) -> Tensor:
        return value()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Adapter(torch.nn.Module):
    """The pairs of one Megatron linear. `shapes` has all the projections that it holds, and `rows` its `_own_rows`."""

    rounded = False

    def __init__(
        self,
        chunk: Chunk,
        linear: Any,
        shapes: dict[str, tuple[int, ...]],
        rows: Tensor,
        chosen: set[str],
        lora: LoraConfig,
        seed: int,
    ) -> None:
        super().__init__()
        config = chunk.config
        self._tp = chunk.pg_collection.tp
        self._scale = lora.alpha / lora.rank
        self._sequence_parallel = config.sequence_parallel
        self._column = isinstance(linear, ColumnLinear)
        self._columns = slice(None)  # of A, that meet this rank's inputs
        if isinstance(linear, RowLinear):
            width = linear.weight.shape[1]
            self._columns = slice(self._tp.rank() * width, (self._tp.rank() + 1) * width)
        self._rows = rows.to(linear.weight.device)
        self._sizes = {name: outputs for name, (outputs, _) in shapes.items()}

        self.pairs = {
            name: (replicated(config, lora.rank, inputs), replicated(config, outputs, lora.rank))
            for name, (outputs, inputs) in shapes.items()
            if name in chosen
        }
        self.matrices = torch.nn.ParameterList(matrix for pair in self.pairs.values() for matrix in pair)
        for name, (down, up) in self.pairs.items():
            down.detach().copy_(initial_down(seed, name, *down.shape))
            up.detach().zero_()

    def product(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, 1, inputs] -> [tokens, 1, outputs], in the place of the linear's own product."""
        down, up = self.factors()
        if not self._sequence_parallel:  # with it, Megatron sums these gradients once an update
            down, up = (copy_to_tensor_model_parallel_region(matrix, self._tp) for matrix in (down, up))
            hidden = copy_to_tensor_model_parallel_region(hidden, self._tp) if self._column else hidden
        down, up = self.shard(down, up)
        hidden = hidden.squeeze(1)
        narrow = F.linear(hidden, down)  # before the gather, so that the backward pass keeps only this rank's tokens
        if self._column and self._sequence_parallel:
            hidden, narrow = (gather_from_sequence_parallel_region(x, group=self._tp) for x in (hidden, narrow))
        # The bias comes first, so that a new adapter rounds exactly as the reference does.
        output = F.linear(hidden, weight, bias).addmm_(narrow, up.T, alpha=self._scale)
        if self.rounded:
            output = _WithValue.apply(output, lambda: F.linear(hidden, self.merge(weight), bias))
        return output[:, None]

    def merge(self, weight: Tensor) -> Tensor:
        return merged(weight, *self.shard(*self.factors()), self._scale)

    def factors(self) -> tuple[Tensor, Tensor]:
        some, _ = next(iter(self.pairs.values()))
        return as_one_pair([self.pairs.get(name) or no_pair(some, size) for name, size in self._sizes.items()])

    def shard(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return down[:, self._columns], up.index_select(0, self._rows)


class _ExpertAdapter(torch.nn.Module):
    """The pairs of one stack of experts."""

    rounded = False

    def __init__(
        self,
        chunk: Chunk,
        linear: GroupedLinear,
        shapes: dict[str, tuple[int, ...]],
        chosen: set[str],
        lora: LoraConfig,
        seed: int,
    ) -> None:
        super().__init__()
        self.groups = chunk.pg_collection
        self._scale = lora.alpha / lora.rank
        self._names = list(shapes)
        count = len(linear.weight)
        stack = functools.partial(expert_stack, chunk.config, axis=None)
        self.pairs = {
            name: (stack((count, lora.rank, inputs)), stack((count, outputs, lora.rank)))
            for name, (outputs, inputs) in shapes.items()
            if name in chosen
        }
        self.matrices = torch.nn.ParameterList(matrix for pair in self.pairs.values() for matrix in pair)
        for name, (downs, _) in self.pairs.items():
            for expert, down in enumerate(downs.detach(), self.groups.ep.rank() * count):
                down.copy_(initial_down(seed, name.format(expert), *down.shape))

    def product(self, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        def of_merged() -> Tensor:
            return grouped_product(rows, self.merge(weight), ends)

        if not self.rounded:
            return self._exact_product(rows, weight, ends)
        if not torch.is_grad_enabled():
            return of_merged()
        return _WithValue.apply(self._exact_product(rows, weight, ends), of_merged)

    def _exact_product(self, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        outputs = list(grouped_product(rows, weight, ends).chunk(len(self._names), dim=1))
        for name, pair in self.pairs.items():
            down, up = self._shard(*(copy_to_tensor_model_parallel_region(each, self.groups.expt_tp) for each in pair))
            padding = -down.shape[1] % _GROUPED_ALIGNMENT
            if padding:
                down = F.pad(down, (0, 0, 0, padding))
                up = F.pad(up, (0, padding))
            change = grouped_product(grouped_product(rows, down.contiguous(), ends), up.contiguous(), ends)
            place = self._names.index(name)
            outputs[place] = torch.add(outputs[place], change, alpha=self._scale)
        return torch.cat(outputs, dim=1)

    def merge(self, weight: Tensor) -> Tensor:
        result = weight.clone()
        parts = dict(zip(self._names, result.chunk(len(self._names), dim=1), strict=True))
        for name, pair in self.pairs.items():
            stacks = (stack.split(_MERGED_AT_ONCE) for stack in (parts[name], *self._shard(*pair)))
            for matrices, downs, ups in zip(*stacks, strict=True):
                matrices.copy_(matrices.float().baddbmm(ups.float(), downs.float(), alpha=self._scale))
        return result

    def _shard(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Expert TP cuts the outputs of gate and up, and the inputs of the matrix that follows them."""
        tp = self.groups.expt_tp
        if len(self._names) == 1:
            return down.chunk(tp.size(), dim=2)[tp.rank()], up
        return down, up.chunk(tp.size(), dim=1)[tp.rank()]


class _ChunkAdapters(torch.nn.ModuleList):
    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
        """Under PEFT's names. A layer's experts are stacked, under a name with {} for their number."""
        state: dict[str, Any] = {}
        for adapter in self:
            assert isinstance(adapter, _Adapter | _ExpertAdapter)
            pairs = adapter.pairs.items()
            own = {name + end: matrix for name, pair in pairs for end, matrix in zip((DOWN, UP), pair, strict=True)}
            if isinstance(adapter, _ExpertAdapter):
                state |= {key: sharded_stack(key, stack, adapter.groups) for key, stack in own.items()}
            else:
                state |= make_sharded_tensors_for_checkpoint(own, "")
        return state


class Adapters:
    """Freezes the chunks, but for a value head, and gives the `chosen` projections their pairs."""

    def __init__(
        self, chunks: Sequence[Chunk], family: Family, bridge: Bridge, chosen: set[str], lora: LoraConfig, seed: int
    ) -> None:
        self._stages = chunks[0].pg_collection.pp
        self._blank = torch.empty(0, dtype=chunks[0].config.params_dtype, device=torch.cuda.current_device())
        self._linears: dict[Tensor, tuple[Any, _Adapter | _ExpertAdapter]] = {}
        for chunk in chunks:
            chunk.requires_grad_(False)
            adapters = _ChunkAdapters()
            for name, module in chunk.named_modules():
                if isinstance(module, ValueHead):
                    module.requires_grad_(True)
                elif isinstance(module, Adaptable | GroupedLinear):
                    weight = global_name(chunk, f"{name}.weight")
                    shapes = _projections(family, bridge, weight)
                    if not chosen.intersection(shapes):
                        continue
                    adapter: _Adapter | _ExpertAdapter
                    if isinstance(module, GroupedLinear):
                        adapter = _ExpertAdapter(chunk, module, shapes, chosen, lora, seed)
                    else:
                        tp = chunk.pg_collection.tp if isinstance(module, ColumnLinear) else None
                        adapter = _Adapter(
                            chunk, module, shapes, _own_rows(bridge, weight, shapes, tp), chosen, lora, seed
                        )
                    adapters.append(adapter)
                    self._linears[module.weight] = module, adapter
            chunk.adapters = adapters
            if chunk.pre_process:  # a recomputed layer whose input needs no gradient gets no backward pass
                chunk.embedding.register_forward_hook(lambda _, __, out: out.requires_grad_(torch.is_grad_enabled()))
        self._switch(on=True)

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        self._switch(on=False)
        try:
            yield
        finally:
            self._switch(on=True)

    @torch.no_grad()
    def merge(self, parameter: Tensor) -> Tensor:
        """A copy with its adapter added, or the parameter itself if it has none."""
        return self._linears[parameter][1].merge(parameter) if parameter in self._linears else parameter

    def round_all_but(self, served: Collection[str]) -> None:
        for _, adapter in self._linears.values():
            adapter.rounded = not set(adapter.pairs).issubset(served)

    def merge_if_rounded(self, parameter: Tensor) -> Tensor:
        rounded = parameter in self._linears and self._linears[parameter][1].rounded
        return self.merge(parameter) if rounded else parameter

    def unrounded_pairs(self) -> Iterator[tuple[str, Tensor]]:
        """Those of all pipeline stages, under PEFT's names. All ranks must run it together."""
        own = {
            name + end: matrix.detach()
            for _, adapter in self._linears.values()
            if not adapter.rounded
            for name, pair in adapter.pairs.items()
            for end, matrix in zip((DOWN, UP), pair, strict=True)
        }
        stages: list[Any] = [None] * self._stages.size()
        dist.all_gather_object(stages, {name: matrix.shape for name, matrix in own.items()}, self._stages)
        for stage, shapes in enumerate(stages):
            for name, shape in shapes.items():
                matrix = own[name] if stage == self._stages.rank() else self._blank.new_empty(shape)
                if len(stages) > 1:
                    dist.broadcast(matrix, group=self._stages, group_src=stage)
                yield name, matrix

    def _switch(self, on: bool) -> None:
        for linear, adapter in self._linears.values():
            linear.adapted_product = adapter.product if on else None


def _projections(family: Family, bridge: Bridge, weight: str) -> dict[str, tuple[int, ...]]:
    """Those that a parameter holds, with their shapes."""
    names = bridge.hf_names(expert_name(weight, 0) if is_expert_stack(weight) else weight)
    names = [name.replace(".experts.0.", ".experts.{}.") for name in names]
    return {name.removesuffix(".weight"): family.weights()[name].shape for name in names}


def _own_rows(bridge: Bridge, weight: str, shapes: dict[str, tuple[int, ...]], tp: Any) -> Tensor:
    """For each row of this rank's shard, its place among the rows of all the projections, one below the other."""
    sizes = [outputs for outputs, _ in shapes.values()]
    rows = bridge.to_megatron(weight, list(torch.arange(sum(sizes)).split(sizes)))
    return torch.cat([half.chunk(tp.size())[tp.rank()] for half in rows.chunk(halves(weight))]) if tp else rows
