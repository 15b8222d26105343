"""Finds the parts of an SGLang server's weights that a sync does not write.

The server calls these functions as custom weight loaders, on each of its ranks and under its own interpreter, so this
file imports nothing of rlmega.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = "RLMEGA_AUDIT"  # the variable that says where `report` writes
_SLICE = 2**24  # numbers that are looked at together


def erase(model: torch.nn.Module, _tensors: Any) -> None:
    with torch.inference_mode():
        for _, weight in _weights(model):
            weight.fill_(math.nan)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def report(model: torch.nn.Module, _tensors: Any) -> None:
    with torch.inference_mode():
        names = zero_erased(_weights(model))
    (Path(os.environ[FOLDER]) / f"{os.getpid()}.json").write_text(json.dumps(names))


def zero_erased(weights: Iterable[tuple[str, Tensor]]) -> list[str]:
    """The names of those that still hold NaN. It becomes 0, so that the engine can go on generating."""
    names = []
    for name, weight in weights:
        rows = max(_SLICE // weight[0].numel(), 1)
        erased = [part for part in weight.split(rows) if part.float().isnan().any()]
        for part in erased:
            part.copy_(part.float().nan_to_num())
        if erased:
            names.append(name)
    return names


def _weights(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A scalar, such as the scale of the KV cache, is the server's own."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dim() and parameter.numel():
            yield name, parameter.data
    for name, module in model.named_modules():
        for matrix, tensor in getattr(module, "adapter_matrices", {}).items():
            yield f"{name}.{matrix}", tensor
