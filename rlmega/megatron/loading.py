"""Builds this rank's part of a model, and fills it from the model's source or from a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import torch

from rlmega.config.checks import require
from rlmega.config.schema import RoleConfig
from rlmega.megatron import state
from rlmega.megatron.gpt import Chunk, build_chunks, transformer_config
from rlmega.megatron.host_optimizer import HostOptimizer
from rlmega.megatron.lora import Adapters
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.optimizer import Optimizer
from rlmega.megatron.weights import Weights
from rlmega.models.bridge import TOWER
from rlmega.models.checkpoint.adapted import saved_projections
from rlmega.models.checkpoint.manifest import SHARDS, read_lora
from rlmega.models.checkpoint.shards import Piece, Reader
from rlmega.models.pairs import is_routed
from rlmega.models.source import ModelSource


@dataclass
class Saved:
    """One model's part of a training checkpoint."""

    folder: Path
    updates: int  # optimizer steps taken


@dataclass
class Loaded:
    chunks: list[Chunk]
    weights: Weights
    adapters: Adapters | None
    optimizer: Optimizer | None
    tower_trains: bool


def load(
    name: str,
    source: ModelSource,
    role: RoleConfig,
    mesh: Mesh,
    dtype: torch.dtype,
    value_head: bool,
    trains: bool,
    saved: Saved | None,
) -> Loaded:
    projections = source.lora_projections(name, role) if trains else set()
    reader = Reader(saved.folder / SHARDS) if saved else None
    if saved and reader:
        projections = _resumed_projections(name, saved, reader, role, projections)
    config = transformer_config(source.family, mesh.parallel, role, dtype)
    chunks = build_chunks(config, source.family, critic=value_head)
    weights = Weights(chunks, source, critic=value_head)
    if projections or not reader:  # a checkpoint of adapters holds no base
        _load_source(chunks, weights, source, value_head)

    adapters = (
        Adapters(chunks, source.family, weights.bridge, projections, role.lora, mesh.seed) if projections else None
    )
    tower_trains = trains and not role.freeze_vision_tower
    if projections:
        tower_trains = any(projection.startswith(TOWER) for projection in projections)
    if chunks[0].visual is not None:
        chunks[0].visual.requires_grad_(not (role.freeze_vision_tower or projections))

    if reader:
        state.load_weights(chunks, reader)
    optimizer = (HostOptimizer if role.offload_optimizer else Optimizer)(chunks, role) if trains else None
    if optimizer and reader and saved:
        state.load_optimizer(chunks, optimizer, reader, saved.updates)
    return Loaded(chunks, weights, adapters, optimizer, tower_trains)


def carried_pieces(source: ModelSource) -> list[Piece]:
    """The tensors that do not train, for a checkpoint."""
    tensors = {name: source.read(name) for name in sorted(source.carried_tensors())}
    return [Piece.whole(name, tuple(tensor.shape), (), tensor) for name, tensor in tensors.items()]


def _resumed_projections(name: str, saved: Saved, reader: Reader, role: RoleConfig, chosen: set[str]) -> set[str]:
    """Those of the checkpoint. In one from rlmega 0.1.0, the same settings left the routed experts frozen."""
    record = read_lora(saved.folder)
    rank = record.rank if record else 0
    found = saved_projections(reader)
    require(
        rank == role.lora.rank and found in (chosen, {each for each in chosen if not is_routed(each)}),
        f"{saved.folder} was trained with {name}.lora.rank={rank}, and a run cannot change its rank or its "
        "targets. Give that checkpoint as model.path, with another trainer.output_dir.",
    )
    return found


def _load_source(chunks: list[Chunk], weights: Weights, source: ModelSource, value_head: bool) -> None:
    if source.saved and not source.lora:
        new_head = value_head and not source.saved_weights.is_critic
        state.load_weights(chunks, source.saved_weights.reader, skip="output_layer." if new_head else None)
    else:
        weights.load()
