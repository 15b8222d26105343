"""All that the model has read and written in one episode, and the samples that come of it.

Invariants, which the tests assert:
- An exchange goes on from its parent's very ids. Each request to the engine is a prefix of a sample.
- Only the tokens that the model drew carry loss, each in one sample.
- What follows a chain's first prompt stays within the budget, and the whole chain within the context.
"""

import bisect
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rlmega.batch.sample import Image, Sample
from rlmega.batch.sets import SamplingSets
from rlmega.inference.engine import Completion
from rlmega.rewards.score import Response, Turn
from rlmega.rollout.template import Template


class Ask(NamedTuple):
    """For one turn of the model."""

    ids: list[int]
    max_tokens: int
    number: int  # within the episode
    images: tuple[Image, ...]
    routes_from: int  # the earlier places have theirs
    stop: Callable[[list[int]], int | None] | None  # the drawn tokens up to the end of a stop string, if they hold one


@dataclass(eq=False)
class Exchange:
    """A turn of the model, with the tokens that it read since its parent's turn."""

    parent: "Exchange | None"
    added: list[int]
    new_images: tuple[Image, ...] = ()
    reasoning_open: bool = False
    reply: Completion = field(default_factory=Completion)
    text: str = ""  # without its stop token or stop string
    opening: str = ""  # its first words, where the prompt holds them
    ending: str = ""  # token, string, max_tokens or budget
    reward: float = 0.0
    abandoned: bool = False  # its reply never reached the client

    def chain(self) -> list["Exchange"]:
        """From the first, up to itself."""
        chain = [self]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        return chain[::-1]

    def turn(self) -> list["Exchange"]:
        """Itself, after the cut replies of which it is the rest."""
        chain = self.chain()
        return chain[max(place for place, each in enumerate(chain) if each.added) :]

    def context(self) -> list[int]:
        if not self.parent:  # the same list for a whole group, which then travels once
            return self.added
        return [token for each in self.chain()[:-1] for token in each.added + each.reply.ids] + self.added

    def length(self) -> int:
        """Of its context and its reply."""
        return sum(len(each.added) + len(each.reply.ids) for each in self.chain())

    def images(self) -> tuple[Image, ...]:
        return tuple(image for each in self.chain() for image in each.new_images)


class History:
    def __init__(
        self,
        template: Template,
        budget: int,
        context: int,
        request: Callable[[Ask], Awaitable[Completion]],
        allow_images: Callable[[], None] = lambda: None,
    ) -> None:
        """`allow_images` raises InputError if the job would be wrong about a sample that has one."""
        self.template = template
        self.budget = budget
        self.context = context
        self.out_of_room = False  # whether the latest request was refused for its length
        self.overflowed = False  # whether any was
        self.refusal = ""  # the cause of the latest refusal, if there was one
        self._request = request
        self._allow_images = allow_images
        self._numbers = itertools.count()
        self._exchanges: list[Exchange] = []  # in the order in which they ended

    @property
    def exchanges(self) -> list[Exchange]:
        """Those that count. One that was given up on has arrived after all if another goes on from it."""
        continued = {each.parent for each in self._exchanges}
        return [each for each in self._exchanges if not each.abandoned or each in continued]

    @property
    def turns(self) -> int:
        """With those that were given up on."""
        return len(self._exchanges)

    def room(self, exchange: Exchange) -> int:
        """The tokens that are left for its reply."""
        return min(self.budget + len(exchange.chain()[0].added), self.context) - exchange.length()

    def check(self, exchange: Exchange) -> None:
        """Refuses images where they cannot be trained on."""
        layout = self.template.layout
        if not (layout and exchange.images()):
            return
        self._allow_images()
        drawn = (token for each in exchange.chain() for token in each.reply.ids)
        if not set(layout.reserved).isdisjoint(drawn):  # SGLang would look for one more image
            raise ValueError("the model wrote an image or video token, which cannot be part of its next prompt")

    async def draw(self, exchange: Exchange, max_tokens: int | None = None, stop: Sequence[str] = ()) -> None:
        """Gives the exchange its reply, and records it. There must be room."""
        room = self.room(exchange)
        limit = min(room, max_tokens or room)
        known = exchange.parent.length() - 1 if exchange.parent else 0
        stops = (lambda ids: self._up_to_stop(ids, stop)) if stop else None
        reply = await self._request(
            Ask(exchange.context(), limit, next(self._numbers), exchange.images(), known, stops)
        )

        ended = reply.ids[-1] in self.template.stop_ids
        text = self.template.text(reply.ids[:-1] if ended else reply.ids)
        cut = min((text.index(each) for each in stop if each in text), default=None)
        exchange.reply = reply
        exchange.text = text[:cut]
        if cut is not None:
            exchange.ending = "string"
        else:
            exchange.ending = "token" if ended else "budget" if limit == room else "max_tokens"
        self._exchanges.append(exchange)

    def response(self, out_of_budget: bool) -> Response:
        """What a scorer reads."""
        exchanges = self.exchanges
        cut = bool(exchanges) and exchanges[-1].ending in ("budget", "max_tokens")
        turns: dict[Exchange, Turn] = {}
        for each in exchanges:
            start = turns.pop(each.parent, None) if each.parent and not each.added else None  # the rest of a cut reply
            own = Turn(each.text, each.reasoning_open, each.opening)
            turns[each] = replace(start, text=start.text + each.text) if start else own
        return Response(tuple(turns.values()), out_of_budget or cut)

    def sample(self, group: int) -> Sample | None:
        """The last to end, with the others. Images belong to a prompt, so new ones start another sample."""
        by_last: dict[Exchange, list[Exchange]] = {}
        for each in self.exchanges:
            before = by_last.pop(each.parent, []) if each.parent and not each.new_images else []
            by_last[each] = [*before, each]
        samples = [_as_sample(group, turns) for turns in by_last.values()]
        return replace(samples[-1], earlier=tuple(samples[:-1])) if samples else None

    def _up_to_stop(self, ids: list[int], stop: Sequence[str]) -> int | None:
        def holds_one(count: int) -> bool:
            text = self.template.text(ids[:count])
            return any(each in text for each in stop)

        return bisect.bisect_left(range(len(ids)), True, key=holds_one) if holds_one(len(ids)) else None


def _as_sample(group: int, turns: list[Exchange]) -> Sample:
    response = Completion()
    mask: list[int] = []
    rewards: list[float] = []
    for each in turns:
        added = [] if each is turns[0] else each.added
        sets = None if each.reply.sets is None else SamplingSets.empty(len(added))
        response.extend(Completion(added, [0.0] * len(added), each.reply.versions[:1] * len(added), sets))
        response.extend(replace(each.reply, routes=None))
        mask += [0] * len(added) + [1] * len(each.reply.ids)
        rewards += [0.0] * (len(mask) - len(rewards) - 1) + [each.reward]
    routes = [each.reply.routes for each in turns[-1].chain() if each.reply.routes is not None]
    return Sample(
        group,
        turns[0].context(),
        response.ids,
        loss_mask=None if all(mask) else mask,
        logprobs=response.logprobs,
        images=turns[0].images(),
        versions=response.versions,
        sampling_sets=response.sets,
        routes=np.concatenate(routes) if routes else None,
        turn_rewards=rewards if any(rewards) else None,
    )
