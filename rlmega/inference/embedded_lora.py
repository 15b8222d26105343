"""LoRA's adapters on a transformers model."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmega.inference.adapters import Served
from rlmega.models.families import Family
from rlmega.models.pairs import DOWN, UP


def attach_adapters(model: torch.nn.Module, family: Family, served: Served) -> dict[str, Tensor]:
    """Returns their matrices, under the names that the weight sync gives them."""
    linears = {family.own_name(name): module for name, module in model.named_modules()}
    matrices: dict[str, Tensor] = {}
    for projection in served.projections:
        linear = linears[projection]
        assert isinstance(linear, torch.nn.Linear)
        down = linear.weight.new_zeros(served.rank, linear.in_features)
        up = linear.weight.new_zeros(linear.out_features, served.rank)
        linear.register_forward_hook(functools.partial(_add_change, down, up, served.scale))
        matrices |= {projection + DOWN: down, projection + UP: up}
    return matrices


def _add_change(
    down: Tensor, up: Tensor, scale: float, _linear: object, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    return torch.add(output, F.linear(F.linear(inputs[0], down), up), alpha=scale)
