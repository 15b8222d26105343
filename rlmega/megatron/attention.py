"""Grouped-query attention, under the parameter names of Megatron's own, which knows no shared prompt."""

import functools
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from rlmega.kernels.attention import Runs, Turn, packed_attention
from rlmega.kernels.pointwise import rotate
from rlmega.megatron.layers import Modules, WithShardedWeights, linear_options, recomputed, sharded
from rlmega.megatron.layout import TokenLayout
from rlmega.models.blocks import Attention


class PackedAttention(WithShardedWeights):
    """Under CP each rank keeps its queries and gathers all keys, so any head count works."""

    def __init__(
        self, config: TransformerConfig, cp_group: Any, scale: float | None, window: int | None = None, sinks: int = 0
    ) -> None:
        super().__init__(config)
        self._cp_group = cp_group
        self._scale = scale
        self._window = window
        self.softmax_offset = sharded(config, sinks) if sinks else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, runs: Runs | list[Turn]) -> Tensor:
        if self._cp_group.size() > 1:  # its backward returns each key's gradient to its owner
            both = gather_from_sequence_parallel_region(torch.cat([key, value], dim=-1), group=self._cp_group)
            key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return packed_attention(query, key, value, runs, self._scale, self._window, self.softmax_offset)


class _NormOverHeads(WithShardedWeights):
    """One RMSNorm over all heads, of which this TP rank has its share."""

    def __init__(self, config: TransformerConfig, size: int, tp_group: Any) -> None:
        super().__init__(config)
        self.tp_group = tp_group
        self._size = size
        self.weight = sharded(config, size)

    def forward(self, heads: Tensor) -> Tensor:
        own = torch.linalg.vector_norm(heads, dim=(1, 2), keepdim=True, dtype=torch.float32).square()
        # Summed over the ranks, and so is its gradient.
        squares = copy_to_tensor_model_parallel_region(
            reduce_from_tensor_model_parallel_region(own, self.tp_group), self.tp_group
        )
        normed = (heads * (squares / self._size + self.config.layernorm_epsilon).rsqrt()).to(heads.dtype)
        return normed * self.weight.view(heads.shape[1:])


class GroupedSelfAttention(MegatronModule):
    def __init__(
        self, config: TransformerConfig, block: Attention, modules: Modules, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.block = block
        self.tp_group = pg_collection.tp
        queries = block.heads * block.head_dim
        keys = block.kv_heads * block.head_dim
        self._of_a_group = [queries // block.kv_heads * (1 + block.gated), block.head_dim, block.head_dim]

        options = linear_options(config, self.tp_group, block.output_bias)
        self.linear_proj = modules.row(queries, block.hidden, input_is_parallel=True, **options)
        options = linear_options(config, self.tp_group, block.qkv_bias)
        projected = block.kv_heads * sum(self._of_a_group)
        self.linear_qkv = modules.first_linear(block.norms)(block.hidden, projected, gather_output=False, **options)
        if block.qk_norms:
            self.q_layernorm = self._qk_norm(modules, queries)
            self.k_layernorm = self._qk_norm(modules, keys)
        sinks = block.heads * block.sinks
        self.core_attention = PackedAttention(config, pg_collection.cp, block.scale, block.window, sinks)
        self.post_norm = modules.post_norm(block.norms, config)

    def forward(self, hidden: Tensor, *, packed_seq_params: TokenLayout, **_: Any) -> tuple[Tensor, None]:
        """hidden: [tokens / TP, 1, hidden]. The first linear gathers the tokens and splits the heads."""
        block = self.block
        projected = self.linear_qkv(hidden)[0]
        tokens = len(projected)
        query, key, value = projected.view(tokens, -1, sum(self._of_a_group)).split(self._of_a_group, dim=-1)
        if block.gated:  # each head's gate follows its query
            query, gate = query.unflatten(-1, (-1, 2, block.head_dim)).unbind(-2)
        else:
            query = query.unflatten(-1, (-1, block.head_dim))  # still in groups: one axis for all heads takes a copy
        if block.qk_norms:
            query = self.q_layernorm(query.flatten(1, 2))
            key = self.k_layernorm(key)

        attend = recomputed(self.config, functools.partial(self._attend, layout=packed_seq_params))
        attended = attend(query, key, value).reshape(tokens, 1, -1)
        if block.gated:
            attended = attended * gate.sigmoid().reshape(attended.shape)
        return self.post_norm(self.linear_proj(attended)[0]), None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layout: TokenLayout) -> Tensor:
        if self.block.rope is not None:
            query, key = (rotate(heads, *layout.angles[self.block.rope]) for heads in (query, key))
        return self.core_attention(query.flatten(1, -2), key, value, layout.runs)

    def _qk_norm(self, modules: Modules, size: int) -> torch.nn.Module:
        config = self.config
        if self.block.qk_norms == "head":
            return modules.norm(config, self.block.head_dim, config.layernorm_epsilon)
        return _NormOverHeads(config, size, self.tp_group)
