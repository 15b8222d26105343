"""One episode's requests: which earlier exchange each goes on from. It lives on the scheduler's event loop."""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlmega.data.chat import MARK
from rlmega.data.messages import Message
from rlmega.errors import InputError, first_line
from rlmega.rollout.endpoint.protocol import TOO_LONG, ChatReply, ChatRequest, Refusal, too_long, wrong_key
from rlmega.rollout.formats import KNOWN, Reply, Tools
from rlmega.rollout.history import Exchange, History
from rlmega.rollout.messages import as_message
from rlmega.rollout.template import Variables


@dataclass
class Pending:
    """A request that has been checked and encoded."""

    request: ChatRequest
    exchange: Exchange
    digests: list[bytes]  # of its tools and its first messages, from none of them to all
    prefilled: bool  # whether its prompt ends in the words of its last message, which the model has not drawn


class Session:
    def __init__(self, history: History, variables: Variables, most_requests: int) -> None:
        """`variables` are the row's own, for the template."""
        self._history = history
        self._template = history.template
        self._variables = variables
        self._most = most_requests
        self._requests = 0
        self._known: dict[bytes, Exchange] = {}  # by the conversation that ends in its reply
        # Replies that added no word to their request's last message, by that request.
        self._wordless: dict[bytes, list[Exchange]] = defaultdict(list)
        self._calls_given: dict[Exchange, int] = {}  # to the client, broken ones too
        self._reasoning: dict[Exchange, str] = {}
        self._attempts: dict[bytes, list[Exchange]] = defaultdict(list)  # by their requests
        self._drawing: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def prepare(self, request: ChatRequest, is_retry: bool) -> Pending:
        """Raises Refusal."""
        history = self._history
        history.out_of_room = False
        try:
            return await self._prepare(request, is_retry)
        except Refusal as refusal:
            history.out_of_room = refusal.code == TOO_LONG
            history.overflowed |= history.out_of_room
            history.refusal = str(refusal)
            raise

    async def _prepare(self, request: ChatRequest, is_retry: bool) -> Pending:
        digests = _digests(request)
        if is_retry:
            self._give_up_on_one(self._attempts[digests[-1]])
        if self._requests >= self._most:
            raise Refusal(400, f"This episode has made its {self._most} requests (rollout.endpoint.max_requests).")
        self._requests += 1
        self._check_size(request)
        try:
            exchange, prefilled = await self._encode(request, digests)
            self._history.check(exchange)
        except InputError as error:
            raise Refusal(400, str(error)) from None
        except Exception as error:  # a template can raise anything
            raise Refusal(400, f"These messages cannot be encoded: {first_line(error)}") from None
        room = self._history.room(exchange)
        if room <= 0:
            raise too_long(exchange.length() + room, str(exchange.length()))
        self._attempts[digests[-1]].append(exchange)
        return Pending(request, exchange, digests, prefilled)

    async def complete(self, pending: Pending) -> ChatReply:
        """Raises Refusal if the episode ends first."""
        request = pending.request
        exchange = pending.exchange
        if self._closed:
            raise wrong_key()
        task = asyncio.create_task(self._history.draw(exchange, request.max_tokens, request.stop))
        self._drawing.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._drawing.discard(task)
            task.cancel()
        if task.cancelled():
            raise wrong_key()
        task.result()
        return self._reply(pending)

    def close(self) -> None:
        self._closed = True
        for task in self._drawing:
            task.cancel()

    def _reply(self, pending: Pending) -> ChatReply:
        request = pending.request
        exchange = pending.exchange
        cut = exchange.ending in ("budget", "max_tokens")
        tools = request.tools if request.may_call and not cut else ()
        reply = self._parse(exchange, tools)
        message = as_message(reply, self._history.turns)
        self._calls_given[exchange] = len(reply.calls)
        self._reasoning[exchange] = reply.reasoning.strip()
        self._known[_after(pending.digests[-1], message, [])] = exchange
        last = request.messages[-1]
        if pending.prefilled or not (exchange.parent or last["role"] == "assistant"):
            exchange.opening = self._template.opening(exchange.added, last, exchange.reply.ids)
        if pending.prefilled or not exchange.added:  # it has gone on from those words, and a client may join the two
            joined = _after(pending.digests[-2], message | {"content": last["content"] + message["content"]}, [])
            if joined == pending.digests[-1]:
                self._wordless[joined].append(exchange)
            else:
                self._known[joined] = exchange
        reason = "length" if cut else "tool_calls" if "tool_calls" in message else "stop"
        drawn = len(exchange.reply.ids)
        return ChatReply(message, reason, exchange.length() - drawn, drawn)

    def _parse(self, exchange: Exchange, tools: Tools) -> Reply:
        """The rest of a cut reply is read with its start, and holds what the client does not have yet."""
        parse = self._template.format.parse
        *earlier, _ = turn = exchange.turn()
        start = self._template.text([token for each in earlier for token in each.reply.ids])
        whole = parse(start + exchange.text, turn[0].reasoning_open, tools)
        if not earlier:
            return whole
        sent = parse(start, turn[0].reasoning_open, tools)
        calls = whole.calls[sum(self._calls_given[each] for each in earlier) :]
        return Reply(_beyond(sent.content, whole.content), _beyond(sent.reasoning, whole.reasoning), calls)

    async def _encode(self, request: ChatRequest, digests: list[bytes]) -> tuple[Exchange, bool]:
        """The exchange, and whether it is prefilled with the request's last message."""
        template = self._template
        messages = request.messages
        variables = {**self._variables, "tools": request.tools or None}
        if request.tools and not template.format.example:
            raise InputError(f"The chat template teaches no syntax for tools that rlmega reads: {KNOWN}.")
        seen, parent = next(self._continued(request, digests, variables), (0, None))
        if parent is None:
            ids = template.whole(messages, variables)
        elif seen == len(messages) and parent.ending != "token":  # it asks for the rest of that reply
            ids = []
        else:
            new = messages[seen:]
            opening = new.pop()["content"] if new and _is_prefill(new[-1]) else ""
            ids = template.between_turns(parent.reply.ids[-1], new, variables, messages[:seen], opening)
        files = [file for images in request.images[seen:] for file in images]
        exchange = Exchange(parent, ids)
        if files:
            start = parent.length() if parent else 0
            exchange = Exchange(parent, *await asyncio.to_thread(template.with_images, ids, files, start))
        exchange.reasoning_open = template.opens_reasoning(ids, messages[seen:])
        if parent and not ids:
            exchange.reasoning_open = template.format.is_thinking(parent.text, parent.reasoning_open)
        return exchange, len(messages) > max(seen, 1) and _is_prefill(messages[-1])

    def _continued(
        self, request: ChatRequest, digests: list[bytes], variables: Variables
    ) -> Iterator[tuple[int, Exchange]]:
        """The exchanges that the request's first messages end in, the latest first, each with the number of those.

        Where the client or the template drops a turn's reasoning, history is rewritten, as it will be in use.
        """
        text = None
        for seen in range(len(request.messages), 0, -1):
            # A request shows nothing of a wordless reply, so it is no sign that one which was given up on arrived.
            arrived = (each for each in reversed(self._wordless.get(digests[seen], ())) if not each.abandoned)
            exchange = next(arrived, self._known.get(digests[seen]))
            if not exchange:
                continue
            thoughts = [self._reasoning[each] for each in exchange.chain() if self._reasoning[each]]
            if seen == len(request.messages) and exchange.ending != "token":
                thoughts = []
            if thoughts and text is None:
                text = self._template.render(list(map(_with_marked_reasoning, request.messages)), variables)
            if all(MARK + thought in (text or "") for thought in thoughts):
                yield seen, exchange

    def _check_size(self, request: ChatRequest) -> None:
        """Before the tokenizer and Pillow, which would take long over what cannot fit."""
        context = self._history.context
        characters = sum(len(each["content"]) + len(str(each.get("tool_calls", ""))) for each in request.messages)
        least = (characters + len(str(request.tools))) // self._template.longest_token
        if max(least, len(request.messages), sum(map(len, request.images))) > context:
            raise too_long(context, f"more than {context}")

    @staticmethod
    def _give_up_on_one(attempts: list[Exchange]) -> None:
        """A retry says that one reply to this request never arrived. That may be known already."""
        if attempts:
            lost = next((each for each in attempts if each.abandoned), attempts[-1])
            lost.abandoned = True
            attempts.remove(lost)


