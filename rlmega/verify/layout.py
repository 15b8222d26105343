"""The layout's log-probs, values and gradient against plain transformers."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlmega.batch.outputs import Outputs
from rlmega.batch.sample import Sample
from rlmega.config.budget import least_budget
from rlmega.inference.adapters import served_adapters
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.model import Model
from rlmega.plan.scenario import Scenario
from rlmega.trainer.needs import Needed
from rlmega.verify import bounds, passes
from rlmega.verify.changes import discarding, zeros_filled
from rlmega.verify.cut import choose_cut, cut, cut_layout, fewest_layers
from rlmega.verify.finding import Finding, judged, some
from rlmega.verify.gradients import added_weights, read_gradient
from rlmega.verify.plain import PlainModel, PlainWeights, Problem
from rlmega.verify.probes import IMAGE_TOKENS, Probes
from rlmega.verify.rounding import bound, rms

_LONGEST = 128  # tokens of a sample
_TOKENS = 1024  # that carry loss, at least: enough for rounding to average out
_FIND_AXIS = "Set the parallel keys to 1, one at a time, to find the axis"


@dataclass
class _Solution:
    """The layout's. The gradient is on the first rank alone."""

    forward: list[Tensor]  # sample by sample, from a pass without gradients in which the routers choose
    update: list[Tensor]  # likewise from the update, which follows transformers' routes
    gradient: dict[str, Tensor]
    unequal: list[str]  # tensors whose gradient differs between ranks
    grad_norm: float  # as the optimizer has it


@dataclass
class _Exact:
    """Transformers' in fp32, and how far its own rounding in the job's dtype lies from that."""

    outputs: list[Tensor]
    routes: list[np.ndarray | None]
    gradient: dict[str, Tensor]
    output_rounding: float
    gradient_rounding: bounds.Sizes


class LayoutCheck:
    """It loads a model of its own, so it must run while the job's are not on the device."""

    def __init__(
        self, needed: Needed, job: Scenario, mesh: Mesh, dtype: torch.dtype, probes: Probes, layers: int | None
    ) -> None:
        self.names = ("values", "critic gradient") if needed.head == "values" else ("log-probs", "gradient")
        self._needed = needed
        self._job = job
        self._mesh = mesh
        self._dtype = dtype
        self._probes = probes
        self._layers = layers
        self._follows_engine = needed.name == "actor" and job.generates
        self._longest = max(min(job.work.longest, _LONGEST), 2 * IMAGE_TOKENS)

    def __call__(self) -> Iterator[Finding]:
        needed = self._needed
        mesh = self._mesh
        choice = mesh.world.gather(choose_cut(needed.source, mesh.parallel, needed.role, mesh.device, self._layers))[0]
        if not choice:
            layers = self._layers or fewest_layers(needed.source, mesh.parallel, needed.role)
            reason = f"one process has too little memory for {layers} layer(s) of the {needed.name} in fp32"
            yield from (Finding("skipped", name, reason) for name in self.names)
            return
        layers, device = choice
        problem = self._problem()
        with discarding(self._load(layers)) as model, zeros_filled(model):
            exact = _solve_on_first_rank(model, problem, device)
            ours = _solve(model, problem, mesh.world.gather(exact.routes if exact else [])[0])
        if exact:
            outputs = self._judge_outputs(ours, exact, len(model.source.family.layers))
            yield outputs
            yield self._judge_gradient(ours, exact, outputs_agree=outputs.status == "ok")

    def _problem(self) -> Problem:
        """Every replica gets groups with an image and without, if the model sees."""
        config = self._job.config
        tower = self._needed.source.family.tower if self._job.actor.tower else None
        samples: list[Sample] = []
        groups = 0
        while groups < 2 * self._mesh.replicas or sum(len(each.response_ids) for each in samples) < _TOKENS:
            samples += self._probes.uneven_group(groups, self._longest, None if groups % 2 else tower)
            groups += 1
        if self._follows_engine and config.rollout.largest_set:
            samples = [self._probes.with_sets(sample, self._job.actor.hf.vocab_size) for sample in samples]
        generator = torch.Generator().manual_seed(config.trainer.seed)
        advantages = [torch.randn(len(sample.response_ids), generator=generator) for sample in samples]
        return Problem(samples, advantages, config.rollout.temperature, config.algorithm.entropy_coef)

    def _load(self, layers: int) -> Model:
        """With micro-batches that hold a group or two, so that there are several, and with no clipping."""
        needed = self._needed
        source = cut(needed.source, layers)
        mesh = copy.copy(self._mesh)
        if source is not needed.source:
            mesh.parallel = cut_layout(mesh.parallel)
        budget = least_budget(4 * self._longest, mesh.parallel.tp, mesh.parallel.cp)
        role = replace(needed.role, grad_clip=0.0, tokens_per_microbatch=budget)
        model = Model(needed.name, source, role, mesh, self._dtype, head=needed.head)
        if self._follows_engine:
            model.match_engine(served_adapters(source, role, str(self._job.backend)).projections)
        return model

    def _judge_outputs(self, ours: _Solution, exact: _Exact, layers: int) -> Finding:
        """Where the routers choose, rounding sends a few tokens to other experts. The median does not see those."""
        typical = _median_gap if self._needed.source.family.routing else _gap
        gap = max(typical(ours.forward, exact.outputs), _gap(ours.update, exact.outputs))
        limit = bound(exact.output_rounding)
        tokens = sum(map(len, exact.outputs))
        text = (
            f"{gap:.2g} from transformers (bound {limit:.2g}), over {tokens:,} tokens and "
            f"{layers} of {len(self._needed.source.family.layers)} layers"
        )
        cause = None if gap <= limit else f"the layout or a kernel computes another forward pass. {_FIND_AXIS}"
        return judged(self.names[0], text, cause, gap=gap, bound=limit, rounding=exact.output_rounding, layers=layers)

    def _judge_gradient(self, ours: _Solution, exact: _Exact, outputs_agree: bool) -> Finding:
        sizes = bounds.sizes(exact.gradient.items())
        limits = bounds.bounds(sizes, exact.gradient_rounding)
        errors = bounds.errors(ours.gradient.items(), exact.gradient)
        ranked = sorted(errors, key=lambda name: _ratio(errors[name], limits[name]), reverse=True)
        wrong = [name for name in ranked if _ratio(errors[name], limits[name]) > 1]
        worst = ranked[0]
        error = _ratio(errors[worst], sizes[worst])
        limit = _ratio(limits[worst], sizes[worst])
        which = f"Not so {some(wrong)}. The first" if wrong else f"Closest to its bound, {worst}"
        text = (
            f"{len(errors) - len(wrong)} of {len(sizes)} tensors agree with transformers. "
            f"{which} is off by {error:.2g} of its norm (bound {limit:.2g})"
        )
        norm = math.hypot(*sizes.values())
        cause = _gradient_cause(ours.unequal, bool(wrong), outputs_agree)
        if not cause and not abs(ours.grad_norm - norm) <= math.hypot(*limits.values()):
            cause = f"the optimizer miscounts tensors: its norm is {ours.grad_norm:.4g}, and the true one {norm:.4g}"
        return judged(self.names[1], text, cause, error=error, bound=limit, grad_norm=ours.grad_norm, exact_norm=norm)


