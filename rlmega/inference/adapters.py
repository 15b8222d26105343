"""Which of LoRA's adapters an engine computes beside the base weights. It gets the others merged."""

from typing import NamedTuple

from rlmega.config.schema import RoleConfig
from rlmega.models.pairs import DOWN, UP, is_routed
from rlmega.models.source import ModelSource


class Served(NamedTuple):
    projections: tuple[str, ...] = ()
    rank: int = 0
    scale: float = 1.0

    @property
    def tensors(self) -> set[str]:
        """The names under which the weight sync sends their pairs."""
        return {projection + end for projection in self.projections for end in (DOWN, UP)}


def served_adapters(source: ModelSource, actor: RoleConfig, backend: str) -> Served:
    chosen = source.lora_projections("actor", actor)
    if not chosen:
        return Served()
    if backend == "sglang":
        layers = enumerate(source.family.layers)
        blocks = [(number, block) for number, layer in layers for block in layer if block.adapts_in_sglang]
        chosen &= {f"model.layers.{number}.{weight.module}" for number, block in blocks for weight in block.weights()}
    projections = sorted(name for name in chosen if not is_routed(name))
    return Served(tuple(projections), actor.lora.rank, actor.lora.alpha / actor.lora.rank)
