"""What the generating backends share: every sample is generated and then scored by a task of its own."""

import abc
import asyncio
import contextlib
import itertools
import math
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from rlmega.batch.sample import Image, Sample
from rlmega.data.images import load_images
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row
from rlmega.errors import InputError, RolloutError
from rlmega.rewards.worker import Score
from rlmega.rollout.conversation import Completion, Conversation, RolloutFunction
from rlmega.rollout.protocol import Harvest, Order, Sampling
from rlmega.rollout.template import Template

_LEAD = 32  # groups; few enough that a prompt is still cached when the rest of its group comes


@dataclass
class Task:
    """What turns a prompt into a scored sample."""

    template: Template
    stop_ids: tuple[int, ...]
    converse: RolloutFunction
    score: Callable[[Row, str], Future[Score]]
    seed: int
    stopping: Callable[[], bool] = lambda: False  # whether the job has been told to end


class LiveRollout(abc.ABC):
    needs_weights = True

    def __init__(self, task: Task, engine: int | None, engines: int) -> None:
        """`engine` is the one that this rank drives, if any."""
        self.task, self._engine, self._engines = task, engine, engines
        self._order: Order | None = None
        self._finished: dict[tuple[int, int], Sample] = {}  # of that order, by group and place in it
        self._loop = asyncio.Runner()  # one throughout, so that async tools may keep their clients and locks

    @abc.abstractmethod
    async def generate(
        self, ids: list[int], sampling: Sampling, seed: tuple[int, ...], images: tuple[Image, ...]
    ) -> Completion:
        """One response. Many calls run at once, and the backend batches them. No two get the same `seed`."""

    @abc.abstractmethod
    def serving(self, tasks: asyncio.TaskGroup) -> contextlib.AbstractAsyncContextManager[None]:
        """Whatever must run in the background, as part of `tasks`, for `generate` to return."""

    def collect(self, order: Order) -> Harvest:
        try:
            return self._run(order)
        except RolloutError as error:
            return Harvest([], failure=str(error), interrupted=self.task.stopping())

    def _run(self, order: Order) -> Harvest:
        if self._engine is None:
            return Harvest([])
        if order is not self._order:
            self._order, self._finished = order, {}
        try:
            return self._loop.run(self._collect(order, range(self._engine, len(order.prompts), self._engines)))
        except BaseExceptionGroup as errors:  # one dead server fails every request in the same way
            raise errors.exceptions[0] from None

    async def _collect(self, order: Order, groups: range) -> Harvest:
        loading = {
            group: asyncio.to_thread(_load, prompt) for group in groups if (prompt := order.prompts[group]).slots
        }
        images = dict(zip(loading, await asyncio.gather(*loading.values()), strict=True))
        last_token, requests = time.perf_counter(), []

        async def generate(*request: Any) -> Completion:
            """As a task of its own, so a rollout function can neither swallow the engine's failure nor cancel it."""
            nonlocal last_token
            requests.append(tasks.create_task(self.generate(*request)))
            reply = await asyncio.shield(requests[-1])
            last_token = time.perf_counter()
            return reply

        async def sample(group: int, index: int) -> None:
            self._finished[group, index] = await self._sample(order, group, index, images.get(group, ()), generate)

        places = list(itertools.product(groups, range(order.samples_per_prompt)))
        greedy = [(group, order.samples_per_prompt) for group in groups if order.greedy]
        async with asyncio.TaskGroup() as tasks, self.serving(tasks):
            listener = tasks.create_task(self._give_up_when_stopping())
            missing = sorted((place for place in places + greedy if place not in self._finished), key=self._turn)
            for pending in [tasks.create_task(sample(*place)) for place in missing]:
                await pending
            for request in requests:  # any that were given up on; the engine must be idle before it sleeps
                await request
            listener.cancel()
        samples, baselines = ([self._finished[place] for place in part] for part in (places, greedy))
        return Harvest(samples, time.perf_counter() - last_token, greedy=baselines)

    def _turn(self, place: tuple[int, int]) -> int:
        """A group's first sample goes well before the others, which then find the prompt in the engine's cache.
        Samples that arrive together would each compute it."""
        group, index = place
        return group // self._engines + (_LEAD if index else 0)

    async def _give_up_when_stopping(self) -> None:
        """These samples would not be trained on, and a launcher's grace period is better spent on the checkpoint."""
        while not self.task.stopping():
            await asyncio.sleep(0.1)
        raise RolloutError("Generation was cut short.")

    async def _sample(
        self,
        order: Order,
        group: int,
        index: int,
        images: tuple[Image, ...] | InputError,
        generate: Callable[..., Awaitable[Completion]],
    ) -> Sample:
        """A failure of the rollout function costs this one sample."""
        prompt, task = order.prompts[group], self.task
        if isinstance(images, InputError):
            return Sample(group, prompt.ids, [], error=str(images).rstrip("."))
        sampling = order.sampling if index < order.samples_per_prompt else replace(order.sampling, temperature=0)

        async def request(ids: list[int], max_tokens: int, turn: int) -> Completion:
            later = (order.round, turn) if order.round or turn else ()
            seed = (task.seed, order.validation, order.step, group, index, *later)
            return await generate(ids, replace(sampling, max_tokens=max_tokens), seed, images)

        chat, score = Conversation(prompt, sampling.max_tokens, task.template, task.stop_ids, request), None
        try:
            reward = await task.converse(chat)
            extras = {str(name): _finite(value) for name, value in chat.extras.items()}
            if not chat.turns:
                raise ValueError("it returned without calling `generate`")
            if reward is not None:
                score = Score(_finite(reward))
        except Exception as error:
            traceback.print_exc()
            extras, score = (
                {},
                Score(None, error=f"the rollout function failed: {type(error).__name__}: {error!s:.300}"),
            )
        sample = chat.sample(group)
        sample.images = images
        score = score or await asyncio.wrap_future(task.score(prompt.row, sample.response or ""))
        cause = score.error and f"{score.error} ({prompt.row.place})"
        return replace(sample, reward=score.value, extras=extras | score.extras, error=cause)


def _load(prompt: Prompt) -> tuple[Image, ...] | InputError:
    """A file that has gone since the data was checked costs its group, and not the run."""
    try:
        return load_images(prompt.row.place, prompt.row.images, prompt.slots)
    except InputError as error:
        return error


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"rewards and extras must be finite, not {value}")
    return float(value)
