"""The learning half of a step: from a replica's scored samples to updated weights."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from rlmega.algorithms.advantages import Episodes, moments, overlong_penalties, value_targets
from rlmega.algorithms.custom import PolicyLoss, find_advantage
from rlmega.algorithms.kl import kl_estimate, next_kl_coef
from rlmega.algorithms.losses import token_weights, value_loss
from rlmega.algorithms.objective import Objective, PolicyObjective, UpdateLoss, needs_old_logprobs
from rlmega.algorithms.schedule import learning_rate
from rlmega.batch.batch import Batch
from rlmega.config import Config
from rlmega.errors import RunError
from rlmega.megatron.model import Engine
from rlmega.rollout.metrics import peak_flops
from rlmega.runs.health import Health, check_gap
from rlmega.runs.metrics import Metrics


@dataclass
class Models:
    actor: Engine
    critic: Engine | None
    reference: Engine | None


class Learner:
    def __init__(
        self, config: Config, steps: int, models: Models, meter: Metrics, park: Callable[[Engine], None]
    ) -> None:
        self._config = config
        self._steps = steps
        self._models = models
        self._meter = meter
        self._park = park
        self._mesh = models.actor.mesh
        self._advantage = find_advantage(config.algorithm)
        self._loss = PolicyLoss(config.algorithm)
        self.kl_coef = config.algorithm.kl_reward_coef
        self.health = Health()

    def learn(self, shard: Batch, step: int) -> None:
        algorithm = self._config.algorithm
        temperature = self._config.rollout.temperature
        phase = self._meter.phase
        actor = self._models.actor
        critic = self._models.critic
        reference = self._models.reference
        ref_logprobs = old_logprobs = values = None
        drawn = [value for sample in shard.samples for value in sample.loss_logprobs()]
        sampled = torch.tensor(drawn, dtype=torch.float32, device=self._mesh.device)
        if reference:
            with phase("ref"):
                ref_logprobs = reference.forward(shard, temperature)[0]
                self._park(reference)
        if needs_old_logprobs(algorithm, len(shard.updates)):
            with phase("old_log_prob"):
                old_logprobs = actor.forward(shard, temperature)[0]
            self._check_engine_gap(step, sampled, old_logprobs)
        if critic:
            with phase("values"):
                values = critic.forward(shard)[0]

        episodes, kl_coef = self._episodes(shard, values, old_logprobs, ref_logprobs)
        advantages = self._advantages(episodes)

        if critic and values is not None:
            returns = value_targets(episodes, algorithm)
            (_, unexplained), (_, variance) = (moments(x, self._mesh.total) for x in (returns - values, returns))
            self._meter.add({"critic/vf_explained_var": float(1 - unexplained / (variance + 1e-5))})
            with phase("update_critic"):
                self._train(critic, shard, step, functools.partial(self._value_terms, values, returns.float()))
                self._park(critic)
        objective = PolicyObjective(algorithm, self._loss, episodes, advantages, old_logprobs, ref_logprobs, sampled)
        idle = objective.idle()
        actor_step = step - self._config.trainer.critic_warmup
        # The update would give no log-probs. A broken engine makes just such steps, with every score the same.
        if old_logprobs is None and (actor_step < 1 or not self._mesh.total((~idle).sum())):
            with phase("old_log_prob"):
                old_logprobs = actor.forward(shard, temperature)[0]
            self._check_engine_gap(step, sampled, old_logprobs)

        def review(outputs: Tensor) -> None:
            if old_logprobs is None:  # so this is the step's only update
                self._check_engine_gap(step, sampled, outputs[0].masked_fill(idle[episodes.sample], math.nan))

        if actor_step > 0:
            with phase("update_actor"):
                follow = functools.partial(
                    objective.follow, lambda chosen: actor.forward(shard.only(chosen), temperature)[0]
                )
                self._train(actor, shard, actor_step, objective, idle, follow, review)
        self.kl_coef = kl_coef  # only now, since a step that fails is saved as it began

    def imitate(self, shard: Batch, step: int) -> None:
        """SFT. It leaves the algorithm at its defaults: one update, a mean over tokens, and a temperature of 1."""

        def objective(outputs: Tensor, _slots: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            return {"loss": -outputs[0], "entropy": outputs[1]}, {}

        with self._meter.phase("update_actor"):
            self._train(self._models.actor, shard, step, objective)
        self._meter.add({"train/loss": self._meter.metrics.pop("actor/loss")})

    def _advantages(self, episodes: Episodes) -> Tensor:
        """A user's function may fail on some replicas alone, even while the others wait for them in a sum."""
        mesh = self._mesh

        def total(tensor: Tensor) -> Tensor:
            mesh.world.check()
            return mesh.total(tensor)

        with mesh.world.together("algorithm.advantage"):
            advantages = self._advantage(replace(episodes, total=total), self._config.algorithm)
            if not isinstance(advantages, Tensor) or advantages.shape != episodes.rewards.shape:
                raise RunError(f"algorithm.advantage {self._config.algorithm.advantage} must return one value a token.")
        # A GPU adds in any order, so an advantage may be 0 on one rank alone. All must skip the same samples.
        return mesh.broadcast(advantages.float().contiguous())

    def _episodes(
        self, shard: Batch, values: Tensor | None, old: Tensor | None, ref: Tensor | None
    ) -> tuple[Episodes, float]:
        """In float64, since whitening and long discounted sums magnify rounding. Also the next KL coefficient."""
        kl_coef = self.kl_coef
        device = self._mesh.device
        algorithm = self._config.algorithm
        lengths = torch.tensor(shard.lengths, dtype=torch.long, device=device)
        groups = torch.tensor([sample.group for sample in shard.samples], dtype=torch.long, device=device)
        rewards = torch.zeros(shard.size, dtype=torch.float64, device=device)
        scores = rewards.new_tensor([sample.reward for sample in shard.samples])
        samples = sum(update.samples for update in shard.plan)
        if algorithm.overlong_buffer:
            sizes = rewards.new_tensor([len(sample.response_ids) for sample in shard.samples])
            penalties = overlong_penalties(sizes, self._config.rollout.max_response_tokens, algorithm)
            scores -= penalties
            self._meter.add({"actor/overlong_penalty": float(self._mesh.total(penalties.sum())) / samples})
        rewards[lengths.cumsum(0) - 1] = scores
        episodes = Episodes(rewards, lengths, groups, None if values is None else values.double(), self._mesh.total)
        episodes.thinned = torch.isin(groups, groups.new_tensor(sorted(shard.thinned)))
        if algorithm.advantage == "remax":
            episodes.baselines = rewards.new_tensor([sample.baseline for sample in shard.samples])
        if algorithm.kl_reward_coef:
            assert old is not None and ref is not None
            kl = kl_estimate(algorithm.kl_reward_estimator, old.double(), ref.double())
            rewards -= self.kl_coef * kl
            mean = float(self._mesh.total((episodes.per_sample(kl) / lengths).sum())) / samples
            self._meter.add({"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": self.kl_coef})
            if math.isfinite(mean):
                kl_coef = next_kl_coef(self.kl_coef, mean, samples, algorithm)
        return episodes, kl_coef

    def _value_terms(
        self, old: Tensor, returns: Tensor, outputs: Tensor, slots: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        loss, statistics = value_loss(outputs[0], old[slots], returns[slots], self._config.algorithm.value_clip)
        return {"loss": loss, "vf_loss": loss}, statistics

    def _train(
        self,
        engine: Engine,
        shard: Batch,
        step: int,
        objective: Objective,
        idle: Tensor | None = None,
        moved: Callable[[Sequence[int]], None] = lambda chosen: None,
        review: Callable[[Tensor], None] = lambda outputs: None,
    ) -> None:
        """Runs every epoch and update, and logs their means.

        `idle` marks samples that need not run. They still count in the denominators of the loss. `moved` is told
        the samples of each update but the first, before it runs. `review` sees its outputs before the weights move.
        """
        config = self._config
        mesh = self._mesh
        steps = self._steps - (config.trainer.critic_warmup if engine.kind == "actor" else 0)
        lr = learning_rate(engine.role, step, steps)
        weights = self._token_weights(shard)
        skipped = [False] * len(shard.samples) if idle is None else idle.tolist()
        runs = ~torch.tensor(skipped, dtype=torch.bool).repeat_interleave(torch.tensor(shard.lengths, dtype=torch.long))
        runs = runs.to(mesh.device)
        history: dict[str, list[float]] = defaultdict(list)
        work = []
        start = self._meter.clock()
        for update in list(range(len(shard.updates))) * config.algorithm.epochs:
            chosen = [index for index in shard.updates[update] if not skipped[index]]
            span = shard.slots(update)
            if history:
                moved(chosen)
            slots = span.start + runs[span].nonzero()[:, 0]
            loss = UpdateLoss(objective, weights, slots, mesh.world, review)
            result = engine.update(shard, chosen, loss, lr, config.rollout.temperature, loss.review)
            for name, value in self._aggregate(*loss.terms, weights[slots], weights[span].sum()).items():
                history[name].append(value)
            history["grad_norm"].append(result.grad_norm)
            work.append((result.tokens, result.flops))
            plain_norm = functools.partial(engine.gradient_norm, shard, shard.updates[update], loss.plain)
            self.health.note_update(engine.kind, result.grad_norm, plain_norm)

        self.health.note_weights(engine.kind, engine.largest_weight())
        metrics = {name: fmean(values) for name, values in history.items()}
        metrics |= {"lr": lr, "skipped_updates": sum(not math.isfinite(norm) for norm in history["grad_norm"])}
        self._meter.add({f"{engine.kind}/{name}": value for name, value in metrics.items()})
        self._measure_work(engine.kind, torch.tensor(work, dtype=torch.float64, device=mesh.device), start)

    def _measure_work(self, kind: str, work: Tensor, start: float) -> None:
        """work: [updates, 2], the tokens and the FLOPs that this replica ran."""
        mesh = self._mesh
        meter = self._meter
        tokens, flops = mesh.total(work.sum(0)).tolist()
        if kind == "actor":
            waited_for = float(mesh.largest(work)[:, 1].sum()) * mesh.replicas
            meter.add({"perf/computed_tokens": tokens, "perf/dp_imbalance": waited_for / flops if flops else 1.0})
        peak = peak_flops(mesh.device)
        if peak:
            meter.add({f"perf/mfu/{kind}": flops / (meter.clock() - start) / peak / mesh.world.size})

    def _aggregate(
        self, losses: dict[str, Tensor], statistics: dict[str, Tensor], weights: Tensor, all_weight: Tensor
    ) -> dict[str, float]:
        """An update's metrics over all replicas, from the tokens that ran. The others' losses are zero."""
        sums = {name: term @ weights for name, term in losses.items()} | {n: t.sum() for n, t in statistics.items()}
        counts = weights.sum(), all_weight, weights.new_tensor(len(weights))
        *values, weight, whole, tokens = self._mesh.total(torch.stack([*sums.values(), *counts])).tolist()
        metrics = dict(zip(sums, values, strict=True))
        if not tokens:
            return {name: metrics[name] for name in losses if name != "entropy"}
        if "entropy" in metrics:
            metrics["entropy"] *= whole / weight
        return metrics | {name: metrics[name] / tokens for name in statistics}

    def _token_weights(self, shard: Batch) -> Tensor:
        lengths = torch.tensor(shard.lengths, dtype=torch.long)
        aggregation = self._config.algorithm.aggregation
        horizon = self._config.rollout.max_response_tokens
        weights = [
            token_weights(aggregation, lengths[span.start : span.stop], update.samples, update.loss_tokens, horizon)
            for span, update in zip(shard.updates, shard.plan, strict=True)
        ]
        return torch.cat(weights).float().to(self._mesh.device)

    def _check_engine_gap(self, step: int, sampled: Tensor, logprobs: Tensor) -> None:
        """Logs how far the distribution that was sampled from lies from the one that is trained, and limits that."""
        known = ~(sampled.isnan() | logprobs.isnan())
        ours = logprobs[known]
        theirs = sampled[known]
        gaps = (ours - theirs).abs()
        count, of_probs, of_logs = self._mesh.total(
            torch.stack([known.sum(), (ours.exp() - theirs.exp()).abs().sum(), gaps.sum()])
        )
        worst = self._mesh.largest(torch.cat([gaps, gaps.new_zeros(1)]).max())
        if count:
            self._meter.add(
                {
                    "training/rollout_probs_diff_mean": float(of_probs / count),
                    "training/rollout_logprobs_diff_mean": float(of_logs / count),
                    "training/rollout_logprobs_diff_max": float(worst),
                }
            )
        if not self._config.replays:  # a dump's log-probs come from other weights
            gap = max(self._mesh.world.gather(float(of_logs / count) if count else 0.0))
            check_gap(gap, step, self._models.actor.dtype, self._config.rollout.temperature)
