"""How much of a difference rounding explains. It is measured on the model at hand, and never assumed."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# Two computations that are both right round independently, and each error is estimated from few numbers.
MARGIN = 4
# Kernels add in fp32 whatever the dtype, and each in its own order. This is the most that 1,024 terms can lose.
SUMMATION = 2**10 * torch.finfo(torch.float32).eps
_SLICE = 2**24  # numbers that are summed together
_INTEGERS = {2: torch.int16, 4: torch.int32}


def bound(rounding: float, size: float = 1.0) -> float:
    """On the error of something of that size, given the error that rounding has been seen to cause in it.

    If that was not finite, nothing is known, and no error passes.
    """
    return MARGIN * rounding + SUMMATION * size if math.isfinite(rounding) else 0.0


def rms(differences: Iterable[Tensor]) -> float:
    """Infinite if one is not finite."""
    value = float(torch.cat(list(differences)).double().square().mean().sqrt())
    return value if math.isfinite(value) else math.inf


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def checksum(tensor: Tensor, device: torch.device) -> int:
    """Each number counts by its place, so that their order matters too."""
    parts = (part.to(device).long() for part in as_integers(tensor).reshape(-1).split(_SLICE))
    return hash(tuple(int((part * torch.arange(1, len(part) + 1, device=device)).sum()) for part in parts))


def flip_bit(tensors: Iterable[Tensor], bit: int | None = None) -> None:
    """Moves every number up or down, in place, by that bit of its mantissa: 1 is the highest, and None the last.

    It needs no random numbers, so all copies of a weight stay equal under any layout. A second flip undoes it exactly.
    """
    for tensor in tensors:
        last = -round(math.log2(torch.finfo(tensor.dtype).eps))
        as_integers(tensor).bitwise_xor_(1 << (last - (bit or last)))
