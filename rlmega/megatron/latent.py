"""Multi-head latent attention, under Megatron's parameter names.

Megatron's own needs Transformer Engine, and takes RoPE positions from sequence bounds, which a shared prompt lacks.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from rlmega.kernels.pointwise import rotate
from rlmega.megatron.attention import PackedAttention
from rlmega.megatron.layers import Adaptable, Modules, linear_options, recomputed, replicated
from rlmega.megatron.layout import TokenLayout
from rlmega.models.blocks import ALL_LAYERS, LatentAttention


class _DownProjection(Adaptable, torch.nn.Module):
    """Whole on every TP rank, for that rank's tokens: the norm that follows needs all of its output."""

    def __init__(self, config: TransformerConfig, size: int, bias: bool) -> None:
        super().__init__()
        self.weight = replicated(config, size, config.hidden_size)
        self.bias = replicated(config, size) if bias else None

    def forward(self, hidden: Tensor) -> Tensor:
        return (self.adapted_product or F.linear)(hidden, self.weight, self.bias)


class LatentSelfAttention(MegatronModule):
    def __init__(
        self, config: TransformerConfig, latent: LatentAttention, modules: Modules, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.latent = latent
        self.tp_group = pg_collection.tp
        hidden = config.hidden_size
        heads = config.num_attention_heads
        inner = copy.copy(config)
        inner.layernorm_epsilon = latent.eps
        column = linear_options(inner, self.tp_group, bias=False) | {"gather_output": False}

        queries = heads * (latent.plain_dim + latent.rope_dim)
        if latent.query_rank:
            self.linear_q_down_proj = _DownProjection(config, latent.query_rank, latent.bias)
            self.linear_q_up_proj = modules.normed_column(latent.query_rank, queries, **column)
        else:
            self.linear_q_proj = modules.column(hidden, queries, **column)
        self.linear_kv_down_proj = _DownProjection(config, latent.kv_rank + latent.rope_dim, latent.bias)
        keys_and_values = heads * (latent.plain_dim + latent.value_dim)
        self.linear_kv_up_proj = modules.normed_column(latent.kv_rank, keys_and_values, **column)
        self.core_attention = PackedAttention(config, pg_collection.cp, latent.scale)
        options = linear_options(config, self.tp_group, latent.bias)
        self.linear_proj = modules.row(heads * latent.value_dim, hidden, input_is_parallel=True, **options)

    def forward(self, hidden: Tensor, *, packed_seq_params: TokenLayout, **_: Any) -> tuple[Tensor, None]:
        """hidden: [tokens / TP, 1, hidden]. The up projections gather the tokens and split the heads."""
        latent = self.latent
        layout = packed_seq_params
        if latent.query_rank:
            query = self.linear_q_up_proj(self.linear_q_down_proj(hidden))[0]
        else:
            query = self.linear_q_proj(hidden)[0]
        narrow, key_rope = self.linear_kv_down_proj(hidden).split([latent.kv_rank, latent.rope_dim], dim=-1)
        # One for all heads. Each TP rank finds its own heads' gradient, and the gather's backward sums those.
        key_rope = gather_from_sequence_parallel_region(key_rope, group=self.tp_group)
        query, query_rope = _heads(query, latent.plain_dim, latent.rope_dim)
        key, value = _heads(self.linear_kv_up_proj(narrow.contiguous())[0], latent.plain_dim, latent.value_dim)
        query = torch.cat([query, self._rotate(query_rope, layout)], dim=-1)
        key = torch.cat([key, self._rotate(key_rope, layout).expand(-1, key.shape[1], -1)], dim=-1)

        attend = recomputed(self.config, functools.partial(self.core_attention.forward, runs=layout.runs))
        return self.linear_proj(attend(query, key, value).reshape(len(query), 1, -1))

    def _rotate(self, heads: Tensor, layout: TokenLayout) -> Tensor:
        if self.latent.interleaved:  # the same new order for queries and keys leaves their products as they were
            heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1)
        return rotate(heads, *layout.angles[ALL_LAYERS])


def _heads(projected: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """[tokens, 1, heads x sum(sizes)] -> [tokens, heads, size] for each size."""
    return projected.view(len(projected), -1, sum(sizes)).split(sizes, dim=-1)
