"""A loop's loss as the loss of one optimizer step."""

import torch
from torch import Tensor

from rlmega.batch.batch import Batch
from rlmega.batch.outputs import Loss, LossFunction, Outputs, Span
from rlmega.batch.sample_loss import SampleLoss
from rlmega.errors import UsageError
from rlmega.megatron.mesh import Mesh
from rlmega.trainer.teachers import Lesson


class UpdateLoss:
    """`weights` hold the update's denominators, and `slots` are those that it runs.

    A user's loss may raise on one rank, in the middle of a pipeline. The pass then goes on without it, and all ranks
    raise together before the weights move.
    """

    def __init__(
        self,
        function: LossFunction | None,
        lesson: Lesson | None,
        batch: Batch,
        weights: Tensor,
        slots: Tensor,
        mesh: Mesh,
        first_update: bool,
    ) -> None:
        self._lesson = lesson
        self.divergence = lesson.divergence(weights) if lesson else None
        self._first_update = first_update
        self._function = function
        self._batch = batch
        self._weights = weights
        self._slots = slots
        self._mesh = mesh
        self._error: BaseException | None = None
        self.metrics: dict[str, float] = {}  # over all replicas, once reviewed

    def __call__(self, outputs: Outputs, slots: Tensor) -> Tensor | None:
        if self.divergence and not self._function:
            return None
        try:
            value = self._evaluate(outputs, slots).value
            if not value.requires_grad:
                raise UsageError("The loss has no gradient. Compute it from the span's logprobs, entropy or values.")
            return (value * self._weights[slots]).sum()
        except (Exception, SystemExit) as error:
            self._error = self._error or error
            return outputs.main.sum() * 0

    def plain(self, outputs: Outputs, slots: Tensor) -> Tensor:
        """The mean output, whose gradient depends on no reward and no user's code."""
        return (outputs.main * self._weights[slots]).sum()

    @torch.no_grad()
    def review(self, outputs: Outputs) -> None:
        """Raises on every rank if the loss has failed on any, and else works out its metrics."""
        world = self._mesh.world
        ran = outputs.at(self._slots)
        with world.together("the loss"):
            if self._error:
                raise self._error
            loss = self._evaluate(ran, self._slots)
        terms: dict[str, Tensor] = {}
        statistics: dict[str, Tensor] = {}
        if "entropy" in ran.tensors:  # aggregated as a SampleLoss is, it would be a response's sum
            (statistics if isinstance(self._function, SampleLoss) else terms)["entropy"] = ran.entropy
        terms |= {**loss.terms, "loss": loss.value}
        statistics |= loss.statistics
        world.check(place=f"a loss that logs {', '.join([*terms, *statistics])}")
        self.metrics = self._aggregate(terms, statistics)

    def _evaluate(self, outputs: Outputs, slots: Tensor) -> Loss:
        span = Span(outputs, self._batch, slots, self._first_update)
        loss = self._own_loss(span, slots)
        term = self._lesson.term(span, slots) if self._lesson else None
        if term is None or not self._lesson:
            return loss
        return Loss(loss.value + self._lesson.coef * term, {**loss.terms, "distill_loss": term}, loss.statistics)

    def _own_loss(self, span: Span, slots: Tensor) -> Loss:
        result = self._function(span) if self._function else torch.zeros_like(span.main)
        loss = result if isinstance(result, Loss) else Loss(result)
        for name, tensor in {"The loss": loss.value, **loss.terms, **loss.statistics}.items():
            if not isinstance(tensor, Tensor) or tensor.shape != slots.shape:
                found = f"has the shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
                raise UsageError(
                    f"{name} {found}, for a span of {len(slots)} tokens. Return one value a token, and leave the mean "
                    "to algorithm.aggregation."
                )
        return loss

    def _aggregate(self, terms: dict[str, Tensor], statistics: dict[str, Tensor]) -> dict[str, float]:
        """From the tokens that ran. The others' losses are zero."""
        weights = self._weights[self._slots]
        sums = {name: term.float() @ weights for name, term in terms.items()}
        sums |= {name: statistic.float().sum() for name, statistic in statistics.items()}
        counts = weights.sum(), self._weights.sum(), weights.new_tensor(len(weights))
        *values, weight, whole, tokens = self._mesh.total(torch.stack([*sums.values(), *counts])).tolist()
        metrics = dict(zip(sums, values, strict=True))
        if not tokens:
            return {name: metrics[name] for name in terms if name != "entropy"}
        if "entropy" in terms:
            metrics["entropy"] *= whole / weight
        return metrics | {name: metrics[name] / tokens for name in statistics}
