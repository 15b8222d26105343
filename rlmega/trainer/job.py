"""Builds the parts of a run in the order that GPU memory allows, and takes them down again."""

import contextlib
import gc
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from rlmega.config.budget import AUTO
from rlmega.config.unused import unused_key_warnings
from rlmega.distributed.watchdog import Terminated
from rlmega.distributed.world import World, join_world, pick_device, pick_dtype
from rlmega.errors import PluginError, RlmegaError
from rlmega.inference.adapters import served_adapters
from rlmega.megatron.loading import Saved
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.model import Model
from rlmega.plan.launch import settle_budgets
from rlmega.plan.scenario import Scenario
from rlmega.rollout.fleet import Fleet
from rlmega.runs.display import Display
from rlmega.runs.folder import describe_run, remove_leftovers
from rlmega.runs.health import Health
from rlmega.runs.inputs import SFTInputs
from rlmega.runs.journal import Journal
from rlmega.runs.metrics import Metrics
from rlmega.runs.origins import keep_origins
from rlmega.runs.saver import Saver
from rlmega.runs.trackers import TRACKERS, Tracker
from rlmega.trainer.arrival import Arrival
from rlmega.trainer.backends import open_inference, open_task, probe_of
from rlmega.trainer.example_feed import ExampleFeed
from rlmega.trainer.feeds import Feed
from rlmega.trainer.handoff import Handoff, Inference
from rlmega.trainer.launch_checks import check_job, check_same_job
from rlmega.trainer.lockstep import Lockstep
from rlmega.trainer.needs import needed_models
from rlmega.trainer.parts import Parts
from rlmega.trainer.reward_model import RewardModel
from rlmega.trainer.rollout_feed import RolloutFeed
from rlmega.trainer.run import Run
from rlmega.trainer.separate import Links, SeparateHandoff
from rlmega.trainer.stops import Stops
from rlmega.trainer.teachers import Teachers


def moves_memory(device: torch.device) -> bool:
    """On a CPU there is nowhere to offload to."""
    return device.type == "cuda"


