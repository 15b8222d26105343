"""The generating half of a step: from prompts to each replica's scored samples, and validation."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import NoReturn

from rlmega.algorithms.objective import skips_equal_scores
from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.groups import groups_with_signal, lowest_score, penalised, refill_size, with_baselines
from rlmega.batch.sample import Sample, Summary
from rlmega.config import Config
from rlmega.config.rl_checks import recipe_warnings
from rlmega.data.prompts import PromptStream
from rlmega.errors import InputError, RolloutError
from rlmega.rollout.dumps import write_step
from rlmega.rollout.grading import Grading
from rlmega.rollout.metrics import rollout_metrics, validation_metrics
from rlmega.rollout.request import Rollout, RolloutRequest, RolloutResult, Sampling
from rlmega.runs.display import Display
from rlmega.runs.folder import run_folder
from rlmega.runs.metrics import Metrics
from rlmega.trainer.batches import deal
from rlmega.trainer.handoff import Handoff
from rlmega.trainer.preflight import Inputs
from rlmega.trainer.reward_model import RewardModel


@dataclass
class _Scored:
    """The groups of a step or of a validation. Failures have no reward yet."""

    samples: list[Sample]  # this rank's
    summaries: list[Summary]  # of all ranks' samples
    generated: list[Summary]  # those, the greedy responses, and whatever dynamic sampling has thrown away


class Sampler:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        rollout: Rollout,
        handoff: Handoff,
        judge: RewardModel | None,
        meter: Metrics,
        display: Display,
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._rollout = rollout
        self._handoff = handoff
        self._judge = judge
        self._meter = meter
        self._display = display
        self._mesh = handoff.actor.mesh
        self._stream = PromptStream(inputs.train, config.data, config.trainer.seed)
        self._grading = Grading(config, display.say)
        self._penalises = config.reward.on_failure == "lowest" and not config.replays  # a dump holds final rewards
        for warning in recipe_warnings(config):
            display.say(f"warning: {warning}")

    def generate(self, step: int) -> Batch:
        """Every rank learns all lengths and scores. Tokens go only to the replica that trains on them."""
        config = self._config
        settings = self._config.rollout
        prompts = [] if config.replays else self._stream.batch(step)
        sampling = Sampling(settings.max_response_tokens, settings.temperature, settings.top_p, settings.top_k)
        request = RolloutRequest(
            step, prompts, settings.samples_per_prompt, sampling, greedy=config.algorithm.advantage == "remax"
        )
        scored = self._collect(request)
        if config.algorithm.refill_rounds and not config.replays:
            scored = self._refill(request, scored)
        samples, summaries = self._settle(request, scored)
        if settings.dump:
            self._dump(step, samples)
        self._check_scores(request, summaries, scored.generated)
        self._meter.add(rollout_metrics(summaries))

        mesh = self._mesh
        flops = self._inputs.policy.family.flops()
        algorithm = config.algorithm
        busy = set(groups_with_signal(summaries)) if skips_equal_scores(algorithm) else None
        plan = plan_updates(
            summaries, algorithm.updates_per_step, mesh.replicas, flops, config.actor.share_prompts, busy
        )
        return deal(samples, plan, mesh)

    def validate(self, step: int) -> None:
        prompts = self._inputs.val
        settings = self._config.rollout.val
        sampling = Sampling(
            self._config.rollout.max_response_tokens, settings.temperature, settings.top_p, settings.top_k
        )
        request = RolloutRequest(step, prompts, settings.samples_per_prompt, sampling, validation=True)
        summaries = self._collect(request).summaries
        self._check_scores(request, summaries, summaries)
        self._meter.add(validation_metrics(summaries, lowest_score(summaries), settings.samples_per_prompt))

    def _settle(self, request: RolloutRequest, scored: _Scored) -> tuple[list[Sample], list[Summary]]:
        """This rank's samples and all summaries, once failures have their score. If all have failed, they get none."""
        if not self._penalises or all(summary.reward is None for summary in scored.summaries):
            return scored.samples, scored.summaries
        lowest = lowest_score(scored.generated)
        samples = [replace(each, reward=lowest) if each.summary().failed_response else each for each in scored.samples]
        if request.greedy:
            samples = [replace(each, baseline=lowest) if each.baseline is None else each for each in samples]
        return samples, penalised(scored.summaries, lowest)

    def _refill(self, first: RolloutRequest, scored: _Scored) -> _Scored:
        """Dynamic sampling. A new group with signal takes the number of one without, so the step keeps its size."""
        before = scored.summaries
        if all(summary.reward is None for summary in before):  # the run is about to stop, or to pass this step over
            return scored
        size = len(first.prompts)
        limit = self._config.algorithm.refill_rounds
        vacant = sorted(set(range(size)) - set(groups_with_signal(self._as_trained(before, scored))))
        tried = size
        rounds = 0
        failed = sum(bool(summary.error) for summary in before)
        while vacant and rounds < limit:
            rounds += 1
            prompts = self._stream.refill(first.step, rounds, refill_size(len(vacant), size - len(vacant), tried, size))
            new = self._collect(replace(first, prompts=prompts, round=rounds))
            scored.generated += new.generated
            places = dict(zip(groups_with_signal(self._as_trained(new.summaries, scored)), vacant, strict=False))
            scored = _with_groups(scored, new, places)
            vacant = vacant[len(places) :]
            tried += len(prompts)
            failed += sum(bool(summary.error) for summary in new.summaries)
        if vacant:
            self._display.say(
                f"warning: in step {first.step}, {len(vacant)} of {size} groups still have equal scores after "
                f"{limit} refill(s) (algorithm.refill_rounds)."
            )
        score = fmean(each.reward for each in self._as_trained(before, scored) if each.reward is not None)
        counts = {"rounds": rounds, "prompts": tried - size, "unfilled": len(vacant), "failed": failed}
        self._meter.add({f"refill/{name}": n for name, n in counts.items()} | {"refill/score_before": score})
        return scored

    def _as_trained(self, summaries: list[Summary], step: _Scored) -> list[Summary]:
        """With the score that failures would get if the step ended here."""
        return penalised(summaries, lowest_score(step.generated)) if self._penalises else summaries

    def _collect(self, request: RolloutRequest) -> _Scored:
        harvest = self._harvest(request)
        samples = harvest.samples
        greedy = harvest.greedy
        if not request.validation:
            self._meter.metrics["timing_s/gen"] -= harvest.reward_wait
            self._meter.metrics["timing_s/reward"] += harvest.reward_wait
        if self._judge:
            self._handoff.to_trainer()
            with self._meter.phase("reward_model"):
                both = self._judge.score(samples + greedy, request.prompts)
            samples, greedy = both[: len(samples)], both[len(samples) :]
        samples = with_baselines(samples, [each for each in greedy if not (each.error and self._penalises)])
        summaries = self._gather(samples)
        generated = summaries + (self._gather(greedy) if request.greedy else [])
        if not self._config.replays:
            try:
                self._grading.check_extras(request, generated)
            except InputError as error:
                self._stop(str(error))
        return _Scored(samples, summaries, generated)

    def _gather(self, samples: list[Sample]) -> list[Summary]:
        parts = self._mesh.world.gather([sample.summary() for sample in samples])
        return [summary for part in parts for summary in part]

    def _harvest(self, request: RolloutRequest) -> RolloutResult:
        """Engines that fail are started again."""
        if not self._handoff.generating:  # the reward model had the GPUs
            self._handoff.to_rollout()
        restarts = 0
        while True:
            with self._meter.phase("testing" if request.validation else "gen"):
                with self._mesh.world.together():
                    harvest = self._rollout.collect(request)
                failure = next(filter(None, self._mesh.world.gather(harvest.failure)), None)
            if failure is None:
                return harvest
            if any(self._mesh.world.gather(harvest.interrupted or not harvest.restartable)):
                self._stop(failure)
            if restarts == self._config.rollout.sglang.restarts:
                self._stop(f"After {restarts} restart(s) (rollout.sglang.restarts): {failure}")
            restarts += 1
            self._meter.metrics["rollout/restarts"] += 1
            self._display.say(f"warning: starting the engine again. {failure}")
            self._handoff.recover()

    def _check_scores(self, request: RolloutRequest, kept: list[Summary], generated: list[Summary]) -> None:
        cause = self._grading.nothing_scored(request, kept)
        if cause:
            self._stop(cause)
        self._grading.report(request, generated)

    def _stop(self, cause: str) -> NoReturn:
        """All ranks come here together."""
        if self._handoff.generating:
            self._handoff.to_trainer()  # the save that follows needs the GPUs
        raise RolloutError(cause)

    def _dump(self, step: int, samples: list[Sample]) -> None:
        world = self._mesh.world
        parts = world.all_to_all([samples if rank == 0 else [] for rank in range(world.size)])
        with world.together("the dump"):
            if world.rank == 0:
                ordered = sorted((sample for part in parts for sample in part), key=lambda sample: sample.group)
                write_step(run_folder(self._config) / "rollouts", step, ordered)


def _with_groups(step: _Scored, new: _Scored, places: dict[int, int]) -> _Scored:
    """The step, with some new groups in the place of its own. `places` gives each of those its number in the step."""
    replaced = set(places.values())
    samples = [sample for sample in step.samples if sample.group not in replaced]
    samples += [replace(each, group=places[each.group]) for each in new.samples if each.group in places]
    summaries = [summary for summary in step.summaries if summary.group not in replaced]
    summaries += [each._replace(group=places[each.group]) for each in new.summaries if each.group in places]
    return _Scored(samples, summaries, step.generated)
