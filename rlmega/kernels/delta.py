"""The gated delta rule and its short convolution, over a forest of segments.

A head's state S is a [key, value] matrix. Each token decays it, corrects it towards its own value, and reads it:

    S = exp(decay) * S;    S = S + beta * k (v - k S);    out = q S / sqrt(key size)

A segment starts from its parent's last state, so the forest runs depth by depth. On a GPU in bf16 the kernels are
fla-core's, if that is installed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlmega.kernels.rows import repeat_rows
from rlmega.kernels.segments import CHUNK, Depths
from rlmega.support.fla import has_fla


class Heads(NamedTuple):
    """Each is [tokens, heads, ...]. A key head serves the value heads that follow one another."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor  # its logarithm, in fp32
    beta: Tensor


def causal_conv(rows: Tensor, weight: Tensor, sources: Tensor, kept: Tensor) -> Tensor:
    """SiLU of a convolution of each channel by itself. rows: [tokens, channels]; weight: [channels, 1, kernel].

    `sources` lists each segment's rows after those that precede it, where len(rows) stands for a row of zeros.
    `kept` are the places in that list at which the windows of the segments' own tokens begin.
    """
    if rows.is_cuda:
        from rlmega.kernels.conv_triton import CausalConv

        return CausalConv.apply(rows, weight, sources, kept)
    extended = repeat_rows(F.pad(rows, (0, 0, 0, 1)), sources)
    mixed = F.conv1d(extended.T[None], weight, groups=len(weight))[0].T
    return F.silu(mixed.index_select(0, kept))


def delta_rule(heads: Heads, depths: Depths) -> Tensor:
    """[tokens, value heads, value size]. Queries and keys are normalised here."""
    if heads.query.is_cuda and heads.query.dtype != torch.float32 and has_fla():
        from rlmega.kernels.delta_fla import DeltaRule

        return DeltaRule.apply(depths, *heads)
    sizes = [sum(depth.segments.lengths) for depth in depths.each]
    outputs = []
    states: Tensor | None = None
    for depth, *own in zip(depths.each, *(tensor.split(sizes) for tensor in heads), strict=True):
        start = None if states is None or depth.parents is None else repeat_rows(states, depth.parents)
        output, states = _in_chunks(Heads(*own), depth.segments.lengths, start)
        outputs.append(output)
    return torch.cat(outputs)


def _in_chunks(heads: Heads, lengths: list[int], start: Tensor | None) -> tuple[Tensor, Tensor]:
    """In fp32. The segments run side by side, padded with tokens that leave the state as it is."""
    served = heads.value.shape[1] // heads.key.shape[1]
    query, key = (_unit(tensor.float()).repeat_interleave(served, dim=1) for tensor in (heads.query, heads.key))
    scaled = Heads(query * key.shape[-1] ** -0.5, key, heads.value.float(), heads.decay, heads.beta.float())
    padded = [pad_sequence(list(tensor.split(lengths)), batch_first=True).transpose(1, 2) for tensor in scaled]
    state = key.new_zeros(len(lengths), *key.shape[1:], heads.value.shape[-1]) if start is None else start
    outputs = []
    for chunk in zip(*(tensor.split(CHUNK, dim=2) for tensor in padded), strict=True):
        output, state = _chunk(Heads(*chunk), state)
        outputs.append(output)
    by_segment = torch.cat(outputs, dim=2).transpose(1, 2)
    real = torch.arange(by_segment.shape[1]) < torch.tensor(lengths)[:, None]
    return by_segment[real].to(heads.value.dtype), state


def _chunk(heads: Heads, state: Tensor) -> tuple[Tensor, Tensor]:
    """[segments, heads, tokens, ...]. Each token's correction depends on the earlier ones', in a triangular system."""
    query, key, value, decay, beta = heads
    total = decay.cumsum(-1)[..., None]
    between = (total - total.mT).tril().exp().tril()  # the decay from token j to token i
    overlap = (beta[..., None] * (key @ key.mT) * between).tril(-1)
    surprise = beta[..., None] * (value - (key * total.exp()) @ state)
    corrections = torch.linalg.solve_triangular(overlap, surprise, upper=False, unitriangular=True)
    output = (query * total.exp()) @ state + (query @ key.mT * between) @ corrections
    last = total[..., -1:, :]
    return output, last.exp() * state + (key * (last - total).exp()).mT @ corrections


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
