"""Lets cuBLAS add a linear's bias as it writes the product. Megatron reads and writes the result once more for that.

Trained and frozen linears both change, since the actor must round exactly as its reference does. Megatron's own forward
pass still runs, on no tokens, to note what its backward pass needs.
"""

from typing import Any

import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, layers
from torch import Tensor

_usual_trained = layers.LinearWithGradAccumulationAndAsyncCommunication.forward
_usual_frozen = layers.LinearWithFrozenWeight.forward


def install() -> None:
    layers.LinearWithGradAccumulationAndAsyncCommunication.forward = staticmethod(_trained)
    layers.LinearWithFrozenWeight.forward = staticmethod(_frozen)


def _trained(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if bias is None:
        return _usual_trained(ctx, inputs, weight, bias, *options)
    accumulates, reduces, sequence_parallel, *rest = options
    _usual_trained(ctx, inputs[:0], weight, bias, accumulates, reduces, False, *rest)
    ctx.save_for_backward(inputs, weight)
    ctx.sequence_parallel = sequence_parallel
    if sequence_parallel:
        inputs = gather_from_sequence_parallel_region(inputs, group=ctx.tp_group)
    return F.linear(inputs, weight, bias)


def _frozen(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if bias is None:
        return _usual_frozen(ctx, inputs, weight, bias, *options)
    _usual_frozen(ctx, inputs[:0], weight, bias, *options)
    return F.linear(inputs, weight, bias)
