"""What the generating backends share: every sample is generated and then scored by a task of its own."""

import abc
import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from rlmega.batch.sample import Sample
from rlmega.data.rows import Row
from rlmega.rewards.worker import Score
from rlmega.rollout.protocol import Harvest, Order, Sampling


@dataclass
class Completion:
    ids: list[int]  # the stop token included
    logprobs: list[float]  # after temperature, before top-k and top-p


@dataclass
class Task:
    """What turns token ids into a scored sample."""

    tokenizer: Any
    stop_ids: tuple[int, ...]
    score: Callable[[Row, str], Future[Score]]
    seed: int


class LiveRollout(abc.ABC):
    needs_weights = True

    def __init__(self, task: Task, engine: int | None, engines: int) -> None:
        """`engine` is the one that this rank drives, if any."""
        self.task, self._engine, self._engines = task, engine, engines
        self._order: Order | None = None
        self._finished: dict[tuple[int, int], Sample] = {}  # of that order, by group and place in it

    @abc.abstractmethod
    async def generate(self, ids: list[int], sampling: Sampling, seed: tuple[int, ...]) -> Completion:
        """One response. Many calls run at once, and the backend batches them. No two get the same `seed`."""

    @abc.abstractmethod
    def serving(self, tasks: asyncio.TaskGroup) -> contextlib.AbstractAsyncContextManager[None]:
        """Whatever must run in the background, as part of `tasks`, for `generate` to return."""

    def collect(self, order: Order) -> Harvest:
        if self._engine is None:
            return Harvest([])
        if order is not self._order:
            self._order, self._finished = order, {}
        try:
            return asyncio.run(self._collect(order, range(self._engine, len(order.prompts), self._engines)))
        except BaseExceptionGroup as errors:  # one dead server fails every request in the same way
            raise errors.exceptions[0] from None

    async def _collect(self, order: Order, groups: range) -> Harvest:
        last_token = time.perf_counter()

        async def sample(group: int, index: int) -> None:
            nonlocal last_token
            prompt, task = order.prompts[group], self.task
            sampling = order.sampling if index < order.samples_per_prompt else replace(order.sampling, temperature=0)
            seed = (task.seed, order.validation, order.step, group, index, *[order.round] * bool(order.round))
            reply = await self.generate(prompt.ids, sampling, seed)
            last_token = time.perf_counter()
            stopped = reply.ids[-1] in task.stop_ids
            text = task.tokenizer.decode(reply.ids[:-1] if stopped else reply.ids, skip_special_tokens=True)
            score = await asyncio.wrap_future(task.score(prompt.row, text))
            self._finished[group, index] = Sample(
                group,
                prompt.ids,
                reply.ids,
                score.value,
                logprobs=reply.logprobs,
                truncated=not stopped,
                response=text,
                extras=score.extras,
                error=score.error and f"{score.error} ({prompt.row.place})",
            )

        places = list(itertools.product(groups, range(order.samples_per_prompt)))
        greedy = [(group, order.samples_per_prompt) for group in groups if order.greedy]
        async with asyncio.TaskGroup() as tasks, self.serving(tasks):
            missing = [place for place in places + greedy if place not in self._finished]
            for pending in [tasks.create_task(sample(*place)) for place in missing]:
                await pending
        samples, baselines = ([self._finished[place] for place in part] for part in (places, greedy))
        return Harvest(samples, time.perf_counter() - last_token, greedy=baselines)
