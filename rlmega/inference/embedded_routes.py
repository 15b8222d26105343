"""Notes the experts that a transformers model chooses."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmega.models.blocks import Routing


class RouteRecorder:
    def __init__(self, model: torch.nn.Module, routing: Routing) -> None:
        self._dtype = routing.dtype
        self._chosen: dict[str, Tensor] = {}  # in the layers' order
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(functools.partial(self._note, name))

    def latest(self, sequences: int) -> np.ndarray:
        """[sequences, tokens, layers, top k], of the latest pass."""
        routes = torch.stack(list(self._chosen.values()), dim=1).sort().values.unflatten(0, (sequences, -1))
        return routes.cpu().numpy().astype(self._dtype)

    def _note(self, name: str, _module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        _hidden, chosen, _weights = arguments
        self._chosen[name] = chosen
