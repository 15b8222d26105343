"""The way into a run: `load_config`, `parse_config` and `open_run`. Nothing here imports torch until it must."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rlmega.config import Config, load
from rlmega.config.loop import DataKind, ModelSpec
from rlmega.distributed.exits import report_uncaught_errors
from rlmega.distributed.launch import Placement

if TYPE_CHECKING:
    from rlmega.plan.scenario import Scenario
    from rlmega.runs.inputs import Inputs
    from rlmega.trainer.run import Run


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A YAML file or a recipe's name, with `key=value` overrides, as a config for a loop of your own."""
    report_uncaught_errors()
    return load.load_config(path, overrides, trainer=None)


def parse_config(arguments: Sequence[str] | None = None) -> Config:
    """The config of the command line, which is `--config FILE [key=value ...]`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML file, or a recipe such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as trainer.steps=10")
    options = parser.parse_intermixed_args(arguments)
    return load_config(options.config, options.overrides)


@contextlib.contextmanager
def open_run(
    config: Config, models: Sequence[str | ModelSpec] = ("actor",), data: DataKind = "prompts"
) -> Iterator["Run"]:
    """Checks everything, loads the models, and resumes if the run's folder holds a checkpoint.

    `data` says what data.train_files hold: `prompts` to generate from, SFT's `examples`, or plain `rows`.
    A rank that only generates (rollout.gpus) does not return from here: it exits when the others end the run.
    """
    from rlmega.plan.launch import launch_warnings
    from rlmega.runs.display import open_display
    from rlmega.trainer.arrival import arrive
    from rlmega.trainer.needs import for_loop

    report_uncaught_errors()
    config = for_loop(config, models, data)
    with arrive(config) as arrival:
        inputs = arrival.inputs
        start = arrival.start
        watchdog = arrival.watchdog
        placement = arrival.meeting.placement
        with open_display(
            config.run_folder / "logs", placement.rank, inputs.steps, start.step, watchdog.request
        ) as display:
            watchdog.say = display.say
            if start.step > inputs.steps or (start.step == inputs.steps and start.logged):
                for change in start.changes:
                    display.say(f"changed  {change}")
                display.say(f"This run has finished: see {start.checkpoint}. To go on, raise trainer.steps.")
                if config.loop.built_in:  # a user's code after its loop may still need the models
                    yield cast("Run", _Finished(config))
                    return
            if placement.rank >= placement.ranks - config.rollout_ranks:
                from rlmega.trainer.rollout_rank import serve_rollouts

                raise SystemExit(serve_rollouts(config, arrival))
            scenario = scenario_of(config, inputs, placement)
            for warning in (*inputs.warnings, *inputs.data_warnings, *launch_warnings(scenario)):
                display.say(warning)
            if config.trainer.profile_step and not start.step < config.trainer.profile_step <= inputs.steps:
                display.say(
                    f"warning: no effect, since steps {start.step + 1} to {inputs.steps} run: trainer.profile_step."
                )
            from rlmega.trainer.job import Job  # Megatron is slow and loud to import, so it waits until here

            with Job(scenario, arrival, display).running() as run:
                yield run


@dataclass
class _Finished:
    config: Config

    def steps(self) -> Iterator[Any]:
        return iter(())


def scenario_of(config: Config, inputs: "Inputs", placement: Placement) -> "Scenario":
    from rlmega.plan import launch
    from rlmega.plan.scenario import Cluster, Scenario, largest_step

    cluster = Cluster(placement.ranks, placement.local_ranks, launch.gpu_memory(placement.local_rank))
    work = inputs.replayed if config.replays else largest_step(config, inputs.policy.hf.vocab_size)
    backend = inputs.backend if config.loop.data == "prompts" else None
    critic = inputs.critic.family if inputs.critic else None
    reward = inputs.reward_model.source.family if inputs.reward_model else None
    teachers = tuple(source.family for source in inputs.teachers)
    return Scenario(config, cluster, work, backend, inputs.policy.family, critic, reward, teachers)
