"""The short convolution of a delta net with its SiLU, in one pass each way. A new token count compiles nothing.

torch's convolution wants channels first, and would transpose all rows on the way in and on the way out.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 32
_CHANNELS = 128


class CausalConv(torch.autograd.Function):
    """The arguments are those of `delta.causal_conv`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, sources: Tensor, kept: Tensor) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (rows, weight, sources, kept)]
        ctx.save_for_backward(*inputs)
        out = rows.new_empty(len(kept), rows.shape[1])
        _launch(inputs, out, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs = ctx.saved_tensors
        rows, weight = inputs[:2]
        d_rows = torch.zeros_like(rows, dtype=torch.float32)
        d_weight = torch.zeros_like(weight, dtype=torch.float32)
        _launch(inputs, gradient.contiguous(), d_rows, d_weight)
        return d_rows.to(rows.dtype), d_weight.to(weight.dtype), None, None


def _launch(inputs: list[Tensor], outer: Tensor, d_rows: Tensor | None, d_weight: Tensor | None) -> None:
    rows, weight = inputs[:2]
    tokens, width = outer.shape
    grid = triton.cdiv(tokens, _TOKENS), triton.cdiv(width, _CHANNELS)
    sizes = width, weight.shape[-1], _TOKENS, _CHANNELS
    _convolve[grid](*inputs, outer, d_rows, d_weight, tokens, len(rows), *sizes, num_warps=8)


@triton.jit(do_not_specialize=["tokens", "zero_row"])
def _convolve(
    rows: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    kept: tl.tensor,
    outer: tl.tensor,
    d_rows: tl.tensor,
    d_weight: tl.tensor,
    tokens: tl.tensor,
    zero_row: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The forward pass writes `outer`. The backward pass, which is given `d_rows`, reads its gradient there."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real = (token < tokens)[:, None] & (channel < WIDTH)
    window = sources + tl.load(kept + token, token < tokens, 0)
    total = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        row = tl.load(window + tap).to(tl.int64)[:, None]
        values = tl.load(rows + row * WIDTH + channel, real & (row < zero_row), 0.0).to(tl.float32)
        total += values * tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0).to(tl.float32)
    opening = tl.sigmoid(total)
    place = outer + token[:, None] * WIDTH + channel
    if d_rows is None:
        tl.store(place, (total * opening).to(outer.dtype.element_ty), real)
    else:
        d_total = tl.load(place, real, 0.0).to(tl.float32) * opening * (1 + total * (1 - opening))
        for tap in tl.static_range(TAPS):
            row = tl.load(window + tap).to(tl.int64)[:, None]
            read = real & (row < zero_row)
            values = tl.load(rows + row * WIDTH + channel, read, 0.0).to(tl.float32)
            factors = tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0).to(tl.float32)
            tl.atomic_add(d_rows + row * WIDTH + channel, d_total * factors, read, sem="relaxed")
            tl.atomic_add(d_weight + channel * TAPS + tap, tl.sum(d_total * values, 0), channel < WIDTH, sem="relaxed")
