"""A model's first layers as a model of their own, for when one process cannot hold it all."""

import copy
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from torch import Tensor

from rlmega.config.schema import ParallelConfig, RoleConfig
from rlmega.models.source import ModelSource
from rlmega.plan import parameters

_FEW = 4  # layers
_PER_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")  # lists in a config
_BYTES = 8  # a parameter: on the device its weight and gradient in fp32, and on the host two gradients to compare
_SHARE = 0.5  # of the free memory. The rest is for activations and the other ranks


class CutSource(ModelSource):
    """It reads every tensor by name from the whole model, whatever form that is in."""

    def __init__(self, whole: ModelSource, layers: int) -> None:
        vars(self).update(vars(whole))
        self._whole = whole
        self.saved = None
        self.tensors = whole.tensors
        self.hf = copy.deepcopy(whole.hf)
        text = self.hf if whole.family.hf is whole.hf else self.hf.text_config
        text.num_hidden_layers = layers
        for name in _PER_LAYER:
            if vars(text).get(name):
                setattr(text, name, getattr(text, name)[:layers])
        self.family = type(whole.family)(self.hf)

    def read(self, name: str) -> Tensor:
        return self._whole.read(name)

    def weight_files(self) -> list[Path]:
        return self._whole.weight_files()

    def carried_tensors(self) -> set[str]:
        return set()

    def lora_projections(self, name: str, role: RoleConfig) -> set[str]:
        kept = self.family.weights()
        return {each for each in self._whole.lora_projections(name, role) if f"{each}.weight" in kept}


def cut(source: ModelSource, layers: int) -> ModelSource:
    return source if layers >= len(source.family.layers) else CutSource(source, layers)


def cut_layout(parallel: ParallelConfig) -> ParallelConfig:
    """The same stages with even shares of the layers. An end that the job leaves without layers stays so."""
    return replace(
        parallel,
        first_stage_layers=0 if parallel.first_stage_layers == 0 else None,
        last_stage_layers=0 if parallel.last_stage_layers == 0 else None,
    )


def fewest_layers(source: ModelSource, parallel: ParallelConfig, role: RoleConfig) -> int:
    """That hold every kind of block and an adapter, take all that a tower feeds, and fill each pipeline stage."""
    family = source.family
    first_of_kind = [next(n for n, layer in enumerate(family.layers, 1) if kind in layer) for kind in family.kinds]
    fed = family.tower.feeds if family.tower else 0
    adapted = [name.split(".") for name in family.adapted("actor", role.lora)] if role.lora.rank else []
    first_adapted = min((int(parts[2]) + 1 if parts[1] == "layers" else 0 for parts in adapted), default=0)
    return min(rounded_up(max(*first_of_kind, fed, first_adapted), parallel, role), len(family.layers))


def rounded_up(layers: int, parallel: ParallelConfig, role: RoleConfig) -> int:
    """To what the stages can share. Each needs a multiple of the layers that are recomputed together."""
    stages = parallel.pp * (parallel.vpp or 1) - [parallel.first_stage_layers, parallel.last_stage_layers].count(0)
    unit = stages * role.transformer_overrides.get("recompute_num_layers", 1)
    return layers + -layers % unit


def choose_cut(
    source: ModelSource, parallel: ParallelConfig, role: RoleConfig, device: torch.device, wanted: int | None
) -> tuple[int, torch.device] | None:
    """The layers to compare, and where transformers runs them. None if not even the fewest fit this process."""
    fewest = fewest_layers(source, parallel, role)
    few = max(fewest, rounded_up(wanted or _FEW, parallel, role))
    counts = [few] if wanted else [len(source.family.layers), few, fewest]
    choices = [*((count, device) for count in counts), (counts[-1], torch.device("cpu"))]
    return next((choice for choice in choices if _fits(cut(source, choice[0]), choice[1])), None)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def _fits(source: ModelSource, device: torch.device) -> bool:
    size = _BYTES * parameters.total(source.family)
    host = _SHARE * free_memory(torch.device("cpu"))
    if device.type == "cpu":
        return 2 * size <= host
    return size <= min(host, _SHARE * free_memory(device))
