"""Published number formats, read into bf16: FP8 with a scale for each block, and MXFP4."""

from collections.abc import Sequence

import torch
from torch import Tensor

FP8_SCALES = "_scale_inv"  # after a tensor's name. Despite the name, they multiply.
MXFP4_BLOCKS = "_blocks"
MXFP4_SCALES = "_scales"
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and the same with the sign bit


def from_fp8(values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """The last blocks of a matrix may be cut short. Raises ValueError if the scales do not fit."""
    rows, columns = values.shape
    if scales.shape != (-(-rows // block[0]), -(-columns // block[1])):
        raise ValueError(f"{list(scales.shape)} scales do not cover {[rows, columns]} in blocks of {list(block)}")
    result = torch.empty(values.shape, dtype=torch.bfloat16)
    factors = _powers(scales) if scales.dtype == torch.uint8 else scales.float()
    for target, band, own in zip(result.split(block[0]), values.split(block[0]), factors, strict=True):
        target.copy_(band.float() * own.repeat_interleave(block[1])[:columns])
    return result


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """From [rows, blocks, 16] bytes of two numbers each, the low half first, and [rows, blocks] exponents."""
    if scales.shape != blocks.shape[:-1]:
        raise ValueError(f"{list(scales.shape)} scales do not cover {list(blocks.shape)} blocks")
    numbers = torch.tensor(_E2M1)
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    return (torch.cat([numbers, -numbers])[codes.int()] * _powers(scales)[..., None]).flatten(-2).bfloat16()


def _powers(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()
