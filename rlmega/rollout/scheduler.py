"""Runs an engine's share of a request. Every sample is generated and then scored by a task of its own."""

import asyncio
import contextlib
import contextvars
import itertools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from rlmega.batch.sample import Image, Sample
from rlmega.data.images import load_images
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row
from rlmega.errors import InputError, RolloutError
from rlmega.inference.engine import Completion, Generator
from rlmega.rewards.score import Response, Score, failure, read_extras, read_score
from rlmega.rollout.conversation import Conversation, RolloutFunction
from rlmega.rollout.guard import Guard, Limit, OutOfTime, run_guarded, unwrapped
from rlmega.rollout.request import RolloutRequest, RolloutResult
from rlmega.rollout.template import Template

_LEAD = 32  # groups; few enough that a prompt is still cached when the rest of its group comes
_FAILED = "the rollout function failed: "
_CUT_SHORT = "Generation was cut short."


@dataclass
class RolloutTask:
    """What turns a prompt into a scored sample."""

    template: Template
    stop_ids: tuple[int, ...]
    converse: RolloutFunction
    score: Callable[[Row, Response], Future[Score]]
    seed: int
    stopping: Callable[[], bool] = lambda: False  # whether the job has been told to end
    timeout_s: float | None = None  # between two turns, if `converse` is the user's own


class Scheduler:
    """It makes no collective call."""

    def __init__(self, engine: Generator, task: RolloutTask) -> None:
        self._engine = engine
        self._task = task
        self._request: RolloutRequest | None = None
        self._finished: dict[tuple[int, int], Sample] = {}  # of that request, by group and place in it
        self._loop = asyncio.Runner()  # one throughout, so that async tools may keep their clients and locks
        self._user_code = Guard(self._loop.get_loop(), task.stopping)

    def run(self, request: RolloutRequest) -> RolloutResult:
        """Scored samples. Given the same request after a failure, it generates only those that are missing."""
        engine = self._engine
        if engine.index is None:
            return RolloutResult([])
        failure = engine.failure
        if not failure:
            try:
                return self._run(request, range(engine.index, len(request.prompts), engine.count))
            except RolloutError as error:
                engine.fail(error)
                failure = str(error)
        return RolloutResult([], failure=failure, final=self._task.stopping() or not engine.restartable)

    def _run(self, request: RolloutRequest, groups: range) -> RolloutResult:
        if request is not self._request:
            self._request = request
            self._finished = {}
        self._user_code.hung = False
        try:
            return self._loop.run(self._collect(request, groups))
        except BaseExceptionGroup as errors:  # one dead server fails every request in the same way
            raise errors.exceptions[0] from None

    async def _collect(self, request: RolloutRequest, groups: range) -> RolloutResult:
        images = await _load_images(request, groups)
        last_token = time.perf_counter()
        draws: list[asyncio.Task[Completion]] = []

        async def generate(*arguments: Any) -> Completion:
            """As a task of its own, so a rollout function can neither swallow the engine's failure nor cancel it."""
            nonlocal last_token
            draws.append(tasks.create_task(self._engine.generate(*arguments), context=contextvars.Context()))
            reply = await asyncio.shield(draws[-1])
            last_token = time.perf_counter()
            return reply

        async def sample(group: int, index: int) -> None:
            finished = await self._sample(request, group, index, images.get(group, ()), generate)
            if finished.error and self._task.stopping():  # the stop may be its cause
                raise RolloutError(_CUT_SHORT)
            self._finished[group, index] = finished

        places = list(itertools.product(groups, range(request.samples_per_prompt)))
        greedy = [(group, request.samples_per_prompt) for group in groups if request.greedy]
        async with asyncio.TaskGroup() as tasks, self._engine.serving(tasks):
            listener = tasks.create_task(self._give_up_when_stopping())
            missing = sorted((place for place in places + greedy if place not in self._finished), key=self._turn)
            for pending in [tasks.create_task(sample(*place)) for place in missing]:
                await pending
            for draw in draws:  # any that were given up on; the engine must be idle before it sleeps
                await draw
            listener.cancel()
        samples, baselines = ([self._finished[place] for place in part] for part in (places, greedy))
        return RolloutResult(samples, time.perf_counter() - last_token, greedy=baselines)

    def _turn(self, place: tuple[int, int]) -> int:
        """A group's first sample goes well before the others, which then find the prompt in the engine's cache.
        Samples that arrive together would each compute it."""
        group, index = place
        return group // self._engine.count + (_LEAD if index else 0)

    async def _give_up_when_stopping(self) -> None:
        """These samples would not be trained on, and a launcher's grace period is better spent on the checkpoint."""
        while not self._task.stopping():
            await asyncio.sleep(0.1)
        raise RolloutError(_CUT_SHORT)

    async def _sample(
        self,
        request: RolloutRequest,
        group: int,
        index: int,
        images: tuple[Image, ...] | InputError,
        generate: Callable[..., Awaitable[Completion]],
    ) -> Sample:
        """A failure of the rollout function costs this one sample."""
        prompt = request.prompts[group]
        task = self._task
        if isinstance(images, InputError):
            return Sample(group, prompt.ids, [], error=str(images).rstrip("."), data_source=prompt.row.data_source)
        sampling = request.sampling if index < request.samples_per_prompt else replace(request.sampling, temperature=0)
        limit = Limit(task.timeout_s) if task.timeout_s else None
        ended = False

        async def draw(ids: list[int], max_tokens: int, turn: int) -> Completion:
            if ended:  # the function has outlived its time limit, or left a task behind
                raise asyncio.CancelledError
            later = (request.round, turn) if request.round or turn else ()
            seed = (task.seed, request.validation, request.step, group, index, *later)
            with limit.lifted() if limit else contextlib.nullcontext():
                return await generate(
                    ids, replace(sampling, max_tokens=max_tokens, stop_ids=task.stop_ids), seed, images
                )

        chat = Conversation(prompt, sampling.max_tokens, task.template, task.stop_ids, draw)
        try:
            score, extras = await _converse(task.converse, chat, limit)
        finally:
            ended = True
        sample = chat.sample(group)
        if score is None:  # the user's function may have left something in its row for the scorer
            score = await asyncio.wrap_future(task.score(chat.row if limit else prompt.row, chat.response()))
        return replace(
            sample,
            images=images,
            reward=score.value,
            extras=extras | score.extras,
            error=score.error,
            source=prompt.row.place if score.error else None,
            skipped=score.value is None and not score.error,
        )


