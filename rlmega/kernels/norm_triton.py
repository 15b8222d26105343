"""RMSNorm whose backward pass reads its tensors once. torch's reads them for each of the two gradients.

The forward pass is torch's, unless the gain is 1 + weight, which that would take already rounded.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096
_PROGRAMS = 396  # what an H100 runs at once. Each adds a row to the sums for the weight


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float, zero_centred: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        ctx.zero_centred = zero_centred
        if not zero_centred:
            return F.rms_norm(hidden, weight.shape, weight, eps)
        size = len(weight)
        rows = hidden.numel() // size
        at_once, block = _tile(size)
        out = hidden.new_empty(hidden.shape)
        grid = (triton.cdiv(rows, at_once),)
        _zero_centred_norm[grid](hidden.contiguous(), weight, out, eps, rows, size, at_once, block, num_warps=8)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight = ctx.saved_tensors
        size = len(weight)
        rows = hidden.numel() // size
        at_once, block = _tile(size)
        turns = max(triton.cdiv(rows, at_once * _PROGRAMS), 1)
        programs = triton.cdiv(rows, at_once * turns)
        out = hidden.new_empty(hidden.shape)
        sums = weight.new_empty(programs, size, dtype=torch.float32)
        tensors = hidden.contiguous(), weight, gradient.contiguous(), out, sums
        _gradients[(programs,)](*tensors, ctx.eps, rows, turns, ctx.zero_centred, size, at_once, block, num_warps=8)
        return out, sums.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None, None


def _tile(size: int) -> tuple[int, int]:
    """Its rows and its columns."""
    block = triton.next_power_of_2(size)
    return max(_TILE // block, 1), block


@triton.jit(do_not_specialize=["rows"])
def _zero_centred_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    place = row * SIZE + column
    real = (row < rows) & (column < SIZE)
    gain = 1 + tl.load(weight + column, column < SIZE, 0).to(tl.float32)
    given = tl.load(hidden + place, real, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(given * given, 1) / SIZE + eps)[:, None]
    tl.store(out + place, (given * scale * gain).to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows", "turns"])
def _gradients(
    hidden: tl.tensor,
    weight: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    turns: tl.tensor,
    ZERO_CENTRED: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `turns` tiles, and sums the weight's gradient over their rows."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    gain = tl.load(weight + column, column < SIZE, 0).to(tl.float32)[None, :]
    if ZERO_CENTRED:
        gain += 1
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    tile = program * turns
    while tile < (program + 1) * turns:
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        place = row * SIZE + column[None, :]
        real = (row < rows) & (column[None, :] < SIZE)
        given = tl.load(hidden + place, real, 0).to(tl.float32)
        gradient = tl.load(upstream + place, real, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(given * given, 1) / SIZE + eps)[:, None]
        normed = tl.where(real, given * scale, 0)
        total += gradient * normed
        gradient *= gain
        along = tl.sum(gradient * normed, 1)[:, None] / SIZE
        tl.store(out + place, ((gradient - normed * along) * scale).to(out.dtype.element_ty), real)
        tile += 1
    tl.store(sums + program * SIZE + column, tl.sum(total, 0), column < SIZE)
