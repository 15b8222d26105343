"""SGLang as the engine, in servers that share the trainer's GPUs. The trainer never imports SGLang.

Every `rollout.tp` consecutive ranks form a team, whose first rank runs one server on the team's GPUs.
"""

import asyncio
import base64
import contextlib
import functools
import resource
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
import torch

from rlmega.batch.sample import Image
from rlmega.config import Config
from rlmega.distributed.world import World
from rlmega.errors import RolloutError, RunError
from rlmega.inference.engine import Completion, Sampling
from rlmega.inference.sglang_server import CONNECTIONS, Server
from rlmega.inference.sglang_settings import server_settings, visible_name
from rlmega.models.source import ModelSource

_MEMORY = ("kv_cache", "weights", "cuda_graph")


class SGLangEngine:
    restartable = True

    def __init__(self, config: Config, model: ModelSource, dtype: torch.dtype, world: World) -> None:
        """Starts the server and returns. It is ready, and asleep, once `sleep` has been called."""
        tp = config.rollout.tp
        self.team = world.teams(tp)
        self.index = None if self.team.rank else world.rank // tp
        self.count = world.size // tp
        self.failure: str | None = None
        # Waking what is awake kills the server, and so does generating while asleep, so the state is kept here.
        self._awake = set(_MEMORY)
        self._started = False
        self._server: Server | None = None  # on a team's first rank, unless it has failed
        gpus = self.team.gather(visible_name(world.device))
        if self.index is None:
            return

        seed = (config.trainer.seed * self.count + self.index) % 2**31
        flags, env = server_settings(config, model, dtype, seed, gpus if world.device.type == "cuda" else None)
        # Each request is a socket, here and in the server, which inherits the limit. The usual one is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * CONNECTIONS)), hard))
        log = config.run_folder / f"logs/sglang_{self.index}.log"
        self._launch = functools.partial(Server, config.rollout.sglang, flags, env, log, self.index)
        self._server = self._launch()

    def wake_weights(self) -> None:
        self._set_awake({"weights"})

    def wake_cache(self) -> None:
        self._set_awake(set(_MEMORY))
        self.call("flush_cache")

    def logprobs(self, ids: list[int]) -> list[float] | None:
        reply = self.call(
            "generate", input_ids=ids, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0
        )
        return reply and [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]

    def sleep(self) -> None:
        if self._server and not self._started:
            try:
                self._server.wait_until_ready()
            except RolloutError as error:  # one that has never started would not do so on a second try
                raise RunError(str(error)) from None
            self._started = True
        # This waits until the scheduler is idle. It can still hold a finished batch, and releasing then kills it.
        if "kv_cache" in self._awake:
            self.call("flush_cache?timeout=60")
        self._set_awake(set())

    def restart(self) -> None:
        if self.failure:
            self._server = self._launch()
            self.failure = None
            self._awake = set(_MEMORY)
            with self._guard():
                self._server.wait_until_ready()
        self.sleep()

    def fail(self, error: RolloutError) -> None:
        """Ends what is left of the server, which also frees its GPU memory."""
        self.failure = str(error)
        self.close()

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None

    async def generate(
        self, ids: list[int], sampling: Sampling, seed: tuple[int, ...], images: tuple[Image, ...]
    ) -> Completion:
        """The server draws from one stream of its own, so `seed` is not used."""
        assert self._server and self._awake == set(_MEMORY), "the server is asleep"
        settings = {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop_token_ids": sampling.stop_ids,
        }
        try:
            body = _prompt(ids, images) | {"sampling_params": settings, "return_logprob": True}
            async with self._session.post("/generate", json=body) as response:
                if not response.ok:
                    raise self._server.failure(
                        f"refused a prompt with HTTP {response.status}: {await response.text():.300}"
                    )
                meta = (await response.json())["meta_info"]
        except aiohttp.ClientError as error:
            raise self._server.failure(f"dropped a request ({type(error).__name__})") from None
        if images and meta["prompt_tokens"] != len(ids):
            raise self._server.failure(
                f"made {meta['prompt_tokens']} tokens of a prompt with images that has {len(ids)}"
            )
        entries = meta["output_token_logprobs"]
        reason = meta["finish_reason"]
        if reason["type"] == "abort" or not entries or any(entry[0] is None for entry in entries):
            raise self._server.failure(f"gave up on a request, or sampled from logits that are not finite ({reason})")
        if reason["type"] == "length" and len(entries) < sampling.max_tokens:
            raise self._server.failure(f"cut a response at {len(entries)} tokens of the {sampling.max_tokens} allowed")
        return Completion([entry[1] for entry in entries], [entry[0] for entry in entries])

    @contextlib.asynccontextmanager
    async def serving(self, tasks: asyncio.TaskGroup) -> AsyncIterator[None]:
        assert self._server
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{self._server.port}",
            headers=self._server.headers,
            # The server closes idle connections, and a request sent down one at that moment would be lost.
            connector=aiohttp.TCPConnector(limit=CONNECTIONS, keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(total=None),
        ) as self._session:
            watcher = tasks.create_task(self._watch(self._server))
            yield
            watcher.cancel()

    @staticmethod
    async def _watch(server: Server) -> None:
        """A response may take any time, so the server is watched and the requests are not. /server_info is answered
        by the scheduler, where /health would come from the front end alone."""
        last_seen = time.monotonic()
        limit = aiohttp.ClientTimeout(total=min(server.timeout_s, 30))
        async with aiohttp.ClientSession(headers=server.headers, timeout=limit) as session:
            while server.running and time.monotonic() - last_seen < server.timeout_s:
                await asyncio.sleep(2)
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"http://127.0.0.1:{server.port}/server_info") as response:
                        last_seen = time.monotonic() if response.ok else last_seen
        raise server.failure("stopped answering")

    def _set_awake(self, wanted: set[str]) -> None:
        for verb, tags in (("release", self._awake - wanted), ("resume", wanted - self._awake)):
            if tags:
                self.call(f"{verb}_memory_occupation", tags=sorted(tags))
        self._awake = wanted
        self.team.barrier()

    def call(self, route: str, **arguments: Any) -> Any:
        with self._guard():
            return self._server.call(route, **arguments) if self._server else None

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except RolloutError as error:
            self.fail(error)


def _prompt(ids: list[int], images: tuple[Image, ...]) -> dict[str, Any]:
    """SGLang keeps the ids as they are only if it gets one token for each image, which it then repeats."""
    if not images:
        return {"input_ids": ids}
    ids = list(ids)
    for image in reversed(images):
        del ids[image.start + 1 : image.start + image.tokens]
    return {
        "input_ids": ids,
        "image_data": [f"data:image/png;base64,{base64.b64encode(i.png).decode()}" for i in images],
    }