class Job:
    """A training rank's life, from joining the others to leaving them."""

    def __init__(self, scenario: Scenario, arrival: Arrival, display: Display) -> None:
        self._scenario = scenario
        self._config = scenario.config
        self._meeting = arrival.meeting
        self._inputs = arrival.inputs
        self._start = arrival.start
        self._watchdog = arrival.watchdog
        self._display = display
        self._stack = contextlib.ExitStack()
        self._links: Links | None = None  # to the engines, if those have their own GPUs

    @contextlib.contextmanager
    def running(self) -> Iterator[Run]:
        world = self._join()
        stops = None
        leaving = None
        try:
            with self._stack, self._watchdog.blaming():
                self._check_job(world)
                parts, feed, teachers, trackers = self._build(world)
                saver = self._open_saver(parts)
                stops = Stops(parts, saver, self._start.state)
                journal = Journal(parts.metrics, trackers, saver, self._display, world)
                run = Run(parts, self._inputs, self._start, feed, teachers, stops, journal)
                try:
                    with stops.saving_on_failure(), parts.lockstep.sharing_failures(), _closing(run):
                        yield run
                except SystemExit as error:  # on a signal, or from the loop, and either way on every rank
                    leaving = error
                saver.finish()
                if not leaving:
                    saver.name_the_best()
                self._watchdog.part()
        except RlmegaError:
            if stops and stops.failed_together:
                world.barrier()  # a launcher ends every rank once one has failed, and the first is closing its trackers
            raise
        else:
            world.barrier()  # not after an error, when the others may be inside a collective
            if self._links:
                self._links.dismiss(int(leaving.code or 0) if leaving else 0)
        finally:
            if self._links:
                self._links.close()
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
        if leaving:
            raise leaving

    def _join(self) -> World:
        placement = self._meeting.placement
        world = join_world(self._meeting, pick_device(placement), range(placement.ranks - self._config.rollout_ranks))
        world.explain = self._watchdog.explain
        return world

    def _check_job(self, world: World) -> None:
        nodes = self._meeting.nodes
        pids = enumerate(world.gather(os.getpid()))
        self._watchdog.watch_processes({rank: pid for rank, pid in pids if nodes[rank] == world.site.node})
        check_same_job(self._config, self._inputs, self._start, self._meeting)
        if self._config.rollout_ranks:  # so that the engines start beside what follows
            self._links = Links(self._config, self._meeting, world, self._watchdog.request)
        check_job(self._config, self._inputs, self._start, world)
        keep_origins(self._config, self._inputs, self._start, world)

    def _build(self, world: World) -> tuple[Parts, Feed | None, Teachers | None, list[Tracker]]:
        config = self._config
        inputs = self._inputs
        dtype = pick_dtype(config.model.dtype, world.device)
        staged = moves_memory(world.device)
        self._introduce(world, dtype)
        if world.rank == 0:
            remove_leftovers(config.run_folder)

        inference = None
        if self._scenario.shares_gpus:
            self._announce("starting the rollout engine")  # SGLang goes on starting beside what follows
            task = open_task(config, inputs, self._watchdog, self._stack, scores=world.rank % config.rollout.tp == 0)
            inference = open_inference(config, inputs, task, world, dtype, self._stack)

        self._announce("loading the models")
        mesh = Mesh(world, config.parallel, config.trainer.seed)
        models = self._load_models(mesh, dtype, staged)
        world.barrier()  # a checkpoint that proves damaged on any rank leaves the run's files as they were
        trackers = self._open_trackers() if world.rank == 0 else []

        metrics = Metrics(world.device, self._announce)
        handoff, fleet = self._open_handoff(models, inference, metrics, staged)
        health = Health(self._start.manifest.get("usual_nll"))
        parts = Parts(
            config, inputs.steps, mesh, models, handoff, Lockstep(mesh), metrics, self._display, self._watchdog, health
        )
        teachers = Teachers(parts, staged) if inputs.teachers else None
        feed = self._open_feed(parts, fleet, teachers, staged)
        if fleet:
            self._announce("starting the rollout engine")
            handoff.start()
        self._settle_budgets(parts)
        gc.collect()
        gc.freeze()  # or a collection in mid-step walks all that was imported and built, while the GPU waits
        self._stack.callback(gc.unfreeze)
        return parts, feed, teachers, trackers

    def _open_handoff(
        self, models: dict[str, Model], inference: Inference | None, metrics: Metrics, staged: bool
    ) -> tuple[Handoff, Fleet | None]:
        config = self._config
        inputs = self._inputs
        world = models["actor"].mesh.world
        if not self._links:
            handoff = Handoff(models, inference, metrics, config.rollout, staged)
            return handoff, Fleet([inference.scheduler], world) if inference else None
        adapters = served_adapters(inputs.policy, config.actor, inputs.backend)
        handoff = SeparateHandoff(models, self._links, probe_of(config, inputs), adapters, metrics, config, staged)
        return handoff, Fleet(self._links.schedulers, world)

    def _load_models(self, mesh: Mesh, dtype: torch.dtype, staged: bool) -> dict[str, Model]:
        start = self._start
        models = {}
        for needed in needed_models(self._config, self._inputs):
            name = needed.name
            saved = None
            if start.checkpoint and needed.trains:
                saved = Saved(start.checkpoint / name, start.manifest["updates"][name])
            models[name] = Model(
                name, needed.source, needed.role, mesh, dtype, head=needed.head, trains=needed.trains, saved=saved
            )
            if staged and (name != "actor" or self._scenario.shares_gpus):
                models[name].residency.offload()
        return models

    def _open_trackers(self) -> list[Tracker]:
        config = self._config
        start = self._start
        describe_run(config, start.identity, start.step)
        names = dict.fromkeys(["jsonl", *config.trainer.loggers])
        return [self._stack.enter_context(TRACKERS[name](config, start.step + start.logged)) for name in names]

    def _open_feed(self, parts: Parts, fleet: Fleet | None, teachers: Teachers | None, staged: bool) -> Feed | None:
        inputs = self._inputs
        if isinstance(inputs, SFTInputs):
            return ExampleFeed(parts, inputs, self._start, teachers)
        if self._config.loop.data == "rows":
            for warning in unused_key_warnings(self._config):
                self._display.say(f"warning: {warning}")
            return None
        classifier = inputs.reward_model
        reward_model = RewardModel(self._config, classifier, parts.actor, staged) if classifier else None
        return RolloutFeed(parts, inputs, self._start, fleet, reward_model, teachers)

    def _open_saver(self, parts: Parts) -> Saver:
        saver = Saver(
            self._config,
            self._start,
            parts.mesh.world,
            parts.trained_models,
            parts.handoff.offload,
            parts.metrics,
            self._display,
        )
        self._stack.push(lambda kind, *_: saver.drain() if kind and issubclass(kind, Exception) else None)
        return saver

    def _settle_budgets(self, parts: Parts) -> None:
        for choice in settle_budgets(self._scenario, parts.mesh.world.gather):
            self._display.say(choice)
        for model in parts.models.values():
            if model.role.tokens_per_microbatch == AUTO:  # a further model, of which the estimate knows nothing
                model.role.tokens_per_microbatch = self._config.actor.tokens_per_microbatch

    def _announce(self, phase: str) -> None:
        self._watchdog.phase = phase
        self._display.doing(phase)

    def _describe_model(self, world: World, dtype: torch.dtype) -> str:
        config = self._config
        hardware = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
        layout = "".join(f", {name} {size}" for name, size in vars(config.parallel).items() if size not in (1, None))
        return (
            f"model    {config.model.path}, {str(dtype).removeprefix('torch.')}, on {world.size} x {hardware}{layout}"
        )

    def _introduce(self, world: World, dtype: torch.dtype) -> None:
        config = self._config
        start = self._start
        say = self._display.say
        say(self._describe_model(world, dtype))
        for teacher in self._inputs.teachers:
            say(f"teacher  {teacher.name}")
        for line in self._inputs.describe(config):
            say(line)
        say(f"output   {config.run_folder}")
        if start.checkpoint:
            say(f"branching from {start.branched_from}" if start.branched_from else f"resuming from {start.checkpoint}")
        for change in start.changes:
            say(f"changed  {change}")
        if start.again:
            say("starting over: this run stopped before its first checkpoint. Its metrics so far are kept aside.")


@contextlib.contextmanager
def _closing(run: Run) -> Iterator[None]:
    """A loop may also end with `sys.exit()`. With another exit code than 0, that is its failure."""
    try:
        yield
    except Terminated:
        raise
    except SystemExit as leaving:
        if leaving.code:
            raise PluginError("the loop") from leaving
        run.close()
        raise
    run.close()
