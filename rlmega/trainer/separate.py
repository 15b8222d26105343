"""The trainer's side of rollout.gpus: the engines keep their own GPUs, and only the weights change hands."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from rlmega.config import Config
from rlmega.distributed.meeting import Meeting
from rlmega.distributed.signals import StopRequest
from rlmega.distributed.world import World
from rlmega.inference.adapters import Served
from rlmega.inference.broadcast import BroadcastSync, Channel
from rlmega.megatron.model import Model
from rlmega.rollout.remote import RemoteScheduler
from rlmega.runs.metrics import Metrics
from rlmega.trainer.agreement import check_agreement, trainer_logprobs
from rlmega.trainer.handoff import Handoff

LINK = "rollouts"


def rollout_ranks(config: Config, ranks: int) -> range:
    """The job's last."""
    return range(ranks - config.rollout_ranks, ranks)


def keeper_of(engine: int, config: Config, ranks: int) -> int:
    """The training rank that looks after an engine. They are spread evenly, and so over the trainers' nodes."""
    return engine * (ranks - config.rollout_ranks) // (config.rollout_ranks // config.rollout.tp)


class Links:
    """From a training rank to the engines that it looks after. Every rank of the job connects at the same point."""

    def __init__(self, config: Config, meeting: Meeting, world: World, request: StopRequest) -> None:
        ranks = meeting.placement.ranks
        apart = rollout_ranks(config, ranks)
        firsts = enumerate(apart[:: config.rollout.tp])
        own = {rank: engine for engine, rank in firsts if keeper_of(engine, config, ranks) == world.rank}
        connections = meeting.accept(LINK, own, config.trainer.heartbeat_timeout_s)
        self.schedulers = [
            RemoteScheduler(engine, connections[rank], meeting.describe([rank]), request)
            for rank, engine in own.items()
        ]
        self.channel = Channel(meeting, apart, world.device) if world.rank == 0 else None
        self._world = world

    def call(self, name: str, *arguments: Any) -> dict[int, Any]:
        """Each engine's answer, by its number."""
        self.begin(name, *arguments)
        return dict(self.finish())

    def begin(self, name: str, *arguments: Any) -> None:
        """The same call on every engine, all at once."""
        for scheduler in self.schedulers:
            scheduler.begin(name, *arguments)

    def finish(self) -> list[tuple[int, Any]]:
        """Each engine's answer, on every rank."""
        answers = self._world.gather_from(lambda: [(each.number, each.finish()) for each in self.schedulers])
        return list(itertools.chain(*answers))

    def dismiss(self, code: int) -> None:
        """Ends the rollout ranks with that exit code, after a run that has ended in good order."""
        self.begin("leave", code)
        if self.channel:
            self.channel.close()

    def close(self) -> None:
        for scheduler in self.schedulers:
            scheduler.close()


class SeparateHandoff(Handoff):
    """The trainer's models take turns on its GPUs as they do without an engine."""

    def __init__(
        self,
        models: Mapping[str, Model],
        links: Links,
        probe: list[int],
        adapters: Served,
        metrics: Metrics,
        config: Config,
        staged: bool,
    ) -> None:
        super().__init__(models, None, metrics, config.rollout, staged)
        self._links = links
        self._probe = probe
        self._sync = BroadcastSync(links.channel, config.rollout.bucket_mib)
        self._tensors = self._actor.source.policy_tensors() | adapters.tensors
        self._sent: tuple[int, int] | None = None  # the version and the actor's updates that the engines have
        self._actor.match_engine(adapters.projections)

    def start(self) -> None:
        self._links.call("start")

    def to_engine(self) -> None:
        """Sends the weights if they are new. Requests in flight pause for that long."""
        actor = self._actor
        if self._sent == (self.version, actor.updates):
            return
        self._dismiss_guest()
        with self._metrics.phase("update_weights"):
            self._links.begin("load", self.version)
            self._sync.send(actor.engine_weights(), self._tensors)
            answers = self._links.finish()
        self._sent = self.version, actor.updates
        if any(logprobs for _, logprobs in answers):  # of those that had no weights before
            own = answers if actor.mesh.world.rank == 0 else []
            check_agreement(actor, self._config, trainer_logprobs(actor, self._probe), own)

    def engine_clock(self) -> float:
        return time.perf_counter()

    def restart_engines(self) -> None:
        with self._metrics.phase("restart"):
            self._links.call("restart")
        self._sent = None
