"""The actor's loss over one step's samples.

The head calls the loss on arbitrary spans of slots, and CP cuts sequences apart. So whatever belongs to a whole
sequence is worked out beforehand, and each of its tokens is given it as a constant.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlmega.algorithms.advantages import Episodes
from rlmega.algorithms.custom import PolicyLoss
from rlmega.algorithms.importance import importance_weights
from rlmega.algorithms.kl import kl_estimate
from rlmega.algorithms.losses import POLICY_LOSSES
from rlmega.config.rl import AlgorithmConfig
from rlmega.distributed.world import World

Terms = tuple[dict[str, Tensor], dict[str, Tensor]]  # per-token losses, one of them named "loss", and statistics
Objective = Callable[[Tensor, Tensor], Terms]  # from a head's outputs and their slots


def needs_old_logprobs(config: AlgorithmConfig, updates: int) -> bool:
    """Whether they take a pass of their own. With a single update, the policy that it runs is still the old one."""
    by_sequence = config.importance.mode != "none" and config.importance.level == "sequence"
    return updates * config.epochs > 1 or bool(config.kl_reward_coef) or by_sequence


def needs_advantage(config: AlgorithmConfig) -> bool:
    """Whether a sample has no gradient without one. Of a user's loss that is unknown."""
    return config.loss in POLICY_LOSSES and not (config.kl_loss_coef or config.entropy_coef)


def skips_equal_scores(config: AlgorithmConfig) -> bool:
    """Whether a group whose scores are all the same can be expected to skip the update."""
    scores_are_final = not (config.kl_reward_coef or config.overlong_buffer)
    return needs_advantage(config) and config.advantage in ("grpo", "rloo") and scores_are_final


class PolicyObjective:
    """Every tensor is [slots]. `sampled` holds the engine's log-probs."""

    def __init__(
        self,
        config: AlgorithmConfig,
        loss: PolicyLoss,
        episodes: Episodes,
        advantages: Tensor,
        old: Tensor | None,
        ref: Tensor | None,
        sampled: Tensor,
    ) -> None:
        self._config = config
        self._loss = loss
        self._episodes = episodes
        self._advantages = advantages
        self._old = old
        self._ref = ref
        self._sampled = sampled
        self._sequence_log_ratio = torch.zeros_like(advantages)  # until the weights move
        self._sequence_gap = None
        if config.importance.level == "sequence" and old is not None:
            self._sequence_gap = episodes.per_sample((old - sampled).double()).float()[episodes.sample]

    def idle(self) -> Tensor:
        """[samples]: those known to have no gradient."""
        return (self._episodes.per_sample(self._advantages.abs()) == 0) & needs_advantage(self._config)

    def follow(self, logprobs_of: Callable[[Sequence[int]], Tensor], chosen: Sequence[int]) -> None:
        """Call it when the weights have moved, with the samples of the next update."""
        if self._loss.by_sequence:
            assert self._old is not None
            episodes = self._episodes
            means = episodes.per_sample((logprobs_of(chosen) - self._old).double()) / episodes.lengths
            self._sequence_log_ratio = means.float()[episodes.sample]

    def __call__(self, outputs: Tensor, slots: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        config = self._config
        (logprobs, entropy) = outputs
        old = logprobs.detach() if self._old is None else self._old[slots]
        loss, statistics = self._loss(logprobs, old, self._advantages[slots], self._sequence_log_ratio[slots])
        loss = loss.float()
        if config.importance.mode != "none":
            gap = old - self._sampled[slots] if self._sequence_gap is None else self._sequence_gap[slots]
            weights, more = importance_weights(gap, config.importance)
            loss = loss * weights
            statistics = statistics | more
        losses = {"pg_loss": loss, "entropy": entropy}
        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy
        if config.kl_loss_coef:
            assert self._ref is not None
            losses["kl_loss"] = kl_estimate(config.kl_loss_estimator, logprobs, self._ref[slots])
            loss = loss + config.kl_loss_coef * losses["kl_loss"]
        return losses | {"loss": loss}, statistics


class UpdateLoss:
    """An objective as the loss of one update, which runs `slots`.

    A user's loss may raise on one rank, in the middle of a pipeline. The pass then goes on without it, and all ranks
    raise together before the weights move.
    """

    def __init__(
        self, objective: Objective, weights: Tensor, slots: Tensor, world: World, review: Callable[[Tensor], None]
    ) -> None:
        self._objective = objective
        self._weights = weights
        self._slots = slots
        self._world = world
        self._review = review
        self._error: BaseException | None = None
        self.terms: Terms = {}, {}  # of all its slots, once reviewed

    def __call__(self, outputs: Tensor, slots: Tensor) -> Tensor:
        try:
            return (self._objective(outputs, slots)[0]["loss"] * self._weights[slots]).sum()
        except (Exception, SystemExit) as error:
            self._error = self._error or error
            return outputs.sum() * 0

    def review(self, outputs: Tensor) -> None:
        with self._world.together("the loss"):
            if self._error:
                raise self._error
            self.terms = self._objective(outputs[:, self._slots], self._slots)
        self._review(outputs)

    def plain(self, outputs: Tensor, slots: Tensor) -> Tensor:
        """The mean output, whose gradient depends on no reward and no user's code."""
        return (outputs[0] * self._weights[slots]).sum()
