"""LoRA as PEFT has it: a pair of matrices for each Hugging Face projection, also where Megatron fuses several.

Every TP rank holds the pairs whole and uses the part that meets its shard, so their gradients are summed over TP.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from rlmega.config.lora import LoraConfig
from rlmega.megatron.gpt import Chunk, ValueHead
from rlmega.megatron.layers import Adaptable, ColumnLinear, RowLinear, replicated
from rlmega.megatron.weights import global_name
from rlmega.models.bridge import Bridge
from rlmega.models.checkpoint.adapted import DOWN, UP, merged


def initial_down(seed: int, projection: str, rank: int, inputs: int) -> Tensor:
    """PEFT's distribution for A, from a generator of the projection's own, which no layout can disturb."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {projection}".encode()))
    return torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


class _Adapter(torch.nn.Module):
    """The pairs of one Megatron linear. `fused` names all the projections that the linear holds."""

    def __init__(
        self, chunk: Chunk, linear: Any, fused: list[str], chosen: set[str], lora: LoraConfig, seed: int
    ) -> None:
        super().__init__()
        config = chunk.config
        self._tp = chunk.pg_collection.tp
        self._scale = lora.alpha / lora.rank
        self._sequence_parallel = config.sequence_parallel
        ranks = self._tp.size()
        rank = self._tp.rank()
        self._column = isinstance(linear, ColumnLinear)
        outputs, inputs = linear.weight.shape
        self._columns = slice(None)  # of A, that meet this rank's inputs
        if isinstance(linear, RowLinear):
            self._columns = slice(rank * inputs, (rank + 1) * inputs)
            inputs = inputs * ranks
        # For each row of this rank's shard, its place among the rows of all the projections, one below the other.
        rows = torch.arange(outputs * ranks if self._column else outputs)
        if len(fused) == 3:  # each key head follows its queries, and its value head follows it
            keys = config.num_query_groups * config.kv_channels
            parts = rows.split([len(rows) - 2 * keys, keys, keys])
            rows = torch.cat([part.view(config.num_query_groups, -1) for part in parts], 1).flatten().chunk(ranks)[rank]
        else:
            parts = rows.chunk(len(fused))
            rows = torch.cat([part.chunk(ranks)[rank] for part in parts]) if self._column else rows
        self._rows = rows.to(linear.weight.device)
        self._sizes = {name: len(part) for name, part in zip(fused, parts, strict=True)}

        self.pairs = {
            name: (replicated(config, lora.rank, inputs), replicated(config, size, lora.rank))
            for name, size in self._sizes.items()
            if name in chosen
        }
        self.matrices = torch.nn.ParameterList(matrix for pair in self.pairs.values() for matrix in pair)
        for name, (down, up) in self.pairs.items():
            down.detach().copy_(initial_down(seed, name, lora.rank, inputs))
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
        output = F.linear(hidden, weight).addmm_(narrow, up.T, alpha=self._scale)
        # The bias apart, as Megatron adds it, so that a new adapter rounds exactly as the reference does.
        return (output if bias is None else output + bias)[:, None]

    def merge(self, weight: Tensor) -> Tensor:
        return merged(weight, *self.shard(*self.factors()), self._scale)

    def factors(self) -> tuple[Tensor, Tensor]:
        """All pairs as one, of a higher rank: the As below each other, and the Bs along a diagonal."""
        down = torch.cat([down for down, _ in self.pairs.values()])
        ups = [self.pairs[n][1] if n in self.pairs else down.new_zeros(size, 0) for n, size in self._sizes.items()]
        return down, torch.block_diag(*ups)

    def shard(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return down[:, self._columns], up.index_select(0, self._rows)


class _ChunkAdapters(torch.nn.ModuleList):
    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> dict[str, Any]:
        """Under PEFT's names."""
        pairs = (item for adapter in self if isinstance(adapter, _Adapter) for item in adapter.pairs.items())
        state = {name + end: matrix for name, pair in pairs for end, matrix in zip((DOWN, UP), pair, strict=True)}
        return make_sharded_tensors_for_checkpoint(state, "")


class Adapters:
    """Freezes the chunks, but for a value head, and gives the `chosen` projections their pairs."""

    def __init__(self, chunks: Sequence[Chunk], bridge: Bridge, chosen: set[str], lora: LoraConfig, seed: int) -> None:
        self._linears: dict[Tensor, tuple[Adaptable, _Adapter]] = {}
        for chunk in chunks:
            chunk.requires_grad_(False)
            adapters = _ChunkAdapters()
            for name, module in chunk.named_modules():
                if isinstance(module, ValueHead):
                    module.requires_grad_(True)
                elif isinstance(module, Adaptable):
                    fused = [n.removesuffix(".weight") for n in bridge.hf_names(global_name(chunk, f"{name}.weight"))]
                    if chosen.intersection(fused):
                        adapter = _Adapter(chunk, module, fused, chosen, lora, seed)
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

    def _switch(self, on: bool) -> None:
        for linear, adapter in self._linears.values():
            linear.adapted_product = adapter.product if on else None
