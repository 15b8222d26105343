"""The engine's weights in FP8: the layers' matrices in E4M3, with one scale for each output."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from rlmega.config.checks import require
from rlmega.models.families import Family

SCALE = "_scale"  # after a matrix's name
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_FIRST_CARD = (8, 9)  # Ada


def check(family: Family, backend: str, dtype: str) -> None:
    """Raises InputError."""
    require(
        not family.tower and all(block.runs_in_fp8 for block in family.kinds),
        "rollout.quantization=fp8 does not support vision towers, latent attention, delta nets or experts' biases. "
        "Remove it.",
    )
    if backend == "sglang":
        require(
            torch.cuda.is_available() and torch.cuda.get_device_capability(0) >= _FIRST_CARD and dtype != "fp32",
            "SGLang runs rollout.quantization=fp8 only with bf16, on a GPU with FP8 (Ada or later). Remove it.",
        )


@functools.cache
def matrices(family: Family) -> dict[str, int]:
    """Those that are quantized, with their sizes. Embeddings, the head, routers, norms and biases are not."""
    return {
        name.format(expert): weight.size // weight.copies
        for name, weight in family.weights().items()
        if weight.adaptable
        for expert in range(weight.copies)
    }


def quantized(tensors: Iterable[tuple[str, Tensor]], family: Family) -> Iterator[tuple[str, Tensor]]:
    """Each of those matrices is followed by its scales."""
    for name, tensor in tensors:
        if name in matrices(family):
            values, scales = _quantize(tensor)
            yield name, values
            yield name + SCALE, scales
        else:
            yield name, tensor


def rounded(tensors: Iterable[tuple[str, Tensor]], family: Family) -> Iterator[tuple[str, Tensor]]:
    """The same numbers in fp32, for an engine without FP8 kernels."""
    for name, tensor in tensors:
        if name in matrices(family):
            values, scales = _quantize(tensor)
            yield name, values.float() * scales
        else:
            yield name, tensor


def _quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
    return (matrix / scales).to(torch.float8_e4m3fn), scales
