"""The short convolution of a delta net with its SiLU. A new token count compiles nothing.

torch's convolution wants channels first, and would transpose all rows on the way in and on the way out.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 32
_CHANNELS = 64  # with two warps. More make the sums over tokens slow


class CausalConv(torch.autograd.Function):
    """The arguments are those of `delta.causal_conv`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, sources: Tensor, kept: Tensor) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (rows, weight, sources, kept)]
        ctx.save_for_backward(*inputs)
        out = rows.new_empty(len(kept), rows.shape[1])
        _launch(_convolve, inputs, out, None, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs = ctx.saved_tensors
        rows, weight = inputs[:2]
        d_sums = gradient.new_empty(gradient.shape)  # of the windows' sums, before the SiLU
        handed_on = torch.zeros_like(rows, dtype=torch.float32)
        tiles = triton.cdiv(len(gradient), _TOKENS)
        d_weight = weight.new_empty(tiles, *weight.shape[::-1], dtype=torch.float32)
        d_rows = torch.empty_like(rows)
        _launch(_convolve, inputs, gradient.contiguous(), d_sums, handed_on, d_weight)
        _launch(_gather_gradients, inputs, d_rows, d_sums, handed_on)
        return d_rows, d_weight.sum(0).permute(2, 1, 0).to(weight.dtype), None, None


def _launch(kernel: Any, inputs: list[Tensor], *others: Tensor | None) -> None:
    rows, weight, _, kept = inputs
    tokens = len(kept)
    width = rows.shape[1]
    grid = triton.cdiv(tokens, _TOKENS), triton.cdiv(width, _CHANNELS)
    sizes = width, weight.shape[-1], _TOKENS, _CHANNELS
    kernel[grid](*inputs, *others, tokens, len(rows), *sizes, num_warps=2)


@triton.jit(do_not_specialize=["tokens", "zero_row"])
def _convolve(
    rows: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    kept: tl.tensor,
    outer: tl.tensor,
    d_sums: tl.tensor,
    handed_on: tl.tensor,
    d_weight: tl.tensor,
    tokens: tl.tensor,
    zero_row: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The forward pass writes `outer`. The backward pass, which is given `d_sums`, reads its gradient there.

    Only what a segment owes to the rows before it, which its siblings share, is summed atomically, in `handed_on`.
    """
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real = (token < tokens)[:, None] & (channel < WIDTH)
    start = tl.load(kept + token, token < tokens, 0)
    window = sources + start
    total = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        row = tl.load(window + tap).to(tl.int64)[:, None]
        values = tl.load(rows + row * WIDTH + channel, real & (row < zero_row), 0.0).to(tl.float32)
        total += values * tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0).to(tl.float32)
    opening = tl.sigmoid(total)
    place = token[:, None] * WIDTH + channel
    if d_sums is None:
        tl.store(outer + place, (total * opening).to(outer.dtype.element_ty), real)
    else:
        d_total = tl.load(outer + place, real, 0.0).to(tl.float32) * opening * (1 + total * (1 - opening))
        tl.store(d_sums + place, d_total.to(d_sums.dtype.element_ty), real)
        for tap in tl.static_range(TAPS):
            row = tl.load(window + tap).to(tl.int64)[:, None]
            read = real & (row < zero_row)
            values = tl.load(rows + row * WIDTH + channel, read, 0.0).to(tl.float32)
            own = d_weight + (tl.program_id(0).to(tl.int64) * TAPS + tap) * WIDTH
            tl.store(own + channel, tl.sum(d_total * values, 0), channel < WIDTH)
            factors = tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0).to(tl.float32)
            before = read & ~_in_segment(kept, token, start, tap + 1 - TAPS, tokens)[:, None]
            tl.atomic_add(handed_on + row * WIDTH + channel, d_total * factors, before, sem="relaxed")


@triton.jit(do_not_specialize=["tokens", "zero_row"])
def _gather_gradients(
    rows: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    kept: tl.tensor,
    d_rows: tl.tensor,
    d_sums: tl.tensor,
    handed_on: tl.tensor,
    tokens: tl.tensor,
    zero_row: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Every row is the last in one token's window. It gets the gradients of the windows that go over it."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real = (token < tokens)[:, None] & (channel < WIDTH)
    start = tl.load(kept + token, token < tokens, 0)
    place = tl.load(sources + start + TAPS - 1).to(tl.int64)[:, None] * WIDTH + channel
    total = tl.load(handed_on + place, real, 0.0)
    for later in tl.static_range(TAPS):
        read = real & _in_segment(kept, token, start, later, tokens)[:, None]
        gradient = tl.load(d_sums + (token[:, None] + later) * WIDTH + channel, read, 0.0).to(tl.float32)
        total += gradient * tl.load(weight + channel * TAPS + TAPS - 1 - later, channel < WIDTH, 0.0).to(tl.float32)
    tl.store(d_rows + place, total.to(d_rows.dtype.element_ty), real)


@triton.jit
def _in_segment(
    kept: tl.tensor, token: tl.tensor, start: tl.tensor, step: tl.constexpr, tokens: tl.tensor
) -> tl.tensor:
    """Whether the token so many places on is in the same segment. Between two segments, the windows jump."""
    other = token + step
    there = (other >= 0) & (other < tokens)
    return there & (tl.load(kept + other, there, 0) == start + step)
