"""One engine for every role. The critic and the reward model have another head; only actor and critic train."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rlmega.batch.batch import Batch
from rlmega.batch.microbatch import bundle, fit, spread
from rlmega.batch.pack import Pack, pack
from rlmega.config.checks import microbatch_capacity, require
from rlmega.config.schema import RoleConfig
from rlmega.kernels.attention import Runs
from rlmega.megatron import state
from rlmega.megatron.gpt import build_chunks, transformer_config
from rlmega.megatron.layers import TokenLayout
from rlmega.megatron.lora import Adapters
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.offload import OffloadBuffer
from rlmega.megatron.optimizer import Optimizer
from rlmega.megatron.rope import Rotary
from rlmega.megatron.tower import ImageBatch, ImageEncoder
from rlmega.megatron.weights import Weights
from rlmega.models.bridge import TOWER
from rlmega.models.checkpoint.adapted import saved_projections
from rlmega.models.checkpoint.manifest import SHARDS, read_lora
from rlmega.models.checkpoint.shards import Reader
from rlmega.models.source import ModelSource
from rlmega.runs.writer import Snapshot

# From a head's outputs at some slots, and those slots, to their share of the update's loss.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class UpdateResult:
    outputs: Tensor  # as from `forward`, taken before the step; zero outside the chosen samples' slots
    grad_norm: float  # before clipping; if it is not finite, the step was skipped
    tokens: int  # that this replica really ran
    flops: float  # likewise, forward and backward


@dataclass
class Saved:
    """One model's part of a training checkpoint."""

    folder: Path
    updates: int  # optimizer steps taken


@dataclass
class _MicroBatch:
    ids: Tensor
    layout: TokenLayout
    rows: Tensor
    labels: Tensor
    slots: Tensor
    images: ImageBatch | None  # on the first stage of a model that has a tower


