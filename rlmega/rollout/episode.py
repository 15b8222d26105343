"""One attempt at a prompt, from its first turn to its score."""

import asyncio
import contextlib
import functools
import itertools
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from rlmega.batch.sample import Image, Sample
from rlmega.data.rows import Row
from rlmega.inference.engine import Completion
from rlmega.rewards.score import Response, Score, describe, failure, read_extras, read_notes, read_score
from rlmega.rollout.conversation import Conversation, RolloutFunction
from rlmega.rollout.dispatcher import TurnRequest
from rlmega.rollout.endpoint.protocol import TOO_LONG_WORDS
from rlmega.rollout.endpoint.server import Endpoint
from rlmega.rollout.guard import Limit, OutOfTime, run_guarded, unwrapped
from rlmega.rollout.history import Ask, History
from rlmega.rollout.request import RolloutRequest
from rlmega.rollout.template import Template

_FAILED = "the rollout function failed: "


@dataclass
class RolloutTask:
    """What turns a prompt into a scored sample."""

    template: Template
    converse: RolloutFunction
    score: Callable[[Row, Response], Future[Score]]
    seed: int
    context: int = sys.maxsize  # the most tokens in a sample
    stopping: Callable[[], bool] = lambda: False  # whether the job has been told to end
    timeout_s: float | None = None  # between two turns, if `converse` is the user's own
    endpoint: Endpoint | None = None  # likewise
    score_group: Callable[[Row, Sequence[Sample]], Future[Score]] | None = None
    allow_images: Callable[[bool], None] = lambda _: None  # told whether they are validation's. It raises InputError


async def run_episode(
    task: RolloutTask,
    request: RolloutRequest,
    index: int,
    images: tuple[Image, ...],
    generate: Callable[[TurnRequest], Awaitable[Completion]],
) -> Sample:
    """The group's episode of that index. A failure of the rollout function costs this one episode."""
    prompt = request.prompt
    limit = Limit(task.timeout_s) if task.timeout_s else None
    ended = False

    async def draw(ask: Ask) -> Completion:
        if ended:  # the function has outlived its time limit, or left a task behind
            raise asyncio.CancelledError
        with limit.lifted() if limit else contextlib.nullcontext():
            return await generate(_turn_request(task, request, index, ask))

    allow_images = functools.partial(task.allow_images, request.validation)
    history = History(task.template, request.sampling.max_tokens, task.context, draw, allow_images)
    serving = task.endpoint.episode(history, prompt.row.variables, limit) if task.endpoint else None
    with serving or contextlib.nullcontext() as connect:
        chat = Conversation(prompt, images, history, connect)
        try:
            score, extras = await _converse(task.converse, chat, history, limit)
        finally:
            ended = True
    sample = chat.sample(request.group)
    if score is None:  # the user's function may have left something in its row for the scorer
        score = await asyncio.wrap_future(task.score(chat.row if limit else prompt.row, chat.response()))
    return _scored(replace(sample, extras=read_extras(extras), notes=read_notes(extras)), score, prompt.row)


async def settle_group(task: RolloutTask, row: Row, samples: list[Sample]) -> list[Sample]:
    """With each episode's whole reward: its score, and what its turns were given."""

    def with_turns(sample: Sample) -> Sample:
        by_turn = sum(sum(each.turn_rewards or ()) for each in sample.episode)
        return sample.with_bonus(by_turn) if by_turn and sample.reward is not None else sample

    return list(map(with_turns, await _score_group(task, row, samples)))


async def _score_group(task: RolloutTask, row: Row, samples: list[Sample]) -> list[Sample]:
    """With the scores of reward.group_function, which sees those that have one so far."""
    members = {index: sample for index, sample in enumerate(samples) if sample.reward is not None}
    if not task.score_group or not members:
        return samples
    result = await asyncio.wrap_future(task.score_group(row, list(members.values())))
    if not result.error and len(result.members) != len(members):
        result = Score(None, error=f"the group function gave {len(result.members)} scores for {len(members)} responses")
    scores = dict(zip(members, itertools.repeat(result) if result.error else result.members, strict=False))
    return [_scored(each, scores[index], row) if index in scores else each for index, each in enumerate(samples)]


def _turn_request(task: RolloutTask, request: RolloutRequest, index: int, ask: Ask) -> TurnRequest:
    sampling = replace(request.sampling, max_tokens=ask.max_tokens, stop_ids=task.template.stop_ids)
    if index == request.samples:  # the greedy one, which does not train
        sampling = replace(sampling, temperature=0, keeps_sets=False, routes_from=None)
    if sampling.routes_from is not None:
        sampling = replace(sampling, routes_from=ask.routes_from)
    later = (request.round, ask.number) if request.round or ask.number else ()
    seed = (task.seed, request.validation, request.step, request.group, index, *later)
    reserved = task.template.layout.reserved if task.template.layout and ask.images else ()
    return TurnRequest(ask.ids, sampling, seed, request.validation, ask.images, reserved, ask.stop)


def _scored(sample: Sample, score: Score, row: Row) -> Sample:
    return replace(
        sample,
        reward=score.value,
        extras=sample.extras | score.extras,
        error=score.error,
        notes=sample.notes | score.notes,
        source=row.place,
        skipped=score.value is None and not score.error,
    )


async def _converse(
    function: RolloutFunction, chat: Conversation, history: History, limit: Limit | None
) -> tuple[Score | None, dict[Any, Any]]:
    """The score, unless that is left to the scorer, and the function's extras."""
    try:
        result = await (run_guarded(function(chat), limit) if limit else function(chat))
        score = None if result is None else read_score(result, _FAILED + "it")
        if not chat.turns and (score is None or score.value is not None):
            refused = f"its last request was refused: {history.refusal.rstrip('.')}"
            cause = refused if history.refusal else "it returned without calling `generate` or the endpoint"
            return Score(None, error=_FAILED + cause), {}
        return score, dict(chat.extras)
    except OutOfTime as error:
        return Score(None, error=f"{_FAILED}{error} (rollout.function_timeout_s)"), {}
    except Exception as error:
        if history.overflowed and chat.turns and _is_too_long(error):  # as when `generate` is cut
            history.out_of_room = True  # a request beside it may have come later
            return None, dict(chat.extras)
        return failure(unwrapped(error), _FAILED), {}


def _is_too_long(error: BaseException) -> bool:
    """Whether it is the endpoint's refusal of a long context, which a framework may have wrapped."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_too_long, error.exceptions))
    return TOO_LONG_WORDS in describe(error) or (error.__cause__ not in (None, error) and _is_too_long(error.__cause__))
