"""Starts an engine's SGLang server on the GPUs of its ranks, which may lie on several nodes."""

import time
from collections.abc import Callable

import torch

from rlmega.config import Config
from rlmega.distributed.network import with_port
from rlmega.distributed.rendezvous import serve_store
from rlmega.distributed.world import Team, World
from rlmega.errors import RlmegaError
from rlmega.inference.engine import MOST_REQUESTS
from rlmega.inference.ports import Ports
from rlmega.inference.sglang_server import Part, Server
from rlmega.inference.sglang_settings import server_settings, visible_name
from rlmega.models.source import ModelSource
from rlmega.support.descriptors import allow_descriptors

_POLL_S = 0.2


class Launcher:
    """On each node, the engine's first rank there runs that node's part. Its ranks call every method together."""

    def __init__(
        self,
        config: Config,
        model: ModelSource,
        dtype: torch.dtype,
        world: World,
        team: Team,
        stopping: Callable[[], bool],
    ) -> None:
        self._config = config
        self._stopping = stopping
        self._team = team
        self._site = world.site
        self._ports: Ports | None = None  # of a server that spans nodes
        self._number = world.rank // team.size
        self._window = model.family.narrowest_window(config.context)
        nodes, gpus = zip(*team.gather((world.site.node, visible_name(world.device))), strict=True)
        self._nodes = list(dict.fromkeys(nodes))
        self.local_rank: int = team.rank - nodes.index(world.site.node)  # how the server numbers this rank's GPU

        own = [gpu for node, gpu in zip(nodes, gpus, strict=True) if node == world.site.node]
        engines = world.size // team.size
        seed = (config.trainer.seed * engines + self._number) % 2**31
        self._flags, self._env = server_settings(
            config, model, dtype, seed, engines, own if world.device.type == "cuda" else None
        )

    def launch(self) -> Server | None:
        """Returns at once. None on a rank that runs no part."""
        part = self._part() if len(self._nodes) > 1 else None
        if self.local_rank:
            return None
        allow_descriptors(4 * MOST_REQUESTS)  # each request is a socket, here and in the server
        suffix = f"_node_{part.number}" if part and part.number else ""
        log = self._config.run_folder / f"logs/sglang_{self._number}{suffix}.log"
        server = Server(self._config.rollout.sglang, self._flags, self._env, log, self._window, self._stopping, part)
        if self._config.rollout_ranks:
            server.let_load()
        return server

    def is_ready(self, server: Server | None) -> bool:
        """Raises on all the engine's ranks if any part has failed, or cannot run the job."""
        own: tuple[bool, RlmegaError | None]
        try:
            own = not server or server.is_ready(), None
        except RlmegaError as error:
            own = False, error
        ready, failures = zip(*self._team.gather(own), strict=True)
        for failure in filter(None, failures):
            raise failure
        return all(ready)

    def wait_until_ready(self, server: Server | None) -> None:
        while not self.is_ready(server):
            time.sleep(_POLL_S)

    def _part(self) -> Part:
        address = self._site.address
        places = "", ""
        if self._team.rank == 0:
            self._store = serve_store(address)  # a new one, without the addresses of a server that has died
            if self._ports:
                self._ports.release()
            self._ports = Ports(address)
            places = with_port(address, self._store.port), with_port(address, self._ports.attention)
        return Part(self._nodes.index(self._site.node), len(self._nodes), address, *self._team.gather(places)[0])
