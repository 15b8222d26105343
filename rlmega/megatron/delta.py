"""A gated delta net. Megatron's own refuses packed sequences.

The fused projection's rows, and the convolution's channels, come key head by key head, each with the value heads that
it serves, so that TP cuts between those. Under CP every rank gathers the whole run, and keeps its rows of the result.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from rlmega.kernels.delta import Heads, causal_conv, delta_rule
from rlmega.kernels.pointwise import scaled_rms_norm
from rlmega.kernels.rows import distinct_rows
from rlmega.megatron.layers import Modules, WithShardedWeights, linear_options, recomputed, replicated, sharded
from rlmega.megatron.layout import Recurrence, TokenLayout
from rlmega.models.blocks import DeltaNet


class GatedDeltaNet(WithShardedWeights):
    def __init__(
        self, config: TransformerConfig, block: DeltaNet, modules: Modules, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.block = block
        self.tp_group = pg_collection.tp
        self._cp_group = pg_collection.cp
        served = block.value_heads // block.key_heads
        self._channels = [block.key_dim, block.key_dim, served * block.value_dim]
        self._of_a_group = [sum(self._channels), served * block.value_dim, 2 * served]

        options = linear_options(config, self.tp_group, bias=False)
        projected = block.key_heads * sum(self._of_a_group)
        self.in_proj = modules.normed_column(block.hidden, projected, gather_output=False, **options)
        self.conv_weight = sharded(config, sum(block.sections), 1, block.kernel)
        self.A_log = sharded(config, block.value_heads)
        self.dt_bias = sharded(config, block.value_heads)
        self.out_norm_weight = replicated(config, block.value_dim)
        values = block.value_heads * block.value_dim
        self.out_proj = modules.row(values, block.hidden, input_is_parallel=True, **options)

    def forward(self, hidden: Tensor, *, packed_seq_params: TokenLayout, **_: Any) -> tuple[Tensor, None]:
        """hidden: [tokens / TP, 1, hidden]."""
        assert packed_seq_params.recurrence
        projected = self.in_proj(hidden)[0]
        tokens = len(projected)
        mixed, gate, rates = projected.view(tokens, -1, sum(self._of_a_group)).split(self._of_a_group, dim=-1)
        recur = recomputed(self.config, functools.partial(self._recur, layout=packed_seq_params.recurrence))
        normed = scaled_rms_norm(recur(mixed, rates), self.out_norm_weight, self.config.layernorm_epsilon)
        return self.out_proj(normed.view(tokens, 1, -1) * F.silu(gate).reshape(tokens, 1, -1))

    def _recur(self, mixed: Tensor, rates: Tensor, layout: Recurrence) -> Tensor:
        """From [tokens, key heads, ...] to [tokens, value heads, value size]."""
        if self._cp_group.size() > 1:
            both = gather_from_sequence_parallel_region(torch.cat([mixed, rates], dim=-1), group=self._cp_group)
            mixed, rates = both.split([mixed.shape[-1], rates.shape[-1]], dim=-1)
        convolved = causal_conv(mixed.flatten(1), self.conv_weight, layout.sources, layout.kept)
        query, key, value = convolved.view(mixed.shape).split(self._channels, dim=-1)
        strength, step = (each.flatten(1) for each in rates.index_select(0, layout.order).chunk(2, dim=-1))
        decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        heads = Heads(query, key, value.reshape(len(value), -1, self.block.value_dim), decay, strength.sigmoid())
        return distinct_rows(delta_rule(heads, layout.depths), layout.own)
