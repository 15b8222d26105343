"""The live rollout source: which prompts run, and which of their groups make a step."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Protocol

from rlmega.batch.groups import groups_with_signal, lowest_score, penalised, refill_size, with_baselines
from rlmega.batch.sample import Sample, Summary
from rlmega.config import Config
from rlmega.data.prompts import Prompt, PromptStream
from rlmega.distributed.world import World
from rlmega.errors import InputError, RolloutError
from rlmega.inference.engine import Sampling
from rlmega.rewards.score import check_extras
from rlmega.rollout.request import RolloutRequest, RolloutResult
from rlmega.rollout.scheduler import Scheduler
from rlmega.rollout.source import Scored


class Host(Protocol):
    """What the trainer does for the source. All ranks call it together."""

    def generating(self, validation: bool) -> contextlib.AbstractContextManager[None]:
        """Inside, the engine has the GPUs."""

    def restart_engines(self) -> None: ...

    def reward_model_scores(self, samples: list[Sample], prompts: Sequence[Prompt]) -> list[Sample]:
        """The samples, with the reward model's score added, if there is one."""

    def note_reward_wait(self, seconds: float) -> None: ...

    def add_metrics(self, metrics: Mapping[str, float]) -> None: ...

    def say(self, text: str) -> None: ...


class LiveSource:
    def __init__(
        self, config: Config, prompts: Sequence[Prompt], scheduler: Scheduler, world: World, host: Host
    ) -> None:
        self._config = config
        self._stream = PromptStream(prompts, config.data, config.trainer.seed)
        self._scheduler = scheduler
        self._world = world
        self._host = host
        self._penalises = config.reward.on_failure == "lowest"
        self._extras: dict[str, None] = {}  # the names so far, in order

    def collect(self, step: int) -> Scored:
        settings = self._config.rollout
        sampling = Sampling(settings.max_response_tokens, settings.temperature, settings.top_p, settings.top_k)
        greedy = self._config.algorithm.advantage == "remax"
        request = RolloutRequest(step, self._stream.batch(step), settings.samples_per_prompt, sampling, greedy=greedy)
        scored = self._score(request)
        if self._config.algorithm.refill_rounds:
            scored = self._refill(request, scored)
        return Scored(*self._settle(request, scored), scored.generated)

    def validate(self, step: int, prompts: Sequence[Prompt]) -> list[Summary]:
        settings = self._config.rollout.val
        limit = self._config.rollout.max_response_tokens
        sampling = Sampling(limit, settings.temperature, settings.top_p, settings.top_k)
        return self._score(
            RolloutRequest(step, prompts, settings.samples_per_prompt, sampling, validation=True)
        ).summaries

    def _settle(self, request: RolloutRequest, scored: Scored) -> tuple[list[Sample], list[Summary]]:
        """This rank's samples and all summaries, once failures have their score. If all have failed, they get none."""
        if not self._penalises or all(summary.reward is None for summary in scored.summaries):
            return scored.samples, scored.summaries
        lowest = lowest_score(scored.generated)
        samples = [replace(each, reward=lowest) if each.summary().failed_response else each for each in scored.samples]
        if request.greedy:
            samples = [replace(each, baseline=lowest) if each.baseline is None else each for each in samples]
        return samples, penalised(scored.summaries, lowest)

    def _refill(self, first: RolloutRequest, scored: Scored) -> Scored:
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
            new = self._score(replace(first, prompts=prompts, round=rounds))
            scored.generated += new.generated
            places = dict(zip(groups_with_signal(self._as_trained(new.summaries, scored)), vacant, strict=False))
            scored = _with_groups(scored, new, places)
            vacant = vacant[len(places) :]
            tried += len(prompts)
            failed += sum(bool(summary.error) for summary in new.summaries)
        if vacant:
            self._host.say(
                f"warning: in step {first.step}, {len(vacant)} of {size} groups still have equal scores after "
                f"{limit} refill(s) (algorithm.refill_rounds)."
            )
        score = fmean(each.reward for each in self._as_trained(before, scored) if each.reward is not None)
        counts = {"rounds": rounds, "prompts": tried - size, "unfilled": len(vacant), "failed": failed}
        self._host.add_metrics({f"refill/{name}": n for name, n in counts.items()} | {"refill/score_before": score})
        return scored

    def _as_trained(self, summaries: list[Summary], step: Scored) -> list[Summary]:
        """With the score that failures would get if the step ended here."""
        return penalised(summaries, lowest_score(step.generated)) if self._penalises else summaries

    def _score(self, request: RolloutRequest) -> Scored:
        """Failures have no reward yet."""
        result = self._generate(request)
        if not request.validation:
            self._host.note_reward_wait(result.reward_wait)
        both = self._host.reward_model_scores(result.samples + result.greedy, request.prompts)
        samples = both[: len(result.samples)]
        greedy = both[len(result.samples) :]
        samples = with_baselines(samples, [each for each in greedy if not (each.error and self._penalises)])
        summaries = self._gather(samples)
        generated = summaries + (self._gather(greedy) if request.greedy else [])
        self._check_extras(request, generated)
        return Scored(samples, summaries, generated)

    def _gather(self, samples: list[Sample]) -> list[Summary]:
        parts = self._world.gather([sample.summary() for sample in samples])
        return [summary for part in parts for summary in part]

    def _generate(self, request: RolloutRequest) -> RolloutResult:
        """Engines that fail are started again."""
        restarts = 0
        while True:
            with self._host.generating(request.validation):
                with self._world.together():
                    result = self._scheduler.run(request)
                failure = next(filter(None, self._world.gather(result.failure)), None)
            if failure is None:
                return result
            if any(self._world.gather(result.final)):
                raise RolloutError(failure)
            if restarts == self._config.rollout.sglang.restarts:
                raise RolloutError(f"After {restarts} restart(s) (rollout.sglang.restarts): {failure}")
            restarts += 1
            self._host.say(f"warning: starting the engine again. {failure}")
            self._host.restart_engines()

    def _check_extras(self, request: RolloutRequest, summaries: Sequence[Summary]) -> None:
        """Stops the run once it has seen too many names."""
        for summary in summaries:
            if summary.extras.keys() - self._extras.keys():
                self._extras |= dict.fromkeys(summary.extras)
                try:
                    check_extras(self._extras, request.prompts[summary.group].row.place)
                except InputError as error:
                    raise RolloutError(str(error)) from None


def _with_groups(step: Scored, new: Scored, places: dict[int, int]) -> Scored:
    """The step, with some new groups in the place of its own. `places` gives each of those its number in the step."""
    replaced = set(places.values())
    samples = [sample for sample in step.samples if sample.group not in replaced]
    samples += [replace(each, group=places[each.group]) for each in new.samples if each.group in places]
    summaries = [summary for summary in step.summaries if summary.group not in replaced]
    summaries += [each._replace(group=places[each.group]) for each in new.summaries if each.group in places]
    return Scored(samples, summaries, step.generated)
