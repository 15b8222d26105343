"""Gives a run its batches from rollouts, and validates it."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlmega.algorithms.objective import skips_equal_scores
from rlmega.batch.batch import Batch
from rlmega.batch.groups import groups_with_signal, lowest_score
from rlmega.batch.sample import Sample, Summary
from rlmega.config.rl_checks import recipe_warnings
from rlmega.data.order import PromptStream
from rlmega.data.prompts import Prompt
from rlmega.rollout.fleet import Fleet
from rlmega.rollout.grading import Grading
from rlmega.rollout.live import LiveSource
from rlmega.rollout.metrics import rollout_metrics, staleness_metrics, validation_metrics
from rlmega.rollout.replay import ReplaySource
from rlmega.rollout.source import RolloutSource, Scored
from rlmega.runs.inputs import Inputs
from rlmega.runs.resume import Start
from rlmega.runs.samples import SampleKeeper
from rlmega.trainer.batches import add_staleness, all_to_all, new_batch, plan_for
from rlmega.trainer.parts import Parts
from rlmega.trainer.reward_model import RewardModel
from rlmega.trainer.teachers import Teachers


class RolloutFeed:
    """Every rank learns all lengths and scores. Tokens go only to the replica that trains on them."""

    def __init__(
        self,
        parts: Parts,
        inputs: Inputs,
        start: Start,
        fleet: Fleet | None,
        reward_model: RewardModel | None,
        teachers: Teachers | None,
    ) -> None:
        """Without engines it replays."""
        config = parts.config
        world = parts.mesh.world
        self._parts = parts
        self._val = inputs.val
        self._teachers = teachers
        self._unscored = inputs.census.unscored
        self._keeper = SampleKeeper(config, world, inputs.tokenizer, self._unscored.get("train", ()))
        self._grading = Grading(config, parts.display.say)
        host = _Host(parts, reward_model)
        prompts = PromptStream(inputs.train, config.data, config.trainer.seed, inputs.census, start.earlier_mixes)
        self._live = fleet and LiveSource(config, prompts, start.position, inputs.steps, fleet, world, host)
        self._source: RolloutSource = self._live or ReplaySource(
            config.replay_folder, inputs.policy.hf.vocab_size, inputs.replayed_routing(config), world
        )
        for warning in recipe_warnings(config):
            parts.display.say(f"warning: {warning}")

    def collect(self, step: int) -> Batch:
        parts = self._parts
        config = parts.config
        scored = self._source.collect(step)
        self._keeper.keep_step(step, scored)
        self._grading.check_scored(step, scored.summaries)
        self._grading.check_learning(step, scored.summaries)
        self._grading.report(step, scored.generated)
        metrics = rollout_metrics(scored.summaries, self._unscored.get("train", ()))
        parts.metrics.add(metrics | staleness_metrics(scored.summaries, step))

        skips = config.loop.built_in and skips_equal_scores(config.algorithm)
        busy = set(groups_with_signal(scored.summaries)) if skips else None
        plan = plan_for(parts.actor, scored.summaries, config.algorithm.updates_per_step, busy)
        samples = all_to_all(scored.samples, plan, parts.mesh)
        parts.handoff.expect(self._fullest_microbatch(scored.summaries, busy))
        parts.handoff.to_trainer()
        batch = new_batch(samples, plan, parts.mesh, parts.lockstep)
        add_staleness(batch, step, config)
        return batch

    def position(self) -> dict[str, Any] | None:
        return self._live.position() if self._live else None

    def validate(self, step: int) -> Mapping[str, float]:
        assert self._live
        scored = self._live.validate(step, self._val)
        summaries = scored.summaries
        self._keeper.keep_validation(step, scored)
        self._grading.check_scored(None, summaries)
        self._grading.report(None, summaries)
        size = self._parts.config.rollout.val.samples_per_prompt
        metrics = validation_metrics(summaries, lowest_score(summaries), size, self._unscored.get("val", ()))
        return metrics | self._held_out_kl(self._teachers, scored) if self._teachers else metrics

    def _held_out_kl(self, teachers: Teachers, scored: Scored) -> dict[str, float]:
        """Over the tokens of the responses that have a teacher, a step's worth at a time."""
        parts = self._parts
        config = parts.config
        taught = [each._replace(reward=0.0) for each in scored.summaries if config.teacher.path_for(each.data_source)]
        tokens = sum(each.loss_tokens for each in taught)
        if not tokens:
            return {}
        samples = [replace(each, reward=0.0) for each in scored.samples]
        responses = config.data.prompts_per_step * config.rollout.samples_per_prompt
        groups = max(responses // config.rollout.val.samples_per_prompt, 1)
        plan = plan_for(parts.actor, taught, math.ceil(len({each.group for each in taught}) / groups))
        total = 0.0
        parts.handoff.make_room_for(parts.actor)
        with parts.metrics.phase("testing"):
            for update in plan:
                own = all_to_all(samples, [update], parts.mesh)
                total += teachers.total_kl(new_batch(own, [update], parts.mesh, parts.lockstep))
        return {"val/distill_loss": total / tokens}

    def _fullest_microbatch(self, summaries: Sequence[Summary], busy: Container[int] | None) -> int:
        """About as many tokens as the actor's will have."""
        parts = self._parts
        sizes = [each.prompt_tokens + each.response_tokens for each in summaries if busy is None or each.group in busy]
        share = sum(sizes) // (parts.mesh.replicas * parts.config.algorithm.updates_per_step)
        return min(max([share, *sizes]), parts.actor.capacity)


class _Host:
    """The trainer, as the live source sees it."""

    def __init__(self, parts: Parts, reward_model: RewardModel | None) -> None:
        self._handoff = parts.handoff
        self._metrics = parts.metrics
        self._display = parts.display
        self._reward_model = reward_model
        self._runs_ahead = bool(parts.config.rollout_ranks or parts.config.rollout.max_staleness)
        self._counted_at: float | None = None  # when the engines' tokens last were, on their clock

    @contextlib.contextmanager
    def generating(self, validation: bool) -> Iterator[None]:
        self._handoff.to_engine()
        start = self._handoff.engine_clock()
        if self._counted_at is None:
            self._counted_at = start
        with self._metrics.phase("testing" if validation else "gen"):
            yield
        if validation:  # its tokens are not counted, so neither is its time
            self._counted_at += self._handoff.engine_clock() - start

    def note_loss(self, failure: str) -> None:
        self._metrics.values["rollout/restarts"] += 1
        self._display.say(f"warning: starting the engine again. {failure}")

    def restart_engines(self) -> None:
        self._handoff.restart_engines()

    def reward_model_scores(self, samples: list[Sample], prompts: Sequence[Prompt]) -> list[Sample]:
        if not self._reward_model:
            return samples
        self._handoff.to_trainer()
        with self._metrics.phase("reward_model"):
            return self._reward_model.score(samples, prompts)

    def note_generation(self, tokens: int, reward_wait: float) -> None:
        values = self._metrics.values
        values["timing_s/gen"] -= reward_wait
        values["timing_s/reward"] += reward_wait
        values["perf/generated_tokens"] += tokens
        if self._runs_ahead:  # the engines go on drawing after a step has its groups
            assert self._counted_at is not None
            now = self._handoff.engine_clock()
            values["timing_s/engines"] += now - self._counted_at
            self._counted_at = now
        seconds = values["timing_s/engines" if self._runs_ahead else "timing_s/gen"]
        values["rollout/tokens_per_s"] = values["perf/generated_tokens"] / seconds

    def show_progress(self, text: str) -> None:
        self._display.doing(text)

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        self._metrics.add(metrics)

    def say(self, text: str) -> None:
        self._display.say(text)