class Engine:
    """Each method brings back to the device what it needs. All ranks must call the same methods together."""

    def __init__(
        self,
        kind: Literal["actor", "critic", "reference", "reward"],
        source: ModelSource,
        role: RoleConfig,
        mesh: Mesh,
        dtype: torch.dtype,
        saved: Saved | None = None,
    ) -> None:
        self.kind = kind
        self.source = source
        self.role = role
        self.mesh = mesh
        self.dtype = dtype
        self.updates = saved.updates if saved else 0
        trains = kind in ("actor", "critic")
        scores = kind in ("critic", "reward")
        projections = source.lora_projections(kind, role) if trains else set()
        reader = Reader(saved.folder / SHARDS) if saved else None
        if saved and reader:
            rank = record.rank if (record := read_lora(saved.folder)) else 0
            require(
                (rank, saved_projections(reader)) == (role.lora.rank, projections),
                f"{saved.folder} was trained with {kind}.lora.rank={rank}, and a run cannot change its rank or its "
                "targets. Give that checkpoint as model.path, with another trainer.output_dir.",
            )
        config = transformer_config(source.family, mesh.parallel, role, dtype)
        self.chunks = build_chunks(config, source.family, critic=scores)
        self._weights = Weights(self.chunks, source, critic=scores)
        if projections or not reader:
            self._load_source()
        self._adapters = None
        self._lora = None
        if projections:
            self._adapters = Adapters(self.chunks, self._weights.bridge, projections, role.lora, mesh.seed)
            self._lora = source.as_base(role.lora.rank, role.lora.alpha)
        self._encoder = None
        tower = self.chunks[0].visual
        if (tower) is not None:
            self._encoder = ImageEncoder(self.chunks[0], source.image_processor, mesh.device)
            tower.requires_grad_(not (role.freeze_vision_tower or projections))
        adapted = any(name.startswith(TOWER) for name in projections)
        self._tower_trains = adapted if projections else trains and not role.freeze_vision_tower
        if reader:
            state.load_weights(self.chunks, reader)
        self._rotary = Rotary(source.family, mesh.device)
        self.optimizer = optimizer = Optimizer(self.chunks, role) if trains else None
        if optimizer and reader:
            state.load_optimizer(self.chunks, optimizer.megatron, reader, self.updates)

        parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        self._frozen = OffloadBuffer(
            lambda: (p for p in parameters if not p.requires_grad)
        )  # copied to the host only once
        self._parameters = OffloadBuffer(lambda: (p for p in parameters if p.requires_grad))
        self._gradients = OffloadBuffer(optimizer.gradients if optimizer else list, keep=False)
        self._state = OffloadBuffer(optimizer.state if optimizer else list)

    @torch.no_grad()
    def forward(self, shard: Batch, temperature: float = 1.0) -> Tensor:
        """[2, slots] log-probs and entropies, or the critic's [1, slots] values, on every rank of the replica."""
        self._restore_weights()
        # The update's own micro-batches, unless it skips samples, so that its first log-probs round as these do.
        packs = [item for chosen in shard.updates for item in self._packs(shard, chosen)]
        return self._run(packs, shard.size, temperature, None)

    def update(
        self,
        shard: Batch,
        chosen: Sequence[int],
        loss: Loss,
        lr: float,
        temperature: float = 1.0,
        review: Callable[[Tensor], None] = lambda outputs: None,
    ) -> UpdateResult:
        """One optimizer step on the sum of `loss` over the `chosen` samples of all replicas.

        `review` sees the outputs before the step. If it raises, on every rank, the weights stay as they were.
        """
        assert self.optimizer, "the reference does not train"
        packs, outputs = self._backward(shard, chosen, loss, temperature)
        review(outputs)
        tokens = sum(item.tokens for item in packs)
        targets = sum(shard.lengths[index] for index in chosen)
        cost = self.source.family.flops()
        pairs = sum(item.pairs for item in packs)
        flops = 3 * cost.of(tokens, pairs, targets)
        if self._adapters:  # frozen weights get no gradient, and the adapters' own work is not counted
            flops -= cost.of(tokens, 0, targets)
        encoded = sum(sum({image.png: image.tokens for image in item.images}.values()) for item in packs)
        flops += encoded * cost.per_image_token * (1 + self._tower_trains * (1 if self._adapters else 2))
        grad_norm = self.optimizer.step(lr)
        self.updates += math.isfinite(grad_norm)
        return UpdateResult(outputs, grad_norm, tokens, flops)

    def gradient_norm(self, shard: Batch, chosen: Sequence[int], loss: Loss) -> float:
        """That of an update which is not taken."""
        assert self.optimizer, "the reference does not train"
        self._backward(shard, chosen, loss, 1.0)
        return self.optimizer.gradient_norm()

    @torch.no_grad()
    def largest_weight(self) -> float:
        """The largest magnitude among the trained weights of all ranks; infinite if one is not finite."""
        self._parameters.restore()
        extremes = [torch.zeros((), device=self.mesh.device)]
        for chunk in self.chunks:
            for parameter in chunk.parameters():
                if parameter.requires_grad and parameter.numel():
                    extremes += parameter.aminmax()
        largest = float(torch.stack(extremes).abs().max())
        return max(self.mesh.world.gather(math.inf if math.isnan(largest) else largest))

    def snapshot(self) -> Snapshot:
        """A copy, on the host, of this rank's share of the trained weights and the optimizer's state."""
        assert self.optimizer, "the reference does not change"
        self._parameters.restore()
        self._state.restore()
        return Snapshot(state.snapshot(self.chunks, self.optimizer.megatron, self.updates), self.source, self._lora)

    def hf_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole model under its checkpoint names, a tensor at a time, with any adapters merged in."""
        self._restore_weights()
        return self._weights.export(self._adapters.merge if self._adapters else None)

    def without_adapters(self) -> "Engine":
        """The model that LoRA started from, as a reference that shares this one's weights."""
        assert self._adapters, "without LoRA the weights themselves change"
        return _Base(self, self._adapters)

    def offload_optimizer(self) -> None:
        self._gradients.offload()
        self._state.offload()

    def offload(self) -> None:
        self.offload_optimizer()
        self._parameters.offload()
        self._frozen.offload()

    def _backward(
        self, shard: Batch, chosen: Sequence[int], loss: Loss, temperature: float
    ) -> tuple[list[Pack], Tensor]:
        assert self.optimizer
        self._frozen.restore()
        for stash in (self._parameters, self._gradients, self._state):
            stash.restore()
            stash.changed = True
        packs = self._packs(shard, chosen)
        self.optimizer.zero_grad()
        return packs, self._run(packs, shard.size, temperature, loss)

    def _restore_weights(self) -> None:
        self._frozen.restore()
        self._parameters.restore()

    def _load_source(self) -> None:
        source = self.source
        if source.saved and not source.lora:
            new_head = self.kind == "critic" and not source.saved_weights.is_critic
            state.load_weights(self.chunks, source.saved_weights.reader, skip="output_layer." if new_head else None)
        else:
            self._weights.load()

    def _packs(self, shard: Batch, chosen: Sequence[int]) -> list[Pack]:
        mesh = self.mesh
        parallel = self.mesh.parallel
        capacity = microbatch_capacity(self.role.tokens_per_microbatch, parallel.tp, parallel.cp)
        bundles = bundle(shard.samples, chosen, capacity, self.role.share_prompts)
        count = int(mesh.largest(torch.tensor(len(fit(bundles, capacity)) or 1, device=mesh.device)))
        if parallel.vpp:  # the interleaved schedule runs micro-batches in rounds of PP
            count += -count % parallel.pp
        return [
            pack(shard.samples, shard.first_slots, batch, parallel.cp, mesh.cp_rank, align=parallel.tp)
            for batch in spread(bundles, capacity, count)
        ]

    def _upload(self, item: Pack, last: bool) -> _MicroBatch:
        device = self.mesh.device
        ids, positions, rows, labels, slots = (
            torch.from_numpy(array).to(device)
            for array in (item.ids, item.positions, item.rows, item.labels, item.slots)
        )
        key_index = None if item.key_index is None else torch.from_numpy(item.key_index)
        runs = Runs.on(device, item.query_lengths, item.key_lengths, key_index)
        images = self._encoder.prepare(item, last) if self._encoder else None
        return _MicroBatch(ids[None], TokenLayout(runs, *self._rotary(positions)), rows, labels, slots, images)

    def _run(self, packs: Sequence[Pack], size: int, temperature: float, loss: Loss | None) -> Tensor:
        outputs = torch.zeros(1 if self.kind in ("critic", "reward") else 2, size, device=self.mesh.device)

        def forward_step(batches: Iterator[_MicroBatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            batch = next(batches)

            def finish(hidden: Tensor) -> tuple[Tensor, int, dict[str, Any]]:
                last = self.chunks[-1]
                inputs = (hidden, batch.rows, batch.labels, temperature)
                if loss:
                    results, total = last.head_and_loss(*inputs, lambda part, span: loss(part, batch.slots[span]))
                else:
                    results = last.head(*inputs)
                    total = outputs.new_zeros(())
                outputs[:, batch.slots] = results
                return total, 0, {}

            embeddings = None
            first = self.chunks[0]
            if self._encoder and batch.images and getattr(model, "module", model) is first:
                embeddings = self._encoder.insert(first.embedding(batch.ids, None), batch.images, self._tower_trains)
            return model(batch.ids, None, None, embeddings, packed_seq_params=batch.layout), finish

        # Uploading first keeps the host from waiting on a copy between micro-batches.
        batches = [self._upload(item, last=item is packs[-1]) for item in packs]
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.optimizer.models if self.optimizer else self.chunks,
            num_microbatches=len(batches),
            seq_length=self.role.tokens_per_microbatch,  # only a hint: stages exchange their real shapes
            micro_batch_size=1,
            forward_only=loss is None,
        )
        return self.mesh.assemble(outputs)


class _Base(Engine):
    """Has only what a reference is asked for."""

    def __init__(self, actor: Engine, adapters: Adapters) -> None:
        self.kind = "reference"
        self._actor = actor
        self._off = adapters.off

    def forward(self, shard: Batch, temperature: float = 1.0) -> Tensor:
        with self._off():
            return self._actor.forward(shard, temperature)

    def offload(self) -> None:
        """The weights are the actor's, which runs next."""
