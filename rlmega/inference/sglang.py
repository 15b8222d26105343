"""Rollouts from SGLang servers that share the trainer's GPUs. The trainer never imports SGLang.

Every `rollout.tp` consecutive ranks form a team, whose first rank runs one server on the team's GPUs.
"""

import asyncio
import base64
import contextlib
import functools
import os
import resource
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import torch
from torch import Tensor

from rlmega.batch.sample import Image
from rlmega.config.rl import RolloutConfig
from rlmega.distributed.world import World
from rlmega.errors import RolloutError, RunError
from rlmega.inference.buckets import in_buckets, share
from rlmega.inference.sglang_server import CONNECTIONS, Server
from rlmega.models.source import ModelSource
from rlmega.rollout.request import RolloutRequest, RolloutResult, Sampling
from rlmega.rollout.scheduler import Completion, LiveRollout, Task

_MEMORY = ("kv_cache", "weights", "cuda_graph")
_BINDING = "SGLANG_CPU_OMP_THREADS_BIND"


class SGLangRollout(LiveRollout):
    def __init__(
        self,
        config: RolloutConfig,
        model: ModelSource,
        dtype: torch.dtype,
        context: int,
        task: Task,
        world: World,
        logs: Path,
    ) -> None:
        """Starts the server and returns. It is ready, and asleep, once `sleep` has been called."""
        self._team = world.teams(config.tp)
        self._bucket_bytes = config.bucket_mib * 2**20
        engine = world.rank // config.tp
        super().__init__(task, None if self._team.rank else engine, world.size // config.tp)
        # Waking what is awake kills the server, and so does generating while asleep, so the state is kept here.
        self._awake = set(_MEMORY)
        self._started = False
        self._server: Server | None = None  # on a team's first rank, unless it has failed
        self._failure: str | None = None
        gpus = self._team.gather(_visible_name(world.device))
        if self._team.rank:
            return

        flags: dict[str, Any] = {
            "model_path": str(model.folder),
            "dtype": str(dtype).removeprefix("torch."),
            "tp_size": config.tp,
            "context_length": context + 8,  # its scheduler keeps a few places for itself
            "random_seed": (task.seed * self._engines + engine) % 2**31,
            # It starts with random weights, so the check after the first sync cannot pass unless the sync worked.
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "skip_server_warmup": True,
            "grammar_backend": "none",
        }
        flags["json_model_override_args"] = model.family.sglang_config() or None
        env = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
        if model.family.tower:
            flags["mm_process_config"] = {"image": {"do_resize": False}}  # they come at the trainer's size
            # No flush empties its cache of encoded images, which would go on giving the old tower's output.
            env["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
        if world.device.type == "cuda":
            # Unless told, the memory saver leaves CUDA graphs on the GPU, and it cannot release those for prefill.
            flags |= {"mem_fraction_static": config.memory_fraction, "enable_memory_saver": True}
            flags |= {"disable_prefill_cuda_graph": True}
            env |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}
        else:
            flags |= {"device": "cpu", "attention_backend": "torch_native", "sampling_backend": "pytorch"}
            flags |= {
                "max_total_tokens": max(8192, 4 * context),
                "disable_overlap_schedule": True,
                "sleep_on_idle": True,
            }
            env |= {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"}
            if config.tp > 1:  # or it wants a NUMA node for each rank
                cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
                env[_BINDING] = os.environ.get(_BINDING, "|".join([cores] * config.tp))
        # Each request is a socket, here and in the server, which inherits the limit. The usual one is 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * CONNECTIONS)), hard))
        self._launch = functools.partial(Server, config.sglang, flags, env, logs / f"sglang_{engine}.log", engine)
        self._server = self._launch()

    def wake_weights(self) -> None:
        self._set_awake({"weights"})

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in in_buckets(tensors, self._bucket_bytes):
            if any(self._team.gather(self._failure)):  # torch would hold a bucket that nobody opens for ever
                continue
            flat, handle = share(bucket, self._team.rank)
            handles = self._team.gather(handle)  # the server's TP rank r reads the copy on its own GPU
            self._call(
                "update_weights_from_tensor",
                serialized_named_tensors=handles,
                load_format="flattened_bucket",
                flush_cache=False,
            )
            self._team.barrier()
            del flat, bucket

    def wake_cache(self) -> None:
        self._set_awake(set(_MEMORY))
        self._call("flush_cache")

    def logprobs(self, ids: list[int]) -> list[float] | None:
        reply = self._call(
            "generate", input_ids=ids, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0
        )
        return reply and [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]

    def collect(self, order: RolloutRequest) -> RolloutResult:
        if not self._failure:
            with self._guard():
                return self._run(order)
        return RolloutResult([], failure=self._failure, interrupted=self.task.stopping())

    def sleep(self) -> None:
        if self._server and not self._started:
            try:
                self._server.wait_until_ready()
            except RolloutError as error:  # one that has never started would not do so on a second try
                raise RunError(str(error)) from None
            self._started = True
        # This waits until the scheduler is idle. It can still hold a finished batch, and releasing then kills it.
        if "kv_cache" in self._awake:
            self._call("flush_cache?timeout=60")
        self._set_awake(set())

    def restart(self) -> None:
        if self._failure:
            self._server = self._launch()
            self._failure = None
            self._awake = set(_MEMORY)
            with self._guard():
                self._server.wait_until_ready()
        self.sleep()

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
            "stop_token_ids": self.task.stop_ids,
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
                self._call(f"{verb}_memory_occupation", tags=sorted(tags))
        self._awake = wanted
        self._team.barrier()

    def _call(self, route: str, **arguments: Any) -> Any:
        with self._guard():
            return self._server.call(route, **arguments) if self._server else None

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Notes a failure, and ends what is left of the server, which also frees its GPU memory."""
        try:
            yield
        except RolloutError as error:
            self._failure = str(error)
            self.close()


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


def _visible_name(device: torch.device) -> str:
    """How CUDA_VISIBLE_DEVICES names this rank's GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index].strip() if visible and device.type == "cuda" else str(device.index)
