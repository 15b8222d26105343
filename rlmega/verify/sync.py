"""Whether every engine follows the trainer, after every tensor has changed."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlmega.batch.sample import Sample
from rlmega.data.prompts import Prompt
from rlmega.errors import RolloutError
from rlmega.inference.engine import Sampling
from rlmega.megatron.model import Model
from rlmega.megatron.weights import Weights
from rlmega.plan.scenario import Scenario
from rlmega.rollout.request import training_sampling
from rlmega.runs.inputs import Inputs
from rlmega.trainer.backends import converter
from rlmega.trainer.handoff import Handoff
from rlmega.verify import passes
from rlmega.verify.audit import Contents
from rlmega.verify.changes import flipped, zeros_filled
from rlmega.verify.engines import Delivery, Engines
from rlmega.verify.finding import Finding, judged, some
from rlmega.verify.probes import IMAGE_TOKENS, Probes
from rlmega.verify.rounding import bound, checksum, rms

# Bits of the mantissa, by rollout.quantization. The change moves every weight by 3 to 6%, or under FP8 by twice that.
# After a much larger one, a trained model would amplify its own rounding until no fault showed beside it.
_CHANGE_BIT = {None: 4, "fp8": 3}
_ROUNDING_BIT = {None: None, "fp8": 4}  # E4M3 keeps three, but holds only the layers' matrices
_PROMPTS = 16
_SAMPLES = 2  # of each prompt
_PROMPT_TOKENS = 96
_BESIDE_IMAGE = 4  # tokens of text: so few that the response depends on the image
_RESPONSE_TOKENS = 32
_AUDIT_LOST = "rollout.sglang.python drops PYTHONPATH, so SGLang's weights cannot be looked into"

_Drawn = dict[int, list[Sample]] | RolloutError  # by engine


@dataclass
class _Gaps:
    """Of each sample's log-probs from the trainer's."""

    samples: list[Sample]
    engines: list[int]  # that drew each
    found: list[Tensor]  # the engine's
    rounding: list[Tensor]  # half of what the weights' last bit makes: a rounding moves a number by no more

    def of_engine(self, index: int) -> float:
        return rms(gap for gap, engine in zip(self.found, self.engines, strict=True) if engine == index)

    def agree_without_positions(self) -> bool:
        """A token that follows a single one depends neither on RoPE nor on the attention's mask."""
        chosen = [index for index, sample in enumerate(self.samples) if len(sample.prompt_ids) == 1]
        return rms(self.found[index][:1] for index in chosen) <= bound(rms(self.rounding))


