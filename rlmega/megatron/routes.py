"""Routing replay: brings the engine's choice of experts to each router."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlmega.batch.pack import Pack
from rlmega.batch.routes import packed_routes
from rlmega.batch.sample import Sample
from rlmega.megatron.gpt import Chunk
from rlmega.megatron.layout import Routes
from rlmega.megatron.mesh import Mesh
from rlmega.models.families import Family


class RouteReplay:
    """Routes travel with their micro-batch, so neither a pipeline's order nor recomputation can mix them up."""

    def __init__(self, chunks: Sequence[Chunk], family: Family, mesh: Mesh) -> None:
        self._mesh = mesh
        self._tp = chunks[0].pg_collection.tp
        self._layers: list[int] = []  # this rank's, counted among those with experts
        for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
            number = layer.layer_number - 1
            if family.routing and number in family.routing.layers:
                hook = functools.partial(_hand_over, len(self._layers), family.routing.experts)
                layer.register_forward_pre_hook(hook, with_kwargs=True)
                self._layers.append(family.routing.layers.index(number))

    def of(self, item: Pack, samples: Sequence[Sample]) -> Routes | None:
        """For the tokens that this rank's routers see, under sequence parallelism."""
        size = len(item.ids) // self._tp.size()
        start = self._mesh.cp_rank * len(item.ids) + self._tp.rank() * size
        found = packed_routes(item, samples, self._layers, range(start, start + size))
        return Routes(*(torch.from_numpy(each).to(self._mesh.device) for each in found)) if found else None


def _hand_over(place: int, experts: int, _layer: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """As Megatron's padding mask, the one argument that reaches a router under every kind of recomputation."""
    routes = options["packed_seq_params"].routes
    if routes is None:
        return arguments, options
    chosen: Tensor = routes.given.new_zeros(len(routes.given), experts)
    chosen.scatter_(1, routes.experts[:, place].long(), True)
    return arguments, options | {"padding_mask": (chosen & routes.given[:, None])[None]}
