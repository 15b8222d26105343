"""RMSNorm whose backward pass reads its tensors once. torch's reads them for each of the two gradients."""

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
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        return F.rms_norm(hidden, weight.shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        size = len(weight)
        rows = hidden.numel() // size
        block = triton.next_power_of_2(size)
        at_once = max(_TILE // block, 1)
        turns = max(triton.cdiv(rows, at_once * _PROGRAMS), 1)
        programs = triton.cdiv(rows, at_once * turns)
        out = hidden.new_empty(hidden.shape)
        sums = weight.new_empty(programs, size, dtype=torch.float32)
        tensors = hidden.contiguous(), weight, gradient.contiguous(), out, sums
        _gradients[(programs,)](*tensors, ctx.eps, rows, turns, size, at_once, block, num_warps=8)
        return out, sums.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None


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
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `turns` tiles, and sums the weight's gradient over their rows."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    gain = tl.load(weight + column, column < SIZE, 0).to(tl.float32)[None, :]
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