class SyncCheck:
    def __init__(
        self, job: Scenario, inputs: Inputs, actor: Model, handoff: Handoff, engines: Engines, probes: Probes
    ) -> None:
        config = job.config
        self.names = ["sync", "engine", "image"] if job.actor.tower else ["sync", "engine"]
        self._actor = actor
        self._handoff = handoff
        self._engines = engines
        self._quantization = config.rollout.quantization
        self._convert = converter(config, inputs)
        response = min(_RESPONSE_TOKENS, config.context // 2)
        room = min(_PROMPT_TOKENS, config.context - response)
        own = training_sampling(config, response)
        # A sharp distribution hides a fault, since a certain token has a log-prob of 0 whatever the weights.
        self._samplings = list(
            dict.fromkeys([replace(own, temperature=1.0, top_p=1.0, top_k=-1, keeps_sets=False), own])
        )
        self._prompts = {"engine": [probes.prompt(length) for length in [1, room] * (_PROMPTS // 2)]}
        self._no_image = _why_no_image(job, room)
        if job.actor.tower and not self._no_image:
            text = min(room - IMAGE_TOKENS, _BESIDE_IMAGE)
            self._prompts["image"] = [probes.prompt(text, job.actor.tower) for _ in range(_PROMPTS)]

    def __call__(self) -> Iterator[Finding]:
        """The same prompts run under the old weights first, so that whatever an engine keeps of them is stale."""
        self._engines.sync(afresh=True)
        first = {name: self._draw(prompts, self._samplings[0]) for name, prompts in self._prompts.items()}
        self._handoff.to_trainer()
        with self._changed():
            delivery = self._engines.sync(afresh=True)
            drawn = {name: self._draw_again(name, first[name]) for name in self._prompts}
            arrival = self._judge_arrival(delivery)
            yield arrival
            self._handoff.to_trainer()
            known = "the tensors that the sync got wrong" if arrival.status == "FAILED" else None
            text = self._judge_draws("engine", drawn["engine"], known)
            yield text
            if "image" in drawn:
                known = known or ("whatever sets the engine apart on text" if text.cause else None)
                yield self._judge_draws("image", drawn["image"], known)
        if self._no_image:
            yield Finding("skipped", "image", self._no_image)

    @contextlib.contextmanager
    def _changed(self) -> Iterator[None]:
        with zeros_filled(self._actor), flipped(self._actor, _CHANGE_BIT[self._quantization]):
            try:
                yield
            finally:
                self._handoff.to_trainer()

    def _draw(self, prompts: Sequence[Prompt], sampling: Sampling) -> _Drawn:
        try:
            return self._engines.generate(lambda _: prompts, _SAMPLES, sampling)
        except RolloutError as error:
            return error

    def _draw_again(self, name: str, first: _Drawn) -> list[_Drawn]:
        """Under each sampling. An engine that has failed once is not excused by its restart."""
        failed = isinstance(first, RolloutError)
        return [first if failed else self._draw(self._prompts[name], sampling) for sampling in self._samplings]

    def _judge_arrival(self, delivery: Delivery) -> Finding:
        engines = self._engines
        if delivery.error:
            cause = "the trainer and the engine do not know the same tensors, or the engine died"
            return judged("sync", delivery.error, cause)
        if not engines.audited:
            return Finding("skipped", "sync", _AUDIT_LOST)
        if delivery.unwritten:
            cause = "a tensor is dropped on its way, or the engine does not know its name"
            return judged("sync", f"the sync did not write {_within(delivery.unwritten)}", cause)
        contents = engines.contents()
        misplaced = self._misplaced(contents) if contents else {}
        if misplaced:
            cause = "tensors are swapped or altered on their way"
            return judged("sync", f"the trainer has other numbers than {_within(misplaced)}", cause)
        tensors = len(self._actor.source.policy_tensors())
        arrived = "hold the same numbers" if contents else "had all their weights overwritten"
        text = f"{tensors:,} tensors changed, and {engines.count} engine(s) {arrived}"
        return judged("sync", text, None, tensors=tensors, engines=engines.count)

    def _misplaced(self, contents: dict[int, Contents]) -> dict[int, list[str]]:
        """The actor's tensors are read anew, without the calls that the sync makes, unless there are adapters."""
        actor = self._actor
        actor.residency.restore_weights()
        has_adapters = actor.chunks[0].adapters is not None
        tensors = actor.engine_weights() if has_adapters else Weights(actor.chunks, actor.source, critic=False).export()
        misplaced: dict[int, list[str]] = {}
        for name, tensor in self._convert(tensors) if self._convert else tensors:
            dtype, _ = contents[0][name]
            expected = dtype, checksum(tensor.to(dtype), tensor.device)
            for engine in (engine for engine, own in contents.items() if own[name] != expected):
                misplaced.setdefault(engine, []).append(name)
        return next(filter(None, actor.mesh.world.gather(misplaced)), {})

    def _judge_draws(self, name: str, draws: list[_Drawn], known: str | None) -> Finding:
        """That from the whole distribution, unless only the one under the job's own sampling fails."""
        whole, *own = zip(draws, self._samplings, strict=True)
        finding = self._judge_logprobs(name, *whole, known)
        if finding.cause or not own:
            return finding
        cut = self._judge_logprobs(name, *own[0], "the engine's temperature, top-p or top-k, since it agrees without")
        return cut if cut.cause else finding

    def _judge_logprobs(self, name: str, drawn: _Drawn, sampling: Sampling, known: str | None) -> Finding:
        """`known` is a cause that has been found already."""
        if isinstance(drawn, RolloutError):
            return judged(name, str(drawn), known or "see the engine's log in the report")
        gaps = self._gaps(drawn, sampling.temperature)
        worst = max(drawn, key=gaps.of_engine)
        gap = gaps.of_engine(worst)
        rounding = rms(gaps.rounding)
        limit = bound(rounding)
        tokens = sum(len(sample.response_ids) for sample in drawn[worst])
        text = f"its log-probs lie {gap:.2g} from the trainer's (bound {limit:.2g}), over {tokens:,} drawn tokens"
        if len(drawn) > 1:
            text += f", in engine {worst}, the furthest of {len(drawn)}"
        cause = None
        if not gap <= limit:
            cause = known or _likely_cause(name, gaps)
        elif name == "engine" and self._engines.objection:
            text += f". But a run would stop: {self._engines.objection}"
            cause = known or "the engine differs under the job's own weights, or this model rounds unusually much"
        return judged(name, text, cause, gap=gap, bound=limit, rounding=rounding)

    def _gaps(self, drawn: dict[int, list[Sample]], temperature: float) -> _Gaps:
        samples = [sample for own in drawn.values() for sample in own]
        ours = passes.forward(self._actor, samples, temperature)
        with flipped(self._actor, _ROUNDING_BIT[self._quantization]):
            moved = passes.forward(self._actor, samples, temperature)
        return _Gaps(
            samples,
            engines=[index for index, own in drawn.items() for _ in own],
            found=[torch.tensor(sample.loss_logprobs()) - own for sample, own in zip(samples, ours, strict=True)],
            rounding=[(other - own) / 2 for other, own in zip(moved, ours, strict=True)],
        )


def _why_no_image(job: Scenario, room: int) -> str | None:
    """None too for a model that does not see."""
    if not job.actor.tower:
        return None
    if room <= IMAGE_TOKENS:
        return "data.max_prompt_tokens leaves no room for an image"
    wrong = list(job.actor.wrong_in_sglang(job.config.context, True)) if job.backend == "sglang" else []
    return f"SGLang is wrong about {wrong[0]} in this model, so a run refuses images" if wrong else None


def _likely_cause(name: str, gaps: _Gaps) -> str:
    if name == "image":
        return "the engine's tower, its pixels, its positions of an image, or a cache of encoded images"
    if gaps.agree_without_positions():
        return "a sequence's first token agrees, so look at the engine's RoPE settings, its attention or its KV cache"
    return "even a sequence's first token differs, so the engine has tensors swapped or stale, or another config"


def _within(names: dict[int, list[str]]) -> str:
    return f"{some(name for own in names.values() for name in own)} in engine {some(map(str, names))}"