def _gradient_cause(unequal: list[str], is_wrong: bool, outputs_agree: bool) -> str | None:
    if unequal:
        return f"a reduction over TP or DP is missing, since ranks hold different gradients of {some(unequal)}"
    if not is_wrong:
        return None
    if outputs_agree:
        return f"a backward pass, or a reduction over TP, CP, PP or DP. {_FIND_AXIS}"
    return "the forward pass, which differs too"


def _solve(model: Model, problem: Problem, routes: Sequence[np.ndarray | None]) -> _Solution:
    """The update is a real one, with a learning rate of 0. It replays the routes, since one token that rounding sent
    to another expert can outweigh all the rest of a router's error."""
    forward = passes.forward(model, problem.samples, problem.temperature)
    samples = [replace(sample, routes=own) for sample, own in zip(problem.samples, routes, strict=True)]
    outputs: list[Tensor] = []
    batch = passes.batch_of(model, samples)
    own = [problem.advantages[index] for index in passes.places(batch, samples)]
    advantages = torch.cat([torch.zeros(0), *own]).to(batch.device)

    def loss(found: Outputs, slots: Tensor) -> Tensor:
        return problem.loss(found, advantages[slots])

    def review(found: Outputs) -> None:
        outputs.extend(passes.by_sample(model, batch, samples, found.main))

    result = model.update(batch, range(len(batch.samples)), loss, 0.0, problem.temperature, review, as_drawn=True)
    return _Solution(forward, outputs, *read_gradient(model), result.grad_norm)


def _solve_on_first_rank(model: Model, problem: Problem, device: torch.device) -> _Exact | None:
    """With the model's weights, while the model itself is off the device."""
    weights = PlainWeights(model.source, model.dtype, model.role, added_weights(model))
    exact = None
    with model.mesh.world.together("transformers"):
        if model.mesh.world.rank == 0:
            model.residency.offload()
            exact = _solve_plainly(weights, problem, device)
            torch.cuda.empty_cache()
    return exact


def _solve_plainly(weights: PlainWeights, problem: Problem, device: torch.device) -> _Exact:
    """transformers computes norms and RoPE in fp32 at best, so fp32's own rounding is provoked by other means."""
    plain = PlainModel(weights, torch.float32, device)
    outputs = plain.solve(problem)
    gradient = dict(plain.gradient())
    routes = plain.routes
    del plain
    rounded = PlainModel(weights, weights.dtype, device)
    if weights.dtype == torch.float32:
        rounded.flip_last_bits()
    output_rounding = _gap(rounded.solve(problem), outputs)
    return _Exact(outputs, routes, gradient, output_rounding, bounds.errors(rounded.gradient(), gradient))


def _gap(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    return rms(ours - theirs for ours, theirs in zip(found, exact, strict=True))


def _median_gap(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    return float((torch.cat(list(found)) - torch.cat(list(exact))).abs().median().nan_to_num(math.inf))


def _ratio(part: float, whole: float) -> float:
    if not part:
        return 0.0
    return part / whole if 0 < whole < math.inf else math.inf
