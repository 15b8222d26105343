"""What a pass over micro-batches allocates on a GPU, added up from the blocks' footprints.

A size is in bytes for each token of the micro-batch, unless it says otherwise.
"""

from dataclasses import replace
from typing import NamedTuple

from rlmega.models.blocks import Block, Experts, Footprint, Pass
from rlmega.plan.model import Batches, LayerKind, ModelPlan


class _Layer(NamedTuple):
    kept: float  # for the backward pass
    recomputed: float  # the most that selective recomputation adds to that
    scratch: float  # what exists at once while the layer runs without gradients, and likewise their gradients


class Activations:
    def __init__(self, model: ModelPlan, batches: Batches) -> None:
        self._model = model
        self._batches = batches
        self._width = model.job.width
        self._hidden = model.family.hf.hidden_size * self._width
        tp = model.parallel.tp
        settings = model.settings
        selective = settings.get("recompute_granularity") == "selective"
        self._pass = Pass(
            self._width,
            tp,
            etp=model.parallel.etp or tp,
            cp=model.parallel.cp,
            own_tokens=1 / tp if settings["sequence_parallel"] else 1,
            key_copies=batches.keys,
            recomputed=settings.get("recompute_modules", ["core_attn"]) if selective else [],
        )
        self._stream = self._hidden * self._pass.own_tokens
        sizes = list(map(self._layer, model.layer_kinds))
        self._layers = [sizes[kind] for kind in model.kind_of_layer]
        tower = self._footprint(model.family.tower, ()) if model.family.tower else Footprint(0, 0)
        self._tower_kept = batches.prompts * tower.kept * model.tower_trains  # as if prompts were all image
        self._scratch = max(batches.prompts * tower.scratch, *(layer.scratch for layer in sizes))

    def forward(self) -> float:
        """Bytes at the peak of a pass without gradients."""
        return self._batches.tokens * (self._scratch + 2 * self._hidden)

    def kept(self, stage: int) -> float:
        """Bytes that autograd holds at the peak of an update."""
        model = self._model
        tokens = self._batches.tokens
        number = self._batches.number
        pp = model.parallel.pp
        vpp = model.parallel.vpp
        # Megatron's schedules run this many chunks forward before the first goes backward.
        flying = min(2 * (pp - stage - 1) + (vpp - 1) * pp + 1, number * vpp) if vpp else min(pp - stage, number)
        kept, again = zip(*map(self._chunk, model.stages[stage]), strict=True)
        # The last norm's input, and the targets' gradient, or the value head's input in fp32.
        head = self._stream + self._hidden * (4 / self._width if model.scores else 1) if stage == pp - 1 else 0
        # Only a rank's first chunk has the tower, and an interleaved schedule has up to 2 x PP of those in flight.
        tower = self._tower_kept * min(flying, number, 2 * pp) * (stage == 0)
        return tokens * (flying * max(kept) + tower + max(head, *again))

    def scratch(self, stage: int) -> float:
        """Bytes that an update needs beside those: gradients on their way down, and the head's block of logits."""
        from rlmega.kernels.logprobs import ONE_PASS_BYTES  # with torch, which a launch's first checks do without

        model = self._model
        tokens = self._batches.tokens
        first = stage == 0
        last = stage == model.parallel.pp - 1
        logits = min(ONE_PASS_BYTES, tokens * model.vocabulary_rows * self._width) if last and not model.scores else 0
        # The embedding's gradient is whole before it is added to the buffer, and so are a stack of experts'.
        gradient = model.vocabulary_rows * self._hidden if first or logits else 0
        stack = max(block.unfused_gradient_values() for block in model.family.kinds)
        gradient = max(gradient, stack * self._width // model.expert_ranks)
        return self.forward() + logits + (0 if model.lora else gradient)

    def _chunk(self, numbers: range) -> tuple[float, float]:
        """What a chunk keeps, and the most that its backward pass computes again at one time."""
        settings = self._model.settings
        layers = self._layers[numbers.start : numbers.stop]
        kept = [layer.kept for layer in layers]
        if settings.get("recompute_granularity") != "full":
            return sum(kept), max((layer.recomputed for layer in layers), default=0)
        size = settings["recompute_num_layers"]
        stream = self._stream  # the input of what is computed again, which is kept anyway
        if settings["recompute_method"] == "block":  # the first layers, each by itself; the rest are freed by then
            rest = sum(kept[size:])
            return len(kept[:size]) * stream + rest, max(max(kept[:size], default=0) - stream - rest, 0)
        blocks = [sum(kept[start : start + size]) for start in range(0, len(kept), size)]
        return len(blocks) * stream, max(blocks, default=stream) - stream

    def _layer(self, kind: LayerKind) -> _Layer:
        footprints = []
        for block in kind.blocks:
            weights = block.weights() if kind.adapted else ()
            adapted = tuple(weight.module for weight in weights if weight.module in kind.adapted)
            footprints.append(self._footprint(block, adapted))
        routes = sum(block.per_token for block in kind.blocks if isinstance(block, Experts))
        passed = sum(routes if "{}" in module else 1 for module in kind.adapted)  # adapters, by a token
        kept = sum(footprint.kept for footprint in footprints) + self._model.lora * passed * self._width
        parts = [part for footprint in footprints for part in footprint.parts.items()]
        again = freed = 0.0
        for name, size in reversed(parts):  # as the backward pass meets them
            if name in self._pass.recomputed:
                again = max(again, size - freed)
            else:
                kept += size
                freed += size
        return _Layer(kept, again, max(footprint.scratch for footprint in footprints) + 2 * self._hidden)

    def _footprint(self, block: Block, adapted: tuple[str, ...]) -> Footprint:
        return block.footprint(replace(self._pass, adapted=adapted if self._model.lora else None))
