"""The kernels for RoPE, SwiGLU and the gradient of repeated rows. A new token count compiles nothing."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos = cos.contiguous()
        sin = sin.contiguous()
        ctx.angles = cos, sin
        ctx.shape = heads.shape
        return _turn(heads, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _turn(gradient, cos, sin, -1.0).view(ctx.shape), None, None


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    heads = heads if heads.dim() == 4 else heads[:, None]
    tokens, groups, of_a_group, size = heads.shape
    count = groups * of_a_group
    out = heads.new_empty(tokens, count, size)
    block = triton.next_power_of_2(size // 2)
    rows = max(min(_BLOCK // block, triton.next_power_of_2(count)), 1)
    _rotate[tokens, triton.cdiv(count, rows)](
        heads, cos, sin, out, *heads.stride(), direction, count, of_a_group, size, rows, block
    )
    return out


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        both = both.contiguous()
        width = both.shape[-1] // 2
        out = both.new_empty(*both.shape[:-1], width)
        ctx.grid = out.numel() // width, triton.cdiv(width, _BLOCK)
        _swiglu[ctx.grid](both, None, out, width, _BLOCK)
        ctx.save_for_backward(both)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        out = torch.empty_like(both)
        _swiglu[ctx.grid](both, gradient.contiguous(), out, gradient.shape[-1], _BLOCK)
        return out


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """total[index] += rows, where an index may repeat. torch would first copy the rows into total's dtype."""
    grid = (triton.cdiv(rows.numel(), _BLOCK),)
    _add_rows[grid](total, index.contiguous(), rows.contiguous(), len(index), total.shape[1:].numel(), _BLOCK)


@triton.jit(do_not_specialize=["count"])
def _add_rows(
    total: tl.tensor, index: tl.tensor, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = place // WIDTH < count
    target = tl.load(index + place // WIDTH, real).to(tl.int64) * WIDTH + place % WIDTH
    tl.atomic_add(total + target, tl.load(rows + place, real).to(total.dtype.element_ty), real, sem="relaxed")


@triton.jit
def _rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    head_stride: tl.tensor,
    stride: tl.tensor,
    direction: tl.tensor,
    COUNT: tl.constexpr,
    OF_A_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK)[None, :]
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    real = (head < COUNT) & (pair < SIZE // 2)
    cos = tl.load(cosines + token * (SIZE // 2) + pair, pair < SIZE // 2)
    sin = tl.load(sines + token * (SIZE // 2) + pair, pair < SIZE // 2) * direction
    start = token * token_stride + head // OF_A_GROUP * group_stride + head % OF_A_GROUP * head_stride
    source = heads + start + pair * stride
    first = tl.load(source, real).to(tl.float32)
    second = tl.load(source + SIZE // 2 * stride, real).to(tl.float32)
    target = out + (token * COUNT + head) * SIZE + pair
    tl.store(target, (first * cos - second * sin).to(out.dtype.element_ty), real)
    tl.store(target + SIZE // 2, (second * cos + first * sin).to(out.dtype.element_ty), real)


@triton.jit
def _swiglu(both: tl.tensor, upstream: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The forward pass or, given an upstream gradient, the backward."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * width
    real = column < width
    gate = tl.load(both + 2 * row + column, real).to(tl.float32)
    value = tl.load(both + 2 * row + width + column, real).to(tl.float32)
    opening = tl.sigmoid(gate)
    if upstream is None:
        tl.store(out + row + column, (gate * opening * value).to(out.dtype.element_ty), real)
    else:
        gradient = tl.load(upstream + row + column, real).to(tl.float32) * opening
        d_gate = gradient * value * (1 + gate * (1 - opening))
        tl.store(out + 2 * row + column, d_gate.to(out.dtype.element_ty), real)
        tl.store(out + 2 * row + width + column, (gradient * gate).to(out.dtype.element_ty), real)
