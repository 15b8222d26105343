"""One attempt at a prompt, from its first turn to its score."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from rlmega.batch.sample import Image, Sample
from rlmega.data.rows import Row
from rlmega.inference.engine import Completion
from rlmega.rewards.score import Response, Score, failure, read_extras, read_score
from rlmega.rollout.conversation import Conversation, RolloutFunction
from rlmega.rollout.dispatcher import TurnRequest
from rlmega.rollout.guard import Limit, OutOfTime, run_guarded, unwrapped
from rlmega.rollout.request import RolloutRequest
from rlmega.rollout.template import Template

_FAILED = "the rollout function failed: "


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


async def run_episode(
    task: RolloutTask,
    request: RolloutRequest,
    index: int,
    images: tuple[Image, ...],
    generate: Callable[[TurnRequest], Awaitable[Completion]],
) -> Sample:
    """The group's sample of that index. A failure of the rollout function costs this one sample."""
    prompt = request.prompt
    greedy = replace(request.sampling, temperature=0, keeps_sets=False, routes_from=None)  # it does not train
    sampling = request.sampling if index < request.samples else greedy
    limit = Limit(task.timeout_s) if task.timeout_s else None
    ended = False
    routes_from = sampling.routes_from  # earlier turns keep their routes

    async def draw(ids: list[int], max_tokens: int, turn: int) -> Completion:
        nonlocal routes_from
        if ended:  # the function has outlived its time limit, or left a task behind
            raise asyncio.CancelledError
        later = (request.round, turn) if request.round or turn else ()
        seed = (task.seed, request.validation, request.step, request.group, index, *later)
        limited = replace(sampling, max_tokens=max_tokens, stop_ids=task.stop_ids, routes_from=routes_from)
        with limit.lifted() if limit else contextlib.nullcontext():
            reply = await generate(TurnRequest(ids, limited, seed, request.validation, images, prompt.reserved))
        if reply.routes is not None:
            routes_from = len(ids) + len(reply.ids) - 1
        return reply

    chat = Conversation(prompt, sampling.max_tokens, task.template, task.stop_ids, draw)
    try:
        score, extras = await _converse(task.converse, chat, limit)
    finally:
        ended = True
    sample = chat.sample(request.group)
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