async def _converse(
    function: RolloutFunction, chat: Conversation, limit: Limit | None
) -> tuple[Score | None, dict[str, float]]:
    """The score, unless that is left to the scorer, and the function's extras."""
    try:
        result = await (run_guarded(function(chat), limit) if limit else function(chat))
        score = None if result is None else read_score(result, _FAILED + "it")
        if not chat.turns and (score is None or score.value is not None):
            return Score(None, error=_FAILED + "it returned without calling `generate`"), {}
        return score, read_extras(chat.extras)
    except OutOfTime as error:
        return Score(None, error=f"{_FAILED}{error} (rollout.function_timeout_s)"), {}
    except Exception as error:
        return failure(unwrapped(error), _FAILED), {}


async def _load_images(request: RolloutRequest, groups: range) -> dict[int, tuple[Image, ...] | InputError]:
    loop = asyncio.get_running_loop()
    prompts = ((group, request.prompts[group]) for group in groups)
    with ThreadPoolExecutor() as decoders:
        loading = {group: loop.run_in_executor(decoders, _load, each) for group, each in prompts if each.image_spans}
        return dict(zip(loading, await asyncio.gather(*loading.values()), strict=True))


def _load(prompt: Prompt) -> tuple[Image, ...] | InputError:
    """A file that has gone since the data was checked costs its group, and not the run."""
    try:
        return load_images(prompt.row.place, prompt.row.images, prompt.image_spans)
    except InputError as error:
        return error
