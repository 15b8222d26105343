"""How far the distribution that was sampled from lies from the one that is trained."""

import torch
from torch import Tensor

from rlmega.batch.batch import Batch
from rlmega.runs.health import check_gap
from rlmega.trainer.parts import Parts


class EngineGap:
    """It is measured once a step, on the first log-probs that the actor gives for the step's rollouts.

    Only tokens that these same weights drew are compared.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.batch: Batch | None = None  # that is still to be measured

    def waits_for(self, batch: Batch) -> bool:
        return self.batch is not None and batch.samples is self.batch.samples

    def measure(self, batch: Batch, logprobs: Tensor, slots: Tensor) -> None:
        """Logs the gap at those slots, and stops the run if rounding cannot explain it."""
        if not self.waits_for(batch):
            return
        self.batch = None
        parts = self._parts
        mesh = parts.mesh
        ours = logprobs[slots]
        theirs = batch["rollout_logprobs"][slots]
        known = ~(ours.isnan() | theirs.isnan()) & (batch["staleness"][slots] <= 0)
        gaps = (ours - theirs).abs()[known]
        probability_gaps = (ours.exp() - theirs.exp()).abs()[known]
        count, of_probs, of_logs = mesh.total(torch.stack([known.sum(), probability_gaps.sum(), gaps.sum()])).tolist()
        worst = mesh.largest(torch.cat([gaps, gaps.new_zeros(1)]).max())
        if count:
            parts.metrics.add(
                {
                    "training/rollout_probs_diff_mean": of_probs / count,
                    "training/rollout_logprobs_diff_mean": of_logs / count,
                    "training/rollout_logprobs_diff_max": float(worst),
                }
            )
        if not parts.config.replays:  # a dump's log-probs come from other weights
            gap = max(mesh.world.gather(of_logs / count if count else 0.0))
            dtype = torch.bfloat16 if parts.config.off_policy else parts.actor.dtype  # for an old cache, or FP8
            check_gap(gap, parts.watchdog.step, dtype, parts.config.rollout.temperature)
