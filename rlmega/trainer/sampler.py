"""The generating half of a step: from prompts to each replica's scored samples, and validation."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

from rlmega.batch.balance import plan_updates
from rlmega.batch.groups import groups_with_signal, refill_size, with_baselines
from rlmega.batch.sample import Sample, Summary
from rlmega.batch.shard import Shard
from rlmega.config import Config
from rlmega.config.rl_checks import recipe_warnings
from rlmega.data.prompts import PromptStream
from rlmega.errors import RolloutError, RunError
from rlmega.rollout.dumps import write_step
from rlmega.rollout.protocol import Harvest, Order, Rollout, Sampling
from rlmega.trainer.dealing import deal
from rlmega.trainer.display import Display
from rlmega.trainer.folder import run_folder
from rlmega.trainer.handoff import Handoff
from rlmega.trainer.judge import Judge
from rlmega.trainer.meter import Meter
from rlmega.trainer.metrics import rollout_metrics, validation_metrics
from rlmega.trainer.objective import skips_equal_scores
from rlmega.trainer.preflight import Inputs


class Sampler:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        rollout: Rollout,
        handoff: Handoff,
        judge: Judge | None,
        meter: Meter,
        display: Display,
    ) -> None:
        self._config, self._inputs, self._rollout = config, inputs, rollout
        self._handoff, self._judge, self._meter, self._display = handoff, judge, meter, display
        self._mesh = handoff.actor.mesh
        self._stream = PromptStream(inputs.train, config.data, config.trainer.seed)
        for warning in recipe_warnings(config):
            display.say(f"warning: {warning}")

    def generate(self, step: int) -> Shard:
        """Every rank learns all lengths and scores. Tokens go only to the replica that trains on them."""
        config, settings = self._config, self._config.rollout
        prompts = [] if config.replays else self._stream.batch(step)
        sampling = Sampling(settings.max_response_tokens, settings.temperature, settings.top_p, settings.top_k)
        order = Order(
            step, prompts, settings.samples_per_prompt, sampling, greedy=config.algorithm.advantage == "remax"
        )
        samples, summaries = self._collect(order)
        if config.algorithm.refill_rounds and not config.replays:
            samples, summaries = self._refill(order, samples, summaries)
        if settings.dump:
            self._dump(step, samples)
        self._check_scores(summaries, f"step {step}")
        self._meter.add(rollout_metrics(summaries))

        mesh, flops, algorithm = self._mesh, self._inputs.policy.family.flops(), config.algorithm
        busy = set(groups_with_signal(summaries)) if skips_equal_scores(algorithm) else None
        plan = plan_updates(
            summaries, algorithm.updates_per_step, mesh.replicas, flops, config.actor.share_prompts, busy
        )
        return deal(samples, plan, mesh)

    def validate(self, step: int) -> None:
        prompts, settings = self._inputs.val, self._config.rollout.val
        sampling = Sampling(
            self._config.rollout.max_response_tokens, settings.temperature, settings.top_p, settings.top_k
        )
        order = Order(step, prompts, settings.samples_per_prompt, sampling, validation=True)
        _, summaries = self._collect(order)
        self._check_scores(summaries, "validation")
        self._meter.add(validation_metrics(summaries, prompts, settings.samples_per_prompt))

    def _refill(
        self, first: Order, samples: list[Sample], summaries: list[Summary]
    ) -> tuple[list[Sample], list[Summary]]:
        """Dynamic sampling. A new group with signal takes the number of one without, so the step keeps its size."""
        scores = [summary.reward for summary in summaries if summary.reward is not None]
        if not scores:  # the run is about to stop
            return samples, summaries
        size, limit = len(first.prompts), self._config.algorithm.refill_rounds
        vacant, tried, rounds = sorted(set(range(size)) - set(groups_with_signal(summaries))), size, 0
        failed = len(summaries) - len(scores)
        while vacant and rounds < limit:
            rounds += 1
            prompts = self._stream.refill(first.step, rounds, refill_size(len(vacant), size - len(vacant), tried, size))
            new_samples, new_summaries = self._collect(replace(first, prompts=prompts, round=rounds))
            place = dict(zip(groups_with_signal(new_summaries), vacant, strict=False))
            filled, vacant, tried = set(place.values()), vacant[len(place) :], tried + len(prompts)
            samples = [sample for sample in samples if sample.group not in filled]
            samples += [replace(new, group=place[new.group]) for new in new_samples if new.group in place]
            summaries = [summary for summary in summaries if summary.group not in filled]
            summaries += [new._replace(group=place[new.group]) for new in new_summaries if new.group in place]
            failed += sum(new.reward is None for new in new_summaries)
        if vacant:
            self._display.say(
                f"warning: in step {first.step}, {len(vacant)} of {size} groups still have equal scores after "
                f"{limit} refill(s) (algorithm.refill_rounds)."
            )
        counts = {"rounds": rounds, "prompts": tried - size, "unfilled": len(vacant), "failed": failed}
        self._meter.add({f"refill/{name}": n for name, n in counts.items()} | {"refill/score_before": fmean(scores)})
        return samples, summaries

    def _collect(self, order: Order) -> tuple[list[Sample], list[Summary]]:
        """This rank's scored samples, and the summaries of all ranks'."""
        harvest = self._harvest(order)
        samples, greedy = harvest.samples, harvest.greedy
        if not order.validation:
            self._meter.metrics["timing_s/gen"] -= harvest.reward_wait
            self._meter.metrics["timing_s/reward"] += harvest.reward_wait
        if self._judge:
            self._handoff.to_trainer()
            with self._meter.phase("reward_model"):
                both = self._judge.score(samples + greedy, order.prompts)
            samples, greedy = both[: len(samples)], both[len(samples) :]
        samples = with_baselines(samples, greedy)
        parts = self._mesh.world.gather([sample.summary() for sample in samples])
        return samples, [summary for part in parts for summary in part]

    def _harvest(self, order: Order) -> Harvest:
        """Engines that fail are started again."""
        if not self._handoff.generating:  # the reward model had the GPUs
            self._handoff.to_rollout()
        restarts = 0
        while True:
            with self._meter.phase("testing" if order.validation else "gen"):
                harvest = self._rollout.collect(order)
                failure = next(filter(None, self._mesh.world.gather(harvest.failure)), None)
            if failure is None:
                return harvest
            if any(self._mesh.world.gather(harvest.interrupted)) or restarts == self._config.rollout.sglang.restarts:
                self._handoff.to_trainer()  # the save that follows needs the GPUs
                raise RolloutError(f"After {restarts} restart(s) (rollout.sglang.restarts): {failure}")
            restarts += 1
            self._meter.metrics["rollout/restarts"] += 1
            self._display.say(f"warning: starting the engine again. {failure}")
            self._handoff.recover()

    def _check_scores(self, summaries: list[Summary], when: str) -> None:
        if errors := Counter(summary.error for summary in summaries if summary.reward is None):
            cause = f"{errors.most_common(1)[0][0]}. Tracebacks are in {run_folder(self._config) / 'logs'}."
            if errors.total() == len(summaries):
                raise RunError(f"In {when}, none of the {len(summaries)} responses could be scored: {cause}")
            self._display.say(
                f"warning: in {when}, {errors.total()} of {len(summaries)} responses could not be scored: {cause}"
            )

    def _dump(self, step: int, samples: list[Sample]) -> None:
        world = self._mesh.world
        parts = world.exchange([samples if rank == 0 else [] for rank in range(world.size)])
        if world.rank == 0:
            ordered = sorted((sample for part in parts for sample in part), key=lambda sample: sample.group)
            write_step(run_folder(self._config) / "rollouts", step, ordered)
