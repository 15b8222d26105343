"""The Run: all that a loop gets for nothing."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.config import Config
from rlmega.data.order import PromptStream
from rlmega.errors import UsageError
from rlmega.runs.inputs import Inputs, RowInputs
from rlmega.runs.journal import Journal
from rlmega.runs.profile import profiling
from rlmega.runs.resume import Start
from rlmega.trainer import own_samples
from rlmega.trainer.batches import add_staleness, new_batch, plan_for
from rlmega.trainer.engine_gap import EngineGap
from rlmega.trainer.feeds import Feed
from rlmega.trainer.parts import Parts
from rlmega.trainer.role import Role
from rlmega.trainer.stops import Stops, due
from rlmega.trainer.teachers import Teachers

Validation = Callable[[], Mapping[str, float] | None]


class Run:
    """Every rank runs the same loop. `log`, `say` and the attributes need no other rank, and all else needs all."""

    def __init__(
        self,
        parts: Parts,
        inputs: Inputs,
        start: Start,
        feed: Feed | None,
        teachers: Teachers | None,
        stops: Stops,
        journal: Journal,
    ) -> None:
        self.config: Config = parts.config
        self.state: dict[str, Any] = start.state  # saved with each step, and resumed
        self.is_main = parts.mesh.world.rank == 0
        self._parts = parts
        self._inputs = inputs
        self._start = start
        self._feed = feed
        self._teachers = teachers
        self._stops = stops
        self._journal = journal
        self._lockstep = parts.lockstep
        self._gap = EngineGap(parts)
        names = [*(name for name in self.config.loop.models or () if name != "teacher"), *inputs.others]
        self._roles = {name: Role(name, parts, self._gap) for name in names}
        self._rows = inputs.rows if isinstance(inputs, RowInputs) else ()
        self._row_stream = PromptStream(
            self._rows, self.config.data, self.config.trainer.seed, inputs.census, start.earlier_mixes
        )
        self._validate: Validation | None = None
        self._logged: dict[str, float] = {}  # by the loop, and not yet written
        self._has_begun = False
        self._collected = False  # in this step
        self._step_began_at = 0.0

    @property
    def actor(self) -> Role:
        return self.model("actor")

    @property
    def critic(self) -> Role:
        return self.model("critic")

    @property
    def reference(self) -> Role:
        return self.model("reference")

    @property
    def teacher(self) -> Teachers:
        if not self._teachers:
            raise UsageError('The loop uses run.teacher, and asked open_run for none. Add "teacher" to `models`.')
        return self._teachers

    def model(self, name: str) -> Role:
        if name not in self._roles:
            raise UsageError(
                f"The loop uses the model {name!r}, and asked open_run only for {', '.join(self._roles)}. "
                "Add it to `models`."
            )
        return self._roles[name]

    @property
    def tokenizer(self) -> Any:
        return self._inputs.policy.tokenizer(self.config.model.trust_remote_code)

    @property
    def val_rows(self) -> Sequence[dict[str, Any]]:
        """The rows of data.val_files, for a run of `data="rows"`."""
        return self._inputs.val_rows if isinstance(self._inputs, RowInputs) else ()

    def steps(self, validate: Validation | None = None) -> Iterator[int]:
        """The steps that are still to run, counted from 1. After each it saves, syncs the weights, validates and logs.

        `validate` is called whenever a validation is due, and its metrics are logged.
        """
        if self._has_begun:
            raise UsageError("A run has one loop over run.steps(). Put every phase of the method inside it.")
        self._has_begun = True
        self._validate = validate
        self._begin()
        remaining = self._stops.steps()
        while True:
            with self._lockstep.call("the next step"):
                self._parts.step = next(remaining, None)
            if self._parts.step is None:
                return
            self._collected = False
            step = self._parts.step
            with profiling(self.config, step, self._parts.mesh, self.say):
                self._step_began_at = self._parts.metrics.clock()
                yield step
                self._end_step()
            self._validate_and_log(step)

    def collect(self) -> Batch:
        """This replica's part of the step's scored groups, or of its examples. The trainer then has the GPUs."""
        step = self._current_step("run.collect")
        if not self._feed:
            raise UsageError('A run of data="rows" collects nothing. Give your own samples to run.make_batch.')
        if self._collected:
            raise UsageError("run.collect was called twice in one step. Raise data.prompts_per_step for more samples.")
        self._collected = True
        with self._lockstep.call("run.collect"):
            batch = self._feed.collect(step)
            self._gap.batch = batch if self.config.loop.data == "prompts" and batch.plan else None
            self._stops.safe_point()
        return batch

    def rows(self) -> list[dict[str, Any]]:
        """The step's rows of data.train_files, for a run of `data="rows"`. Every rank gets all of them."""
        step = self._current_step("run.rows")
        if not self._rows:
            raise UsageError('run.rows needs data.train_files, and a run that was opened with data="rows".')
        return self._row_stream.batch(step)

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        """This replica's part of the loop's own samples. Every rank must give the same ones."""
        parts = self._parts
        samples = own_samples.checked(list(samples), list(parts.models.values()))
        with self._lockstep.call(f"a batch of {len(samples)} samples ({own_samples.digest(samples)})"):
            summaries = [sample.summary() for sample in samples]
            plan = plan_for(parts.actor, summaries, self.config.algorithm.updates_per_step)
            if parts.step:
                tokens = sum(summary.prompt_tokens + summary.response_tokens for summary in summaries)
                parts.metrics.values["perf/total_num_tokens"] += tokens
            batch = new_batch(samples, plan, parts.mesh, self._lockstep)
        drawn = [each.logprobs is not None for sample in samples for each in sample.episode]
        if any(drawn):
            add_staleness(batch, parts.step or self._stops.trained + 1, self.config)
        if "old_logprobs" in batch and not all(drawn):  # what no engine drew counts as fresh
            engines = batch["old_logprobs"]
            batch["old_logprobs"] = torch.where(engines.isnan(), self.actor.logprobs(batch), engines)
        return batch

    @overload
    def total(self, value: Tensor) -> Tensor: ...
    @overload
    def total(self, value: float) -> float: ...
    def total(self, value: Tensor | float) -> Tensor | float:
        """The sum over all replicas."""
        if isinstance(value, Tensor):
            return self._lockstep.total(value)
        return float(self._lockstep.total(torch.tensor(value, dtype=torch.float64)))

    def gather(self, tensor: Tensor) -> Tensor:
        """All replicas' vectors, one after another."""
        return torch.cat(self._lockstep.gather(torch.atleast_1d(tensor)))

    def log(self, metrics: Mapping[str, float | Tensor]) -> None:
        """Adds to the step's metrics, or outside the loop to those of the nearest step. The first rank's count."""
        if not isinstance(metrics, Mapping):
            raise UsageError(f"run.log takes a dict of names and numbers, and is given {metrics!r:.80}.")
        for name, value in metrics.items():
            if not isinstance(name, str) or name == "step":
                raise UsageError(f"run.log cannot take the name {name!r}. Choose another.")
            try:
                self._logged[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                found = f"has the shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.80}"
                raise UsageError(f"run.log takes single numbers, and {name} {found}.") from None
        self._parts.metrics.add(self._logged)

    def say(self, text: str) -> None:
        """Shows the first rank's text on the terminal. What is printed goes to the rank's log."""
        self._parts.display.say(str(text))

    def close(self) -> None:
        """Saves what a loop that was left early has trained. open_run calls this."""
        with self._lockstep.call("the end of its loop"):
            left_in_mid_step = self._parts.step is not None and self._stops.weights_have_moved
        if left_in_mid_step:
            self._validate_and_log(self._end_step())
        with self._lockstep.call("the end of the run"):
            self._journal.amend(self._stops.trained, self._logged)
            self._stops.finish()

    def _current_step(self, caller: str) -> int:
        if self._parts.step is None:
            raise UsageError(f"{caller} can be called only inside `for step in run.steps()`.")
        return self._parts.step

    def _begin(self) -> None:
        parts = self._parts
        with self._lockstep.call("run.steps"):
            parts.handoff.version = self._start.step
            parts.handoff.to_engine()
            parts.metrics.take()  # start-up belongs to no step
            parts.metrics.add(self._logged)
            parts.watchdog.can_save = True
        if not self._start.logged:  # the step that the run starts from has yet to be validated and logged
            parts.metrics.add(self._start.manifest.get("metrics", {}))
            self._validate_and_log(self._start.step)

    def _end_step(self) -> int:
        """Returns its number."""
        parts = self._parts
        step = self._current_step("the end of a step")
        _check_state(self.state)
        if self._gap.batch:  # the actor has not run, as in the critic's warm-up
            self.actor.forward(self._gap.batch)
        with self._lockstep.call("the end of a step"):
            for role in self._roles.values():
                role.end_step()
            if self._teachers:
                self._teachers.end_step()
            parts.step = None
            position = self._feed.position() if self._feed else None
            self._stops.updated(step, self.state, position)  # a checkpoint is written in the background
            parts.handoff.version = step
            parts.handoff.to_engine()  # with the new weights
            seconds = parts.metrics.clock() - self._step_began_at
            throughput = parts.metrics.values["perf/total_num_tokens"] / seconds / parts.mesh.world.size
            parts.metrics.add({"timing_s/step": seconds, "perf/throughput": throughput})
        return step

    def _validate_and_log(self, step: int) -> None:
        parts = self._parts
        trainer = self.config.trainer
        if due(step, parts.last_step, trainer.validate_every) and (step or trainer.validate_first):
            if self._feed and self._inputs.validates:
                with self._lockstep.call("validation"):
                    parts.metrics.add(self._feed.validate(step))
            if self._validate:
                self.log(self._validate() or {})
        with self._lockstep.call("logging a step"):
            self._journal.log(step)
            self._logged = {}


def _check_state(state: dict[str, Any]) -> None:
    """It is saved as JSON, so that a checkpoint holds no code."""
    for name, value in state.items():
        try:
            restored = json.loads(json.dumps({name: value}))
            survives = restored == {name: value} or repr(restored) == repr({name: value})  # NaN equals nothing
        except (TypeError, ValueError):
            survives = False
        if not survives:
            raise UsageError(
                f"run.state[{name!r}] cannot be saved as it is. Use numbers, text, lists and dicts with text as keys."
            )
