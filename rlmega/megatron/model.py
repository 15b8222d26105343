"""A model on Megatron: `forward` and `update` over a batch, given a head and a loss. It does not know its role."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rlmega.batch.batch import Batch
from rlmega.batch.microbatch import bundle, fit, spread
from rlmega.batch.outputs import HEADS, TEACHER_KL, Outputs
from rlmega.batch.pack import Pack, pack
from rlmega.config.checks import microbatch_capacity
from rlmega.config.schema import RoleConfig
from rlmega.kernels.upload import upload
from rlmega.megatron import state
from rlmega.megatron.flops import update_flops
from rlmega.megatron.head import Sets, Targets
from rlmega.megatron.layout import Layouts, TokenLayout
from rlmega.megatron.loading import Saved, carried_pieces, load
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.offload import Residency
from rlmega.megatron.routes import RouteReplay
from rlmega.megatron.teacher import Divergence, TeacherStates
from rlmega.megatron.tower import ImageBatch, ImageEncoder
from rlmega.models.checkpoint.manifest import LoraRecord
from rlmega.models.checkpoint.shards import Piece
from rlmega.models.source import ModelSource

# From a head's outputs at some slots, and those slots, to their share of the update's loss, if they have one.
SummedLoss = Callable[[Outputs, Tensor], Tensor | None]


@dataclass
class UpdateResult:
    grad_norm: float  # before clipping; if it is not finite, the step was skipped
    tokens: int  # that this replica really ran
    flops: float  # likewise, forward and backward


@dataclass
class WeightSize:
    """Of the trained weights of all ranks. Infinite if one is not finite."""

    largest: float  # magnitude
    norm: float  # in which a weight counts on each rank that holds it


@dataclass
class Snapshot:
    """A rank's share of a model, on the host."""

    pieces: list[Piece]
    source: ModelSource  # what the model started from
    lora: LoraRecord | None  # if the pieces are adapters to that


@dataclass
class _MicroBatch:
    ids: Tensor
    layout: TokenLayout
    targets: Targets
    slots: Tensor
    images: ImageBatch | None  # on the first stage of a model that has a tower


