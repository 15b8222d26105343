"""The life of a rank that only generates. It never enters the loop: it does what a training rank asks of its engine."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlmega.config import Config
from rlmega.distributed.watchdog import PeerFailure
from rlmega.distributed.world import Team, World, join_world, pick_device, pick_dtype
from rlmega.errors import RlmegaError
from rlmega.inference.broadcast import Channel
from rlmega.rollout.request import Progress
from rlmega.trainer.arrival import Arrival
from rlmega.trainer.backends import open_inference, open_task
from rlmega.trainer.handoff import Inference
from rlmega.trainer.launch_checks import check_same_job
from rlmega.trainer.separate import LINK, keeper_of, rollout_ranks

_WAIT_S = 600  # an engine's other ranks wait in a collective call, which has a time limit


def _return_buckets() -> None:
    """To the driver, since the engine is another process and cannot take them from torch's cache."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


class Service:
    """Answers rollout/remote.py and trainer/separate.py."""

    # An engine's first rank passes these on to its others. The rest are for its scheduler alone.
    OF_THE_ENGINE: tuple[str, ...] = ("start", "load", "restart", "relaunch", "progress", "wait", "leave")

    def __init__(
        self, config: Config, arrival: Arrival, world: World, team: Team, channel: Channel, stack: contextlib.ExitStack
    ) -> None:
        self._config = config
        self._inputs = arrival.inputs
        self._watchdog = arrival.watchdog
        self._world = world
        self._team = team
        self._channel = channel
        self._inference = self._open_inference(stack)
        self._engine = self._inference.engine
        self._scheduler = self._inference.scheduler
        self._is_new = True  # asleep, and without weights
        self._runs_ahead = False  # whether training's requests may go to the engine

    def serve(self, link: Connection | None) -> int:
        while True:
            name, arguments = self._next_call(link)
            if name == "leave":
                if arguments[0] is None:
                    raise PeerFailure(self._watchdog.first_failure() or "The trainer has ended before its last step.")
                return arguments[0]
            if name == "wait":
                continue
            answer = self._answer(name, arguments)
            if link:
                with contextlib.suppress(OSError):  # the next call shows that the trainer has gone
                    link.send(answer)

    def start(self) -> None:
        self._engine.sleep()

    def load(self, version: int) -> list[float] | None:
        """Takes a weight sync, with requests paused. An engine that is new returns its log-probs on the probe."""
        engine = self._engine
        self._scheduler.shut()
        if engine.has_relaunched():
            self.restart()
        if self._is_new:
            engine.wake_weights()
        elif engine.can_pause:
            engine.pause()
        else:
            self._scheduler.drain()
        self._take(self._channel.receive())
        _return_buckets()
        engine.set_version(version)
        logprobs = None
        if self._is_new:
            engine.wake_cache()
            logprobs = engine.logprobs(self._inference.probe)
        elif engine.can_pause:
            engine.resume()
        self._is_new = False
        if self._runs_ahead:
            self._scheduler.open(validation=False)
        self._watchdog.can_save = True  # so a signal waits for the trainer
        self._watchdog.step = version + 1
        self._watchdog.phase = "gen"
        return logprobs

    def restart(self) -> None:
        self._engine.restart()
        self._is_new = True

    def progress(self, wait: bool, validation: bool) -> Progress:
        """Of the whole engine."""
        news = self._team.gather(self._scheduler.progress(wait and self._scheduler.drives, validation))
        failure = next((each.failure for each in news if each.failure), None)
        return replace(news[0], failure=failure, final=any(each.final for each in news))

    def open(self, validation: bool) -> None:
        self._runs_ahead = not validation
        self._scheduler.open(validation)

    def _open_inference(self, stack: contextlib.ExitStack) -> Inference:
        config = self._config
        dtype = pick_dtype(config.model.dtype, self._world.device)
        task = open_task(config, self._inputs, self._watchdog, stack, scores=self._team.rank == 0)
        return open_inference(config, self._inputs, task, self._world, dtype, stack)

    def _take(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """A lost engine lets them pass."""
        self._inference.sync.send(tensors, self._inputs.policy.policy_tensors() | self._inference.adapters.tensors)

    def _next_call(self, link: Connection | None) -> tuple[str, tuple[Any, ...]]:
        if not link:
            return self._team.gather(("", ()))[0]
        try:
            call = link.recv() if link.poll(_WAIT_S) else ("wait", ())
        except (EOFError, OSError):
            call = "leave", (None,)
        if call[0] in self.OF_THE_ENGINE:
            self._team.gather(call)
        return call

    def _answer(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None, int]:
        """The result, any failure, and any signal that the engine's ranks have had."""
        result = None
        failure = None
        try:
            result = getattr(self if hasattr(self, name) else self._scheduler, name)(*arguments)
        except RlmegaError as error:
            if name == "load":  # the trainer is in the middle of sending, and sees only this rank's end
                raise
            failure = str(error)
        signal = self._watchdog.request.signal
        return result, failure, max(self._team.gather(signal)) if name in self.OF_THE_ENGINE else signal


def serve_rollouts(config: Config, arrival: Arrival, service: type[Service] = Service) -> int:
    """Until the trainer has ended. Returns its exit code."""
    meeting = arrival.meeting
    watchdog = arrival.watchdog
    ranks = meeting.placement.ranks
    apart = rollout_ranks(config, ranks)
    with contextlib.ExitStack() as stack, watchdog.blaming():
        world = join_world(meeting, pick_device(meeting.placement), apart)
        world.explain = watchdog.explain
        check_same_job(config, arrival.inputs, arrival.start, meeting)
        team = world.teams(config.rollout.tp)
        link = None
        if team.rank == 0:
            keeper = keeper_of(world.rank // team.size, config, ranks)
            link = Connection(meeting.connect(LINK, keeper, config.trainer.heartbeat_timeout_s).detach())
        channel = Channel(meeting, apart, world.device)

        watchdog.phase = "starting the rollout engine"
        code = service(config, arrival, world, team, channel, stack).serve(link)
    channel.close()
    dist.destroy_process_group()
    return code