def _is_prefill(message: Message) -> bool:
    """As the last of a request."""
    return message["role"] == "assistant" and not message.get("tool_calls")


def _beyond(start: str, whole: str) -> str:
    """`start` may end in part of a call, which `whole` no longer holds as text."""
    start = start.lstrip()  # a reply with tags is trimmed, and its start may have had none yet
    whole = whole.lstrip()
    differing = (place for place, (old, new) in enumerate(zip(start, whole, strict=False)) if old != new)
    return whole[next(differing, len(start)) :]


def _with_marked_reasoning(message: Message) -> Message:
    """So that it is not found in an answer that repeats it."""
    reasoning = message.get("reasoning_content")
    return message | {"reasoning_content": MARK + reasoning.strip()} if reasoning else message


def _digests(request: ChatRequest) -> list[bytes]:
    digests = [hashlib.sha256(json.dumps(request.tools, sort_keys=True).encode()).digest()]
    for message, images in zip(request.messages, request.images, strict=True):
        digests.append(_after(digests[-1], message, images))
    return digests


def _after(digest: bytes, message: Message, images: list[bytes]) -> bytes:
    """Clients trim a reply, write its arguments anew and rename its calls, and it stays the same message."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    said = json.dumps([message["role"], content, calls], sort_keys=True).encode()
    return hashlib.sha256(b"".join([digest, said, *images])).digest()
