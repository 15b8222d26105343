"""What a pass over micro-batches allocates on a GPU, tensor by tensor as models/ and kernels/ do it.

A size is in bytes for each token of the micro-batch, unless it says otherwise. Experts are taken to be evenly loaded.
"""

from typing import NamedTuple

from rlmega.plan.model import Batches, Model
from rlmega.plan.parameters import tower_projections


class _Layer(NamedTuple):
    kept: float  # for the backward pass
    recomputed: float  # the most that selective recomputation adds to that
    scratch: float  # what exists at once while the layer runs without gradients, and likewise their gradients


class Activations:
    def __init__(self, model: Model, batches: Batches) -> None:
        self._model, self._batches, self._width = model, batches, model.job.width
        self._family, self._tp = model.family, model.parallel.tp
        self._hidden = model.family.hf.hidden_size * self._width
        # Between the matrices, sequence parallelism leaves each TP rank its own share of the tokens.
        self._own = 1 / self._tp if model.settings["sequence_parallel"] else 1
        self._stream = self._hidden * self._own
        selective = model.settings.get("recompute_granularity") == "selective"
        self._dropped = model.settings.get("recompute_modules", ["core_attn"]) if selective else []
        sizes = {kind: self._layer(*kind) for kind in set(model.layer_kinds)}
        self._layers = [sizes[kind] for kind in model.layer_kinds]
        self._tower_kept, tower_scratch = self._tower()
        self._scratch = max(tower_scratch, *(layer.scratch for layer in sizes.values()))

    def forward(self) -> float:
        """Bytes at the peak of a pass without gradients."""
        return self._batches.tokens * (self._scratch + 2 * self._hidden)

    def kept(self, stage: int) -> float:
        """Bytes that autograd holds at the peak of an update."""
        model, tokens, number = self._model, self._batches.tokens, self._batches.number
        pp, vpp = model.parallel.pp, model.parallel.vpp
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

        model, tokens = self._model, self._batches.tokens
        first, last = stage == 0, stage == model.parallel.pp - 1
        logits = min(ONE_PASS_BYTES, tokens * model.vocabulary_rows * self._width) if last and not model.scores else 0
        # The embedding's gradient is whole before it is added to the buffer, and so are a stack of experts'.
        gradient = model.vocabulary_rows * self._hidden if first or logits else 0
        if experts := self._family.experts:
            gradient = max(gradient, 2 * experts.count * experts.width * self._hidden // model.expert_ranks)
        return self.forward() + logits + (0 if model.lora else gradient)

    def _chunk(self, numbers: range) -> tuple[float, float]:
        """What a chunk keeps, and the most that its backward pass computes again at one time."""
        settings, layers = self._model.settings, self._layers[numbers.start : numbers.stop]
        kept = [layer.kept for layer in layers]
        if settings.get("recompute_granularity") != "full":
            return sum(kept), max((layer.recomputed for layer in layers), default=0)
        size = settings["recompute_num_layers"]
        if settings["recompute_method"] == "block":  # the first layers, each by itself; the rest are freed by then
            rest = sum(kept[size:])
            return len(kept[:size]) * self._stream + rest, max(max(kept[:size], default=0) - rest, 0)
        blocks = [sum(kept[start : start + size]) for start in range(0, len(kept), size)]
        return len(blocks) * self._stream, max(blocks, default=0)

    def _layer(self, mixture: bool, adapted: tuple[str, ...]) -> _Layer:
        def learns(*prefixes: str) -> bool:
            """A frozen matrix needs no gradient, and so does not keep its input."""
            return not self._model.lora or any(name.startswith(prefixes) for name in adapted)

        hf, width, tp, stream = self._family.hf, self._width, self._tp, self._stream
        kept, parts, attention = self._attention(learns("o_"))
        kept += stream * (2 + learns("q_", "k_", "v_", "kv_a_"))  # both norms' inputs, and the first one's output
        kept += self._model.lora * len(adapted) * width
        if mixture and (experts := self._family.experts):
            shared, full = experts.shared_width / tp * width, not self._model.lora
            parts["shared_experts"] = shared * (2 + learns("down_")) + stream * experts.shared_gate
            rows = experts.per_token * (self._model.parallel.etp or tp) / tp
            units = experts.width / (self._model.parallel.etp or tp) * width
            # The router's input in fp32, and its scores three times in fp32 and twice as a mask.
            router = (4 * hf.hidden_size * full * (width < 4) + 14 * experts.count) / tp
            parts["moe"] = router + rows * (3 * units + (self._hidden + units) * full)
            kept += stream * bool("moe" in self._dropped or (shared and learns("gate_", "up_")) or width == 4)
            # A row is copied as it is permuted, sent and sorted, and likewise on its way back.
            scratch = rows * (4 * self._hidden + 5 * units) + 3 * shared
            if "moe" in self._dropped:
                parts["moe"] += parts.pop("shared_experts")
        else:
            units = hf.intermediate_size / tp * width
            parts["mlp"] = stream * learns("gate_", "up_") + units * (2 + learns("down_"))
            scratch = 3 * units
        again = freed = 0.0
        for name, size in reversed(parts.items()):  # as the backward pass meets them
            if name in self._dropped:
                again = max(again, size - freed)
            else:
                kept, freed = kept + size, freed + size
        return _Layer(kept, again, max(scratch, attention) + 2 * self._hidden)

    def _tower(self) -> tuple[float, float]:
        """What it keeps, and its scratch, if prompts are all image. TP ranks share out the images."""
        if not (tower := self._family.tower):
            return 0, 0
        vision, width, linears = tower.config, self._width, tower_projections(self._family)
        first, *rest = (item for item in linears if item.name.startswith("visual.blocks.0.mlp."))
        stream, gated = first.inputs * width, len(rest) == 2
        # For each patch. Qwen2.5-VL has the gated MLP, and transformers' RMSNorm, which keeps its input in fp32.
        norm = 2 * stream + 4 * first.inputs * gated
        block = 2 * norm + 4 * stream + (3 + gated) * first.outputs * width
        pixels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        kept = vision.depth * stream + norm + 2 * stream  # its blocks are recomputed; the last two are the merger's
        kept += 0 if self._model.lora else width * pixels  # the patches' own matrix gets no adapter
        patches = self._batches.prompts * vision.spatial_merge_size**2 / self._tp
        return patches * kept * self._model.tower_trains, patches * (block + 4 * pixels)

    def _attention(self, projects: bool) -> tuple[float, dict[str, float], float]:
        """What it keeps outside the kernel, what the kernel keeps, and its scratch."""
        family, latent, copies = self._family, self._family.latent, self._batches.keys
        heads, width, again = family.hf.num_attention_heads / self._tp, self._width, "core_attn" in self._dropped
        if latent:  # values are padded to the size of the keys
            query, value = (heads * size * width for size in (latent.plain_dim + latent.rope_dim, latent.value_dim))
            padded, projected = max(query, value), heads * (latent.plain_dim + latent.value_dim) * width
            outside = 2 * ((latent.query_rank or 0) + latent.kv_rank) * width * self._own
            outside += value * projects + (2 * query + projected) * again
            kernel = 2 * padded * (1 + copies)
        else:
            query = heads * family.head_dim * width
            key = family.hf.num_key_value_heads / self._tp * family.head_dim * width
            projected, normed = query + 2 * key, bool(family.architecture().get("qk_layernorm"))
            # Keys and values are views of the fused projection, so whatever keeps one keeps all of it.
            # Queries are copied out of it, unless the rank has one KV head and they lie together already.
            copied = query * (family.hf.num_key_value_heads > self._tp)
            outside = (projected + copied) * (normed or again) + (query + key) * (normed and again)
            outside += query * (again and projects)
            kernel = 2 * query + (2 * key * copies if copies > 1 else key + projected * (not (normed or again)))
        if width == 4:  # the fp32 kernel wants keys and values for every head, and its runs are joined afterwards
            kernel = max(kernel, query * (3 + 2 * copies))
        kernel += 4 * heads  # the softmax's denominators
        return outside, {"core_attn": kernel}, kernel + projected + query