class Model:
    """Each method brings back to the device what it needs. All ranks must call the same methods together."""

    def __init__(
        self,
        name: str,
        source: ModelSource,
        role: RoleConfig,
        mesh: Mesh,
        dtype: torch.dtype,
        *,
        head: str = "logprobs",
        trains: bool = True,
        saved: Saved | None = None,
    ) -> None:
        """`name` is for messages and files, and `role` holds the settings."""
        self.name = name
        self.source = source
        self.role = role
        self.mesh = mesh
        self.dtype = dtype
        self.head = head
        self.updates = saved.updates if saved else 0

        self._loaded = load(name, source, role, mesh, dtype, head == "values", trains, saved)
        self.chunks = self._loaded.chunks
        self.optimizer = self._loaded.optimizer
        self.residency = Residency(self.chunks, self.optimizer)
        self._lora = source.as_base(role.lora.rank, role.lora.alpha) if self._loaded.adapters else None
        self._layouts = Layouts(source.family, mesh)
        self._routes = RouteReplay(self.chunks, source.family, mesh)
        self._encoder = None
        if source.family.tower and self.chunks[0].pre_process:
            self._encoder = ImageEncoder(self.chunks[0], source.family.tower, source.image_processor, mesh.device)
        # Read now, since the model's folder need not last as long as the run.
        self._carried = carried_pieces(source) if trains and not self._lora and mesh.world.rank == 0 else []

    @property
    def capacity(self) -> int:
        """The tokens that a micro-batch holds, over all CP ranks."""
        parallel = self.mesh.parallel
        return microbatch_capacity(self.role.tokens_per_microbatch, parallel.tp, parallel.cp)

    @torch.no_grad()
    def forward(
        self,
        batch: Batch,
        temperature: float = 1.0,
        adapters: bool = True,
        as_drawn: bool = False,
        chosen: Sequence[int] | None = None,
        divergence: Divergence | None = None,
    ) -> Outputs:
        """The head's outputs at every slot, on every rank of the replica. Without `adapters`, those of LoRA's base.

        `as_drawn` follows the samples' sampling sets and routes, as the policy that drew them should. With `chosen`,
        only those samples run.
        """
        self.residency.restore_weights()
        # The update's own micro-batches, unless it skips samples, so that its first log-probs round as these do.
        parts = batch.updates if chosen is None else [chosen]
        packs = [item for part in parts for item in self._packs(batch, part, as_drawn)]
        own = self._loaded.adapters
        with own.off() if own and not adapters else contextlib.nullcontext():
            return self._run(packs, batch, temperature, None, as_drawn, divergence)

    @torch.no_grad()
    def teach(self, batch: Batch, chosen: Sequence[int], student: "Model") -> TeacherStates | None:
        """What that student's KL to this model needs, at the `chosen` samples. None before the last stage."""
        self.residency.restore_weights()
        last = self.chunks[-1]
        states = None
        if last.post_process:
            rows = len(student.chunks[-1].head_weight())
            states = TeacherStates(last.head_weight(), rows, batch.size, batch.tokens_of(chosen))

        def keep(hidden: Tensor, microbatch: _MicroBatch) -> Tensor:
            assert states
            states.keep(microbatch.slots, last.at_targets(hidden, microbatch.targets.rows))
            return hidden.new_zeros((), dtype=torch.float32)

        self._schedule(self._packs(batch, chosen, False), batch, False, keep, forward_only=True)
        return states

    def update(
        self,
        batch: Batch,
        chosen: Sequence[int],
        loss: SummedLoss,
        lr: float,
        temperature: float = 1.0,
        review: Callable[[Outputs], None] = lambda outputs: None,
        as_drawn: bool = False,
        divergence: Divergence | None = None,
    ) -> UpdateResult:
        """One optimizer step on the sum of `loss` and the `divergence` over the `chosen` samples of all replicas.

        `review` sees the outputs before the step. If it raises, on every rank, the weights stay as they were.
        """
        assert self.optimizer
        packs, outputs = self._backward(batch, chosen, loss, temperature, as_drawn, divergence)
        review(outputs)
        grad_norm = self.optimizer.step(lr)
        self.updates += math.isfinite(grad_norm)

        targets = batch.tokens_of(chosen)
        cost = self.source.family.flops()
        flops = update_flops(cost, packs, targets, self._lora is not None, self._loaded.tower_trains)
        return UpdateResult(grad_norm, sum(item.tokens for item in packs), flops)

    def gradient_norm(self, batch: Batch, chosen: Sequence[int], loss: SummedLoss) -> float:
        """That of an update which is not taken."""
        assert self.optimizer
        self._backward(batch, chosen, loss, 1.0)
        return self.optimizer.gradient_norm()

    @torch.no_grad()
    def weight_size(self) -> WeightSize:
        self.residency.trained.restore()
        weights = [weight for chunk in self.chunks for weight in chunk.parameters() if weight.requires_grad]
        weights = [weight for weight in weights if weight.numel()]
        local = [float(torch.nn.utils.get_total_norm(weights, order)) for order in (math.inf, 2)]
        largest, norms = zip(*self.mesh.world.gather([math.inf if math.isnan(x) else x for x in local]), strict=True)
        return WeightSize(max(largest), math.hypot(*norms))

    def snapshot(self) -> Snapshot:
        """A copy of this rank's share of the trained weights and the optimizer's state."""
        assert self.optimizer
        self.residency.trained.restore()
        self.residency.optimizer_state.restore()
        return Snapshot(
            state.snapshot(self.chunks, self.optimizer, self.updates) + self._carried, self.source, self._lora
        )

    def hf_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole model under its checkpoint names, a tensor at a time, with any adapters merged in."""
        self.residency.restore_weights()
        adapters = self._loaded.adapters
        return self._loaded.weights.export(adapters.merge if adapters else None)

    def match_engine(self, served: Collection[str]) -> None:
        """The engine computes the adapters of those projections. The others are merged and rounded, here too."""
        if self._loaded.adapters:
            self._loaded.adapters.round_all_but(served)

    def engine_weights(self) -> Iterator[tuple[str, Tensor]]:
        """As `hf_weights`, but the adapters that the engine computes follow their base, under PEFT's names."""
        adapters = self._loaded.adapters
        if not adapters:
            return self.hf_weights()
        self.residency.restore_weights()
        return itertools.chain(self._loaded.weights.export(adapters.merge_if_rounded), adapters.unrounded_pairs())

    def _backward(
        self,
        batch: Batch,
        chosen: Sequence[int],
        loss: SummedLoss,
        temperature: float,
        as_drawn: bool = False,
        divergence: Divergence | None = None,
    ) -> tuple[list[Pack], Outputs]:
        assert self.optimizer
        self.residency.restore_for_update()
        packs = self._packs(batch, chosen, as_drawn)
        self.optimizer.zero_grad()
        return packs, self._run(packs, batch, temperature, loss, as_drawn, divergence)

    def _packs(self, batch: Batch, chosen: Sequence[int], as_drawn: bool) -> list[Pack]:
        """All replicas get the same number."""
        mesh = self.mesh
        parallel = mesh.parallel
        bundles = bundle(
            batch.sequences, batch.sequences_of(chosen), self.capacity, self.role.share_prompts, by_routes=as_drawn
        )
        needed = len(fit(bundles, self.capacity)) or 1
        count = int(mesh.largest(torch.tensor(needed, device=mesh.device)))
        if parallel.vpp:  # the interleaved schedule runs micro-batches in rounds of PP
            count += -count % parallel.pp
        return [
            pack(batch.sequences, batch.sequence_slots, microbatch, parallel.cp, mesh.cp_rank, align=parallel.tp)
            for microbatch in spread(bundles, self.capacity, count)
        ]

    def _upload(self, item: Pack, batch: Batch, as_drawn: bool, last: bool) -> _MicroBatch:
        def uploaded(array: Any) -> Tensor:
            return upload(array, self.mesh.device)

        sets = None
        if as_drawn and batch.sampling_sets and self.chunks[-1].post_process:
            own = batch.sampling_sets.at(item.slots)
            sets = Sets(uploaded(own.ids), uploaded(own.sizes), bool(own.sizes.all())) if len(own.ids) else None
        return _MicroBatch(
            ids=uploaded(item.ids)[None],
            layout=self._layouts.of(item, self._routes.of(item, batch.sequences) if as_drawn else None),
            targets=Targets(uploaded(item.rows), uploaded(item.labels), sets),
            slots=uploaded(item.slots),
            images=self._encoder.prepare(item, last) if self._encoder else None,
        )

    def _run(
        self,
        packs: Sequence[Pack],
        batch: Batch,
        temperature: float,
        loss: SummedLoss | None,
        as_drawn: bool,
        divergence: Divergence | None,
    ) -> Outputs:
        names = (*HEADS[self.head], TEACHER_KL) if divergence else HEADS[self.head]
        collected = torch.zeros(len(names), batch.size, device=self.mesh.device)
        last = self.chunks[-1]

        def head(hidden: Tensor, microbatch: _MicroBatch) -> Tensor:
            slots = microbatch.slots
            inputs = (
                hidden,
                replace(microbatch.targets, taught=divergence.at(slots) if divergence else None),
                temperature,
            )
            if loss is None:
                outputs = last.head(*inputs)
                total = hidden.new_zeros((), dtype=torch.float32)
            else:
                outputs, total = last.head_and_loss(*inputs, lambda outputs, span: loss(outputs, slots[span]))
            collected[:, slots] = torch.stack([outputs.tensors[name] for name in names])
            return total

        self._schedule(packs, batch, as_drawn, head, forward_only=loss is None)
        return Outputs(dict(zip(names, self.mesh.assemble(collected), strict=True)))

    def _schedule(
        self,
        packs: Sequence[Pack],
        batch: Batch,
        as_drawn: bool,
        head: Callable[[Tensor, _MicroBatch], Tensor],
        forward_only: bool,
    ) -> None:
        """On the last stage, `head` takes each micro-batch's hidden states to a scalar to call backward on."""

        def forward_step(microbatches: Iterator[_MicroBatch], chunk: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            microbatch = next(microbatches)
            embeddings = self._embed_images(chunk, microbatch)
            hidden = chunk(microbatch.ids, None, None, embeddings, packed_seq_params=microbatch.layout)
            return hidden, lambda hidden: (head(hidden, microbatch), 0, {})

        # Uploading first keeps the host from waiting on a copy between micro-batches.
        microbatches = [self._upload(item, batch, as_drawn, last=item is packs[-1]) for item in packs]
        if microbatches:
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(microbatches) for _ in self.chunks],
                model=self.optimizer.models if self.optimizer else self.chunks,
                num_microbatches=len(microbatches),
                seq_length=self.role.tokens_per_microbatch,  # only a hint: stages exchange their real shapes
                micro_batch_size=1,
                forward_only=forward_only,
            )

    def _embed_images(self, chunk: Any, microbatch: _MicroBatch) -> Tensor | None:
        """None leaves the embedding to Megatron."""
        first = self.chunks[0]
        if not (self._encoder and microbatch.images and getattr(chunk, "module", chunk) is first):
            return None
        return self._encoder.insert(first.embedding(microbatch.ids, None), microbatch.images, self._loaded.tower_trains)
