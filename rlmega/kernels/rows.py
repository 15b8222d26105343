"""rows[index], with gradients that suit the index. torch's own sums them atomically, in the rows' type."""

from typing import Any

import torch
from torch import Tensor


def repeat_rows(rows: Tensor, index: Tensor) -> Tensor:
    """The gradient is summed in fp32: a shared prompt's row is taken once for every response."""
    return _RepeatRows.apply(rows, index)


def distinct_rows(rows: Tensor, index: Tensor) -> Tensor:
    """No row comes twice, so the gradient is only copied back."""
    return _DistinctRows.apply(rows, index)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)


class _RepeatRows(_TakeRows):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        (index,) = ctx.saved_tensors
        if gradient.is_cuda:
            from rlmega.kernels.pointwise_triton import add_rows

            add_rows(total, index, gradient)
        else:
            total.index_add_(0, index, gradient.float())
        return total.to(gradient.dtype), None


class _DistinctRows(_TakeRows):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return gradient.new_zeros(ctx.shape).index_copy_(0, index, gradient), None
