"""Builds the parts of a run in the order that GPU memory allows, and takes them down again."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from rlmega.config import Config
from rlmega.config.schema import RoleConfig
from rlmega.distributed.launch import Placement
from rlmega.distributed.watchdog import Terminated, Watchdog
from rlmega.distributed.world import World, join_world, pick_device, pick_dtype
from rlmega.errors import RlmegaError
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.model import Engine, Saved
from rlmega.models.source import ModelSource
from rlmega.rollout.live import Sampler
from rlmega.runs.display import Display
from rlmega.runs.folder import describe_run, run_folder
from rlmega.runs.metrics import Metrics
from rlmega.runs.origins import keep_origins
from rlmega.runs.resume import Start
from rlmega.runs.saver import Saver
from rlmega.runs.trackers import TRACKERS, Tracker
from rlmega.runs.writer import remove_leftovers
from rlmega.trainer.backends import open_rollout
from rlmega.trainer.handoff import Handoff, probe_ids
from rlmega.trainer.launch_checks import check_job
from rlmega.trainer.learner import Learner, Models
from rlmega.trainer.preflight import Inputs
from rlmega.trainer.reward_model import RewardModel
from rlmega.trainer.sft_preflight import SFTInputs
from rlmega.trainer.stops import Stops


@dataclass
class Job:
    models: Models
    sampler: Sampler | None  # SFT has neither this nor the handoff
    learner: Learner
    handoff: Handoff | None
    meter: Metrics
    display: Display
    trackers: list[Tracker]
    saver: Saver
    watch: Watchdog
    start: Start
    stops: Stops

    def begin(self) -> bool:
        """Whether the step that the run starts from is still to be logged."""
        self.meter.take()  # start-up belongs to no step
        self.watch.can_save = True
        if not self.start.logged:
            self.meter.add(self.start.manifest.get("metrics", {}))
        return not self.start.logged

    def timed(self, start: float) -> None:
        seconds = self.meter.clock() - start
        throughput = self.meter.metrics["perf/total_num_tokens"] / seconds / self.models.actor.mesh.world.size
        self.meter.add({"timing_s/step": seconds, "perf/throughput": throughput})

    def log(self, step: int) -> None:
        metrics = dict(self.meter.metrics)  # the meter keeps them for a checkpoint, should a tracker fail
        self.saver.note(step, metrics)
        with self.models.actor.mesh.world.together("a tracker"):
            for tracker in self.trackers if metrics or step else []:
                tracker(step, metrics)
        self.meter.take()
        for role in ("actor", "critic"):
            skipped = metrics.get(f"{role}/skipped_updates")
            if skipped:
                self.display.say(
                    f"warning: in step {step}, {skipped} {role} update(s) were skipped: the gradient was not finite."
                )
        self.display.report(step, metrics)


@contextlib.contextmanager
def open_job(
    config: Config, inputs: Inputs, start: Start, placement: Placement, display: Display, watch: Watchdog
) -> Iterator[Job]:
    device = pick_device(placement)
    world = join_world(placement, device)
    world.explain = watch.explain
    node = range(placement.rank - placement.local_rank, placement.rank - placement.local_rank + placement.local_ranks)
    job = stopped = None
    try:
        with contextlib.ExitStack() as stack, watch.blaming():
            watch.meet({rank: pid for rank, pid in enumerate(world.gather(os.getpid())) if rank in node})
            check_job(config, inputs, start, world)
            keep_origins(config, inputs, start, world)
            job = _build_job(config, inputs, start, world, display, watch, stack)
            try:
                with job.stops.saving_on_failure():
                    yield job
            except Terminated as error:
                stopped = error
            job.saver.finish()
            watch.part()
    except RlmegaError:
        if job and job.stops.failed_together:
            world.barrier()  # a launcher ends every rank once one has failed, and the first is closing its trackers
        raise

    # Not after an error: the other ranks may be inside a collective, and the launcher ends them.
    world.barrier()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    if stopped:
        raise stopped


def _build_job(
    config: Config,
    inputs: Inputs,
    start: Start,
    world: World,
    display: Display,
    watch: Watchdog,
    stack: contextlib.ExitStack,
) -> Job:
    dtype = pick_dtype(config.model.dtype, world.device)
    staged = moves_memory(world.device)
    _introduce(config, inputs, start, world, dtype, display)

    def announce(phase: str) -> None:
        watch.phase = phase
        display.doing(phase)

    if world.rank == 0:
        remove_leftovers(run_folder(config))
    rollout = sampler = handoff = None
    if inputs.trainer == "ppo":
        announce("starting the rollout engine")  # SGLang goes on starting beside what follows
        rollout = open_rollout(config, inputs, world, dtype, watch, stack)

    announce("loading the models")
    mesh = Mesh(world, config.parallel, config.trainer.seed)
    models = _load_models(config, inputs, start, mesh, dtype, staged, bool(rollout and rollout.needs_weights))
    world.barrier()  # a checkpoint that proves damaged on any rank leaves the run's files as they were
    trackers = []
    if world.rank == 0:
        describe_run(config, start.identity, start.step)
        names = dict.fromkeys(["jsonl", *config.trainer.loggers])
        trackers = [stack.enter_context(TRACKERS[name](config, start.step + start.logged)) for name in names]

    meter = Metrics(world.device, announce)
    if rollout:
        judge = RewardModel(config, inputs.reward_model, models.actor, staged) if inputs.reward_model else None
        probe = probe_ids(inputs.train, min(128, config.context))
        handoff = Handoff(models, rollout, meter, probe, config.rollout.offload if staged else "never")
        sampler = Sampler(config, inputs, rollout, handoff, judge, meter, display)
        announce("starting the rollout engine")
        handoff.start()
    park = handoff.park if handoff else lambda engine: None
    learner = Learner(config, inputs.steps, models, meter, park)
    if config.algorithm.kl_target and start.manifest.get("kl_coef"):
        learner.kl_coef = start.manifest["kl_coef"]
    saver = Saver(config, start, models, learner, park, meter, display)
    stack.push(lambda kind, *_: saver.drain() if kind and issubclass(kind, Exception) else None)
    stops = Stops(config.trainer, inputs.steps, models, learner.health, saver, handoff, meter, watch, display)
    return Job(models, sampler, learner, handoff, meter, display, trackers, saver, watch, start, stops)


def _load_models(
    config: Config, inputs: Inputs, start: Start, mesh: Mesh, dtype: torch.dtype, staged: bool, generates: bool
) -> Models:
    def build(kind: Literal["actor", "critic", "reference"], source: ModelSource, role: RoleConfig) -> Engine:
        saved = None
        if start.checkpoint and kind != "reference":
            saved = Saved(start.checkpoint / kind, start.manifest["updates"][kind])
        engine = Engine(kind, source, role, mesh, dtype, saved)
        if staged and (kind != "actor" or generates):
            engine.offload()
        return engine

    lora = config.actor.lora.rank > 0  # the reference is then the actor with its adapters off
    reference = build("reference", inputs.policy, config.actor) if config.has_reference and not lora else None
    critic = build("critic", inputs.critic, config.critic) if inputs.critic else None
    actor = build("actor", inputs.policy, config.actor)
    return Models(actor, critic, actor.without_adapters() if config.has_reference and lora else reference)


def moves_memory(device: torch.device) -> bool:
    """On a CPU there is nowhere to offload to."""
    return device.type == "cuda"


def _introduce(
    config: Config, inputs: Inputs, start: Start, world: World, dtype: torch.dtype, display: Display
) -> None:
    hardware = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
    layout = "".join(f", {name} {size}" for name, size in vars(config.parallel).items() if size not in (1, None))
    display.say(
        f"model    {config.model.path}, {str(dtype).removeprefix('torch.')}, on {world.size} x {hardware}{layout}"
    )
    if isinstance(inputs, SFTInputs):
        dropped = f"; {inputs.dropped} over {config.sft.max_tokens} tokens dropped" if inputs.dropped else ""
        display.say(f"data     {len(inputs.examples)} training and {len(inputs.val_examples)} validation rows{dropped}")
    elif config.replays:
        display.say(f"rollouts replay of {config.rollout.replay_dir}")
    else:
        dropped = f"; {inputs.dropped} over {config.data.max_prompt_tokens} tokens dropped" if inputs.dropped else ""
        display.say(f"data     {len(inputs.train)} training and {len(inputs.val)} validation prompts{dropped}")
        size = f"{config.data.prompts_per_step} prompts x {config.rollout.samples_per_prompt} samples a step"
        display.say(f"rollouts {inputs.backend}, {size}")
    display.say(f"output   {run_folder(config)}")
    if start.checkpoint:
        display.say(f"resuming from {start.checkpoint}")
    for change in start.changes:
        display.say(f"changed  {change}")
    if start.again:
        display.say("starting over: this run stopped before its first checkpoint. Its metrics so far are kept aside.")
