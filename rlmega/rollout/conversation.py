"""One sample in the making: what a rollout function is given.

Invariants, which the tests assert:
- Ids are only ever appended. Each request to the engine is a prefix of what the trainer gets.
- Only the tokens that the model drew carry loss.
- The response, with all that was added to it, stays within the budget.
"""

import copy
import functools
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any

from rlmega.batch.sample import Sample
from rlmega.batch.sets import SamplingSets
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row, as_messages
from rlmega.inference.engine import Completion
from rlmega.rewards.answer import open_mark
from rlmega.rewards.score import Response, Turn
from rlmega.rewards.truth import for_function
from rlmega.rollout.template import Template

_TAIL_TOKENS = 32  # enough for any mark that a prompt ends in


class Conversation:
    def __init__(
        self,
        prompt: Prompt,
        budget: int,
        template: Template,
        stop_ids: tuple[int, ...],
        request: Callable[[list[int], int, int], Coroutine[Any, Any, Completion]],
    ) -> None:
        """`request` takes the ids so far, the most tokens to draw and the number of earlier turns."""
        self.tokenizer = template.tokenizer
        self.extras: dict[str, float] = {}  # logged like a scorer's other numbers
        self.truncated = False  # the budget has run out
        self._prompt = prompt
        self._budget = budget
        self._template = template
        self._stop_ids = stop_ids
        self._request = request
        self._response = Completion()  # all turns, and the messages between them
        self._mask: list[int] = []
        self._turns: list[Turn] = []
        self._pending: list[Mapping[str, Any]] = []
        self._between: list[int] = []  # the ids of those messages, which join the rest with the model's answer
        self._busy = False

    @functools.cached_property
    def row(self) -> Row:
        """This conversation's own copy of the data row."""
        row = copy.deepcopy(self._prompt.row)
        return replace(row, ground_truth=for_function(row.ground_truth))

    @property
    def turns(self) -> int:
        return len(self._turns)

    async def generate(self) -> str:
        """The model's next turn, without its stop token."""
        if self.truncated:
            raise ValueError("rollout.max_response_tokens is used up. Check `truncated` before `generate`")
        if self._busy:
            raise ValueError("a conversation has one turn at a time. Await `generate` before the next call")
        if self.turns and not self._pending:
            raise ValueError("the model has just spoken. `add` a message before the next `generate`")
        if any(token in self._response.ids for token in self._prompt.reserved):  # SGLang would look for one more image
            raise ValueError("the model wrote an image or video token, which cannot be part of its next prompt")
        if self.turns:
            reasoning_open = self._template.opens_reasoning(self._between, self._pending)
        else:
            reasoning_open = self._template.opens_reasoning(self._prompt.ids, self._prompt.row.prompt)
        context = self._response.ids + self._between
        self._busy = True
        try:
            reply = await self._request(self._prompt.ids + context, self._budget - len(context), self.turns)
        finally:
            self._busy = False
        self._record(reply)
        self._pending = []
        self._between = []
        self.truncated = reply.ids[-1] not in self._stop_ids
        spoken = reply.ids if self.truncated else reply.ids[:-1]
        opening = "" if self.turns else self._opening(spoken)
        self._turns.append(Turn(self._template.text(spoken), reasoning_open, opening))
        return str(self.tokenizer.decode(spoken))

    def _record(self, reply: Completion) -> None:
        count = len(self._between)
        sets = None if reply.sets is None else SamplingSets.empty(count)
        self._response.extend(Completion(self._between, [0.0] * count, reply.versions[:1] * count, sets))
        self._response.extend(reply)
        self._mask += [0] * count + [1] * len(reply.ids)

    def _opening(self, spoken: list[int]) -> str:
        """The words of the first turn that stand in the prompt."""
        text = self._template.text
        tail = self._prompt.ids[-_TAIL_TOKENS:]
        last = as_messages(self._prompt.row.prompt)[-1]
        words = last.get("content", "") if last["role"] == "assistant" else open_mark(text(tail))
        # Some tokenizers drop the space that a text starts with.
        spaced = words and text(tail + spoken[:1]) == f"{text(tail)} {text(spoken[:1])}"
        return f"{words} " if spaced else words

    def add(self, *messages: Mapping[str, Any]) -> None:
        """Messages for the model to answer. Sets `truncated` if they leave it no token to answer with."""
        if not self.turns or self._busy:
            raise ValueError("messages follow a turn of the model. Await `generate` before `add`")
        self._pending += messages
        self._between = self._template.between_turns(self._response.ids[-1], self._pending, self._prompt.row.variables)
        self.truncated |= len(self._response.ids) + len(self._between) >= self._budget

    def response(self) -> Response:
        """What a scorer reads."""
        return Response(tuple(self._turns), self.truncated)

    def sample(self, group: int) -> Sample:
        """Not yet scored. It ends with the model's last turn."""
        return Sample(
            group,
            self._prompt.ids,
            list(self._response.ids),
            loss_mask=None if all(self._mask) else self._mask,
            logprobs=self._response.logprobs,
            versions=self._response.versions,
            sampling_sets=self._response.sets,
            routes=self._response.routes,
            truncated=self.truncated,
            response=self.response().text,
            data_source=self._prompt.row.data_source,
        )


# It returns what a scorer may return, or None to leave the reward to the scorer.
RolloutFunction = Callable[[Conversation], Coroutine[Any, Any, Any]]


async def one_turn(chat: Conversation) -> None:
    await chat.generate()
