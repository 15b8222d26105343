"""Builds the parts of a run in the order that GPU memory allows, and takes them down again."""

import contextlib
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from rlmega.checkpoint.writer import remove_leftovers
from rlmega.config import Config
from rlmega.config.schema import RoleConfig
from rlmega.engine.engine import Engine, Saved
from rlmega.engine.mesh import Mesh
from rlmega.errors import RolloutError
from rlmega.launch import Placement
from rlmega.models.source import ModelSource
from rlmega.trainer.backends import open_rollout
from rlmega.trainer.display import Display
from rlmega.trainer.folder import describe_run, run_folder
from rlmega.trainer.handoff import Handoff, probe_ids
from rlmega.trainer.judge import Judge
from rlmega.trainer.learner import Learner, Models
from rlmega.trainer.meter import Meter
from rlmega.trainer.preflight import Inputs
from rlmega.trainer.resume import Start
from rlmega.trainer.sampler import Sampler
from rlmega.trainer.saver import Saver
from rlmega.trainer.sft_preflight import SFTInputs
from rlmega.trainer.trackers import TRACKERS, Tracker
from rlmega.trainer.watch import Terminated, Watch
from rlmega.world import World, join_world, pick_device, pick_dtype


@dataclass
class Job:
    models: Models
    sampler: Sampler | None  # SFT has neither this nor the handoff
    learner: Learner
    handoff: Handoff | None
    meter: Meter
    display: Display
    trackers: list[Tracker]
    saver: Saver
    watch: Watch
    start: Start
    trained: int  # the step whose update the models hold

    def begin(self) -> bool:
        """Whether the step that the run starts from is still to be logged."""
        self.meter.take()  # start-up belongs to no step
        self.watch.can_save = True
        if not self.start.logged:
            self.meter.add(self.start.manifest.get("metrics", {}))
        return not self.start.logged

    def steps(self, last: int) -> Iterator[int]:
        for step in range(self.trained + 1, last + 1):
            if self._terminated():
                if self.handoff:
                    self.handoff.to_trainer()
                self._stop()
            self.watch.step = step
            yield step

    def updated(self, step: int, save: bool) -> None:
        self.trained = step
        if save:
            self.save()
        self.safe_point()

    def timed(self, start: float) -> None:
        seconds = self.meter.clock() - start
        throughput = self.meter.metrics["perf/total_num_tokens"] / seconds / self.models.actor.mesh.world.size
        self.meter.add({"timing_s/step": seconds, "perf/throughput": throughput})

    def safe_point(self) -> None:
        """The trainer has the GPUs and no update is under way. Stops here after SIGTERM or a failed write."""
        self.saver.check()
        if self._terminated():
            self._stop()

    def save(self) -> None:
        self.saver.save(self.trained, dict(self.meter.metrics) if self.watch.step == self.trained else {})

    def save_for_exit(self) -> str:
        """Returns a sentence on what the user can do next."""
        self.save()
        self.saver.wait()
        if self.saver.step:
            return f"Step {self.saver.step} is saved, and the same command resumes from it."
        return "Nothing was saved, since trainer.save_every is null." if self.trained else "No step had finished."

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """A RolloutError comes on every rank together, with the GPUs free. SIGTERM also ends generation in one."""
        try:
            yield
        except RolloutError as error:
            if self._terminated():
                self._stop()
            raise RolloutError(f"{error}\n{self.save_for_exit()}") from None

    def _terminated(self) -> bool:
        return any(self.models.actor.mesh.world.gather(self.watch.terminated))

    def _stop(self) -> None:
        self.display.say(f"Stopped by SIGTERM. {self.save_for_exit()}")
        raise Terminated(128 + signal.SIGTERM)

    def log(self, step: int) -> None:
        if not (metrics := self.meter.take()) and not step:
            return
        for tracker in self.trackers:
            tracker(step, metrics)
        for role in ("actor", "critic"):
            if skipped := metrics.get(f"{role}/skipped_updates"):
                self.display.say(
                    f"warning: in step {step}, {skipped} {role} update(s) were skipped: the gradient was not finite."
                )
        self.display.report(step, metrics)


@contextlib.contextmanager
def open_job(
    config: Config, inputs: Inputs, start: Start, placement: Placement, display: Display, watch: Watch
) -> Iterator[Job]:
    device = pick_device(placement)
    dtype = pick_dtype(config.model.dtype, device)
    world = join_world(placement, device)
    node = range(placement.rank - placement.local_rank, placement.rank - placement.local_rank + placement.local_ranks)
    watch.meet({rank: pid for rank, pid in enumerate(world.gather(os.getpid())) if rank in node})
    _introduce(config, inputs, world, dtype, display)
    if start.checkpoint:
        display.say(f"resuming from {start.checkpoint}")
    for change in start.changes:
        display.say(f"changed  {change}")
    if start.again:
        display.say("starting over: this run stopped before its first checkpoint. Its metrics so far are kept aside.")

    def announce(phase: str) -> None:
        watch.phase = phase
        display.doing(phase)

    stopped = None
    with contextlib.ExitStack() as stack, watch.blaming():
        trackers = []
        if world.rank == 0:
            remove_leftovers(run_folder(config))
            describe_run(config, start.identity, start.step)
            names = dict.fromkeys(["jsonl", *config.trainer.loggers])
            trackers = [stack.enter_context(TRACKERS[name](config, start.step + start.logged)) for name in names]

        rollout = sampler = handoff = None
        if inputs.trainer == "ppo":
            announce("starting the rollout engine")  # SGLang goes on starting beside what follows
            rollout = open_rollout(config, inputs, world, dtype, watch, stack)

        announce("loading the models")
        mesh, staged = Mesh(world, config.parallel, config.trainer.seed), moves_memory(device)

        def build(kind: Literal["actor", "critic", "reference"], source: ModelSource, role: RoleConfig) -> Engine:
            saved = None
            if start.checkpoint and kind != "reference":
                saved = Saved(start.checkpoint / kind, start.manifest["updates"][kind])
            engine = Engine(kind, source, role, mesh, dtype, saved)
            if staged and (kind != "actor" or (rollout and rollout.needs_weights)):
                engine.offload()
            return engine

        lora = config.actor.lora.rank > 0  # the reference is then the actor with its adapters off
        reference = build("reference", inputs.policy, config.actor) if config.has_reference and not lora else None
        critic = build("critic", inputs.critic, config.critic) if inputs.critic else None
        actor = build("actor", inputs.policy, config.actor)
        models = Models(actor, critic, actor.without_adapters() if config.has_reference and lora else reference)

        meter = Meter(device, announce)
        if rollout:
            judge = Judge(config, inputs.reward_model, actor, staged) if inputs.reward_model else None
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
        job = Job(models, sampler, learner, handoff, meter, display, trackers, saver, watch, start, start.step)
        try:
            with job.saving_on_failure():
                yield job
        except Terminated as error:
            stopped = error
        saver.finish()
        watch.part()

    # Not after an error: the other ranks may be inside a collective, and the launcher ends them.
    world.barrier()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    if stopped:
        raise stopped


def moves_memory(device: torch.device) -> bool:
    """On a CPU there is nowhere to offload to."""
    return device.type == "cuda"


def _introduce(config: Config, inputs: Inputs, world: World, dtype: torch.dtype, display: Display) -> None:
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
        if config.algorithm.advantage == "grpo" and config.rollout.samples_per_prompt == 1:
            display.say("warning: GRPO has no baseline with one sample a prompt. Raise rollout.samples_per_prompt.")
    display.say(f"output   {run_folder(config)}")
