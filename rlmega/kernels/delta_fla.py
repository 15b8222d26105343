"""The gated delta rule over a forest, from the stages of fla-core's chunked kernel.

Only the two stages that carry a state from chunk to chunk run depth by depth. The others run once, on all tokens. A
call of fla's whole kernel for each depth would leave the GPU waiting for the host's launches.

Tensors have fla's leading axis of 1. Within a chunk, `decay` is summed from its start, in bits, and `w` and `u` are its
keys and values after the tokens' corrections of one another, which `inverse` gives.
"""

import math
from typing import Any

import torch
from fla.modules.norm.l2norm import l2norm_bwd, l2norm_fwd
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_bwd_dhu, chunk_gated_delta_rule_fwd_h
from fla.ops.common.chunk_o import chunk_bwd_dv_local, chunk_fwd_o
from fla.ops.gated_delta_rule.chunk_bwd_wy import chunk_gated_delta_rule_bwd_wy_dqkg
from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
from fla.ops.gated_delta_rule.chunk_fwd_wy import chunk_gated_delta_rule_fwd_wy
from fla.ops.utils import chunk_local_cumsum
from torch import Tensor

from rlmega.kernels.segments import CHUNK, Depths, Segments


class DeltaRule(torch.autograd.Function):
    """Takes the depths, and then the tensors of `delta.Heads`."""

    @staticmethod
    def forward(ctx: Any, depths: Depths, *heads: Tensor) -> Tensor:
        query, key, value, decay, beta = (tensor.contiguous()[None] for tensor in heads)
        tables = _tables(depths.together)
        query, query_scales = l2norm_fwd(query)
        key, key_scales = l2norm_fwd(key)
        decay = chunk_local_cumsum(decay, CHUNK, scale=math.log2(math.e), **tables)
        w, u, inverse = chunk_gated_delta_rule_fwd_intra(k=key, v=value, g=decay, beta=beta, **tables)
        states, written, _ = _carry_forward(depths, key, w, u, decay)
        ctx.depths = depths
        ctx.save_for_backward(query, query_scales, key, key_scales, value, decay, beta, inverse)
        output: Tensor = chunk_fwd_o(q=query, k=key, v=written, h=states, g=decay, scale=_scale(key), **tables)
        return output[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, query_scales, key, key_scales, value, decay, beta, inverse = ctx.saved_tensors
        tables = _tables(ctx.depths.together)
        w, u = chunk_gated_delta_rule_fwd_wy(k=key, v=value, beta=beta, A=inverse, g=decay, **tables)
        states, written, starts = _carry_forward(ctx.depths, key, w, u, decay)

        read = {"q": query, "k": key, "g": decay, "do": gradient.contiguous()[None]}
        d_written = chunk_bwd_dv_local(**read, scale=_scale(key), **tables)
        d_states, d_written = _carry_backward(ctx.depths, starts, read | {"w": w, "dv": d_written})
        carried = {"h": states, "dh": d_states, "v_new": written, "dv": d_written}
        d_query, d_key, d_value, d_beta, d_decay = chunk_gated_delta_rule_bwd_wy_dqkg(
            **read, **carried, v=value, beta=beta, A=inverse, scale=_scale(key), **tables
        )
        d_query = l2norm_bwd(query, query_scales, d_query)
        d_key = l2norm_bwd(key, key_scales, d_key)
        d_decay = chunk_local_cumsum(d_decay, CHUNK, reverse=True, **tables)
        return None, d_query[0], d_key[0], d_value[0], d_decay[0], d_beta[0]


def _carry_forward(
    depths: Depths, key: Tensor, w: Tensor, u: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """The state before each chunk, what each token writes to it, and each depth's first states."""
    states = []
    written = []
    starts = []
    last = torch.empty(0)
    for depth in depths.each:
        starts.append(None if depth.parents is None else last.index_select(0, depth.parents))
        own_states, own_written, last = chunk_gated_delta_rule_fwd_h(
            *(tensor[:, depth.tokens] for tensor in (key, w, u, decay)),
            initial_state=starts[-1],
            output_final_state=depth is not depths.each[-1],
            chunk_offsets=depth.segments.chunk_offsets,
            **_tables(depth.segments),
        )
        states.append(own_states)
        written.append(own_written)
    return _joined(states), _joined(written), starts


def _carry_backward(depths: Depths, starts: list[Tensor | None], by_token: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The gradients of the chunks' states, and of what the tokens write. A parent sums its children's, in fp32."""
    d_states: list[Tensor] = []
    d_written: list[Tensor] = []
    d_last = None
    for level, depth in reversed(list(enumerate(depths.each))):
        own_states, d_start, own_written = chunk_gated_delta_rule_bwd_dhu(
            **{name: tensor[:, depth.tokens] for name, tensor in by_token.items()},
            h0=starts[level],
            dht=d_last,
            scale=_scale(by_token["k"]),
            chunk_offsets=depth.segments.chunk_offsets,
            **_tables(depth.segments),
        )
        d_states.insert(0, own_states)
        d_written.insert(0, own_written)
        if depth.parents is not None:
            d_last = d_start.new_zeros(len(depths.each[level - 1].segments.lengths), *d_start.shape[1:])
            d_last.index_add_(0, depth.parents, d_start)
    return _joined(d_states), _joined(d_written)


def _tables(segments: Segments) -> dict[str, Tensor]:
    return {"cu_seqlens": segments.offsets, "chunk_indices": segments.chunks}


def _scale(key: Tensor) -> float:
    return float(key.shape[-1] ** -0.5)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
