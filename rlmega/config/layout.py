"""Whether a parallel layout can run a model on a number of ranks, decided before any process group starts."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from rlmega.config.schema import ParallelConfig
from rlmega.errors import InputError


@dataclass(frozen=True)
class Divisible:
    """The sizes of a model that a layout has to divide."""

    layers: int
    heads: int
    kv_heads: int
    ffn: int


def check_layout(parallel: ParallelConfig, ranks: int, models: Sequence[Divisible] = ()) -> None:
    """With no models, checks only what the number of ranks decides."""
    if problem := _problem(parallel, ranks, models):
        fixes = "; or ".join(_changes(parallel, other) for other in _nearest(parallel, ranks, models))
        raise InputError(f"{problem} On {ranks} rank(s), try {fixes}.")


def check_engines(rollout_tp: int, ranks_per_node: int, model: Divisible) -> None:
    def works(tp: int) -> bool:
        # SGLang replicates KV heads when there are more ranks than heads.
        kv_fits = model.kv_heads % tp == 0 or tp % model.kv_heads == 0
        return kv_fits and all(size % tp == 0 for size in (ranks_per_node, model.heads, model.ffn))

    if not works(rollout_tp):
        raise InputError(
            f"rollout.tp={rollout_tp} must divide the {ranks_per_node} rank(s) of a node and the model's "
            f"{model.heads} attention heads ({model.kv_heads} KV heads). "
            f"These work: {', '.join(str(tp) for tp in _divisors(ranks_per_node) if works(tp))}."
        )


def _problem(layout: ParallelConfig, ranks: int, models: Sequence[Divisible]) -> str | None:
    replica = layout.tp * layout.pp * layout.cp
    if ranks % replica:
        return f"parallel.tp x pp x cp is {replica}, so the job needs a multiple of {replica} ranks."
    if layout.vpp and layout.pp == 1:
        return "parallel.vpp interleaves pipeline stages, so it needs parallel.pp of 2 or more."
    stages = layout.pp * (layout.vpp or 1)
    for model in models:
        for size, what in ((model.heads, "attention heads"), (model.kv_heads, "KV heads"), (model.ffn, "MLP units")):
            if size % layout.tp:
                return f"parallel.tp={layout.tp} does not divide the model's {size} {what}."
        if model.layers % stages:
            return f"The model's {model.layers} layers do not split evenly over {stages} pipeline stages."
    return None


def _nearest(wanted: ParallelConfig, ranks: int, models: Sequence[Divisible]) -> list[ParallelConfig]:
    def distance(layout: ParallelConfig) -> float:
        pairs = zip(asdict(wanted).values(), asdict(layout).values(), strict=True)
        return sum(1 + abs(math.log2((a or 1) / (b or 1))) for a, b in pairs if a != b)

    sizes = _divisors(ranks)
    layouts = (
        ParallelConfig(tp=tp, pp=pp, vpp=vpp, cp=cp)
        for tp, pp, cp, vpp in itertools.product(sizes, sizes, sizes, dict.fromkeys([wanted.vpp, None]))
    )
    return sorted((layout for layout in layouts if not _problem(layout, ranks, models)), key=distance)[:3]


def _changes(old: ParallelConfig, new: ParallelConfig) -> str:
    return " ".join(f"parallel.{k}={v or 'null'}" for k, v in asdict(new).items() if v != getattr(old, k))


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
