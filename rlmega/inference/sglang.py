"""SGLang as the engine. The trainer never imports SGLang.

Every `rollout.tp` consecutive ranks form a team, with one server on the team's GPUs. Its first rank drives that.
"""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
import torch

from rlmega.batch.sample import Image
from rlmega.config import Config
from rlmega.distributed.world import World
from rlmega.errors import RolloutError, RunError
from rlmega.inference.engine import Completion, Sampling
from rlmega.inference.sglang_launch import Launcher
from rlmega.inference.sglang_replies import read_routes, read_sets
from rlmega.inference.sglang_server import Server
from rlmega.inference.sglang_settings import capacity
from rlmega.models.source import ModelSource

_MEMORY = ("kv_cache", "weights", "cuda_graph")


class SGLangEngine:
    restartable = True
    can_pause = True

    def __init__(
        self, config: Config, model: ModelSource, dtype: torch.dtype, world: World, stopping: Callable[[], bool]
    ) -> None:
        """Starts the server and returns. It is ready, and asleep, once `sleep` has been called."""
        self.team = world.teams(config.rollout.tp)
        self.number = world.rank // self.team.size
        self.index = None if self.team.rank else self.number
        self.restarting = False
        self.capacity = capacity(config)
        self.failure: str | None = None
        self._family = model.family
        # Waking what is awake kills the server, and so does generating while asleep, so the state is kept here.
        self._awake = set(_MEMORY)
        self._started = False
        self._drawn = 0  # by this server, when it was last asked
        self._interruptions = 0  # pauses and aborts so far
        self._launcher = Launcher(config, model, dtype, world, self.team, stopping)
        self.local_rank = self._launcher.local_rank
        self._server = self._launcher.launch()  # or this node's part of it. None once it has failed
        self._replacement: Server | None = None

    def wake_weights(self) -> None:
        self._set_awake({"weights"})

    def set_version(self, version: int) -> None:
        self.call("set_internal_state", server_args={"rlmega_version": version})  # see sglang_versions.py

    def wake_cache(self) -> None:
        self._set_awake(set(_MEMORY))
        self.call("flush_cache")

    def logprobs(self, ids: list[int]) -> list[float] | None:
        reply = self.call(
            "generate", input_ids=ids, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0
        )
        return reply and [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]

    def sleep(self) -> None:
        if not self._started:
            try:
                self._launcher.wait_until_ready(self._server)
            except RolloutError as error:  # one that has never started would not do so on a second try
                raise RunError(str(error)) from None
            self._started = True
        # This waits until the scheduler is idle. It can still hold a finished batch, and releasing then kills it.
        if "kv_cache" in self._awake:
            self.call("flush_cache?timeout=60")
        self._set_awake(set())

    def pause(self) -> None:
        self._interruptions += 1
        self.call("pause_generation", mode="in_place")
        self.call("server_info", method="GET")  # that returns at once, and this once the scheduler has stopped
        self.team.barrier()

    def resume(self) -> None:
        self.call("continue_generation", torch_empty_cache=False)

    def take_drawn(self) -> int:
        info = self.call("server_info", method="GET")
        before = self._drawn
        self._drawn = sum(state["rlmega_drawn"] for state in info["internal_states"]) if info else before
        return self._drawn - before

    def look(self) -> None:
        if self._server and not self._server.takes_requests and not self._server.running:
            self.fail(self._server.failure("lost its part on another node"))

    def relaunch(self) -> None:
        self.close()
        self.failure = next(filter(None, self.team.gather(self.failure)))  # and every old part has gone
        self._replacement = self._launcher.launch()
        self.restarting = True

    def has_relaunched(self) -> bool:
        with self._guard():
            return self.restarting and self._launcher.is_ready(self._replacement)
        return False

    def restart(self) -> None:
        if not self.restarting and any(self.team.gather(self.failure)):
            self.relaunch()
        if self.restarting:
            with self._guard():
                self._launcher.wait_until_ready(self._replacement)
                self._server = self._replacement
                self._replacement = None
                self.restarting = False
                self.failure = None
                self._drawn = 0
                self._awake = set(_MEMORY)
        self.sleep()

    def fail(self, error: RolloutError) -> None:
        """Ends what is left of the server, which also frees its GPU memory."""
        self.failure = str(error)
        self.close()

    def close(self) -> None:
        for server in filter(None, (self._server, self._replacement)):
            server.stop()
        self._server = None
        self._replacement = None
        self.restarting = False

    async def generate(
        self, ids: list[int], sampling: Sampling, seed: tuple[int, ...], images: tuple[Image, ...]
    ) -> Completion:
        """The server draws from one stream of its own, so `seed` is not used."""
        server = self._serving
        interruptions = self._interruptions
        settings = {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop_token_ids": sampling.stop_ids,
        }
        body = _prompt(ids, images) | {"sampling_params": settings, "return_logprob": True}
        if sampling.routes_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": sampling.routes_from}
        meta = json.loads(await self._post("generate", body))["meta_info"]
        if images and meta.get("prompt_tokens", len(ids)) != len(ids):  # it is missing if the request never started
            raise server.failure(f"made {meta['prompt_tokens']} tokens of a prompt with images that has {len(ids)}")
        entries = meta["output_token_logprobs"]
        reason = meta["finish_reason"]
        reply = Completion([entry[1] for entry in entries], [entry[0] for entry in entries], meta.get("versions", []))
        gave_up = reason["type"] == "abort" and self._interruptions == interruptions
        if gave_up or None in reply.logprobs:
            raise server.failure(f"gave up on a request, or sampled from logits that are not finite ({reason})")
        if reason["type"] != "abort" and not reply.ended(sampling):
            raise server.failure(f"cut a response at {len(entries)} tokens of the {sampling.max_tokens} allowed")
        if len(reply.versions) != len(entries):
            raise server.failure(f"named the weights of {len(reply.versions)} tokens in a response of {len(entries)}")
        return self._with_records(reply, meta, sampling, len(ids))

    def _with_records(self, reply: Completion, meta: dict[str, Any], sampling: Sampling, prompt: int) -> Completion:
        """Adds the sampling sets and the routes that were asked for."""
        if not reply.ids:
            return reply
        if sampling.keeps_sets:
            reply.sets = read_sets(meta["sampling_sets"])
        if sampling.routes_from is not None:
            if "routed_experts" not in meta and meta["finish_reason"]["type"] == "abort":
                return Completion()  # it was waiting to be computed again, and its tokens are drawn anew
            tokens = prompt + len(reply.ids) - 1 - sampling.routes_from
            reply.routes = read_routes(meta.get("routed_experts", ""), tokens, self._family)
            if reply.routes is None:
                raise self._serving.failure(
                    "recorded no routes for actor.replay_routing (check the flags for experts in rollout.sglang.args)"
                )
        return reply

    async def abort(self) -> None:
        self._interruptions += 1
        await self._post("abort_request", {"abort_all": True})

    async def serve(self) -> None:
        assert self._server and self._awake == set(_MEMORY), "the server is asleep"
        self._serving = self._server  # which the main thread drops when a call of its own fails
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{self._serving.port}",
            headers=self._serving.headers,
            # The server closes idle connections, and a request sent down one at that moment would be lost.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(total=None),
        ) as self._session:
            await self._watch(self._serving)

    async def _post(self, route: str, body: dict[str, Any]) -> bytes:
        try:
            async with self._session.post(f"/{route}", json=body) as response:
                if not response.ok:
                    raise self._serving.failure(
                        f"refused /{route} with HTTP {response.status}: {await response.text():.300}"
                    )
                return await response.read()
        except aiohttp.ClientError as error:
            raise self._serving.failure(f"dropped a request ({type(error).__name__})") from None

    @staticmethod
    async def _watch(server: Server) -> None:
        """A response may take any time, so the server is watched and the requests are not. /server_info is answered
        by the scheduler, where /health would come from the front end alone."""
        last_seen = time.monotonic()
        async with aiohttp.ClientSession(headers=server.headers) as session:
            while server.running and time.monotonic() - last_seen < server.timeout_s:
                await asyncio.sleep(2)
                limit = aiohttp.ClientTimeout(total=min(server.timeout_s, 30))
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"http://127.0.0.1:{server.port}/server_info", timeout=limit) as response:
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
            return self._server.call(route, **arguments) if self._server and self._server.takes_requests else None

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
