"""OpenAI's chat completions on the wire: requests, replies and errors."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlmega.config.checks import require
from rlmega.data.messages import Message
from rlmega.errors import InputError
from rlmega.rollout.conversation import MODEL
from rlmega.rollout.messages import for_client, read_message

TOO_LONG = "context_length_exceeded"
TOO_LONG_WORDS = "This model's maximum context length is"
_MOST_STOPS = 64
_CHUNK_CHARACTERS = 64


class Refusal(Exception):
    """An answer other than 200. It ends neither the episode nor the run."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def wrong_key() -> Refusal:
    return Refusal(401, "Incorrect API key provided. Use chat.api_key, which ends with its episode.", "invalid_api_key")


def too_long(most: int, found: str) -> Refusal:
    message = (
        f"{TOO_LONG_WORDS} {most} tokens. However, your messages resulted in {found} tokens. "
        "Please reduce the length of the messages."
    )
    return Refusal(400, message, TOO_LONG, "messages")


@dataclass
class ChatRequest:
    """Whatever else a client asks for, such as a temperature, has no effect."""

    messages: list[Message]
    images: list[list[bytes]]  # of each message
    tools: list[dict[str, Any]]
    may_call: bool
    max_tokens: int | None
    stop: list[str]
    stream: bool
    stream_usage: bool


@dataclass
class ChatReply:
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


def read_request(body: bytes) -> ChatRequest:
    try:
        return _read(json.loads(body))
    except InputError as error:
        raise Refusal(400, str(error)) from None
    except (ValueError, RecursionError):
        raise Refusal(400, "The body is not valid JSON.") from None


def whole_reply(reply: ChatReply) -> dict[str, Any]:
    choice = {"index": 0, "message": for_client(reply.message), "logprobs": None, "finish_reason": reply.finish_reason}
    return header("chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def header(kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": MODEL}


def chunk(head: dict[str, Any], delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]}


def chunks(head: dict[str, Any], reply: ChatReply, with_usage: bool) -> Iterator[dict[str, Any]]:
    """Those after the first, which names the role."""
    message = for_client(reply.message)
    for key in ("reasoning_content", "content"):
        text = message.get(key) or ""
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            yield chunk(head, {key: text[start : start + _CHUNK_CHARACTERS]})
    for index, call in enumerate(message.get("tool_calls", ())):
        yield chunk(head, {"tool_calls": [call | {"index": index}]})
    yield chunk(head, {}, reply.finish_reason)
    if with_usage:
        yield head | {"choices": [], "usage": _usage(reply)}


def _usage(reply: ChatReply) -> dict[str, int]:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def _read(body: Any) -> ChatRequest:
    require(isinstance(body, dict), "The body must be a JSON object.")
    items = body.get("messages")
    require(isinstance(items, list) and bool(items), "messages must be a list of one or more messages.")
    read = [read_message(f"messages[{number}]", item) for number, item in enumerate(items)]
    require(body.get("n") in (None, 1), "n must be 1. For more replies, send more requests.")
    require(not body.get("functions"), "functions is not supported. Give tools in its place.")
    require(type(body.get("stream") or False) is bool, "stream must be true or false.")
    options = body.get("stream_options")
    return ChatRequest(
        messages=[message for message, _ in read],
        images=[images for _, images in read],
        tools=_tools(body.get("tools") or []),
        may_call=body.get("tool_choice") != "none",
        max_tokens=_limit(body),
        stop=_stops(body.get("stop") or []),
        stream=bool(body.get("stream")),
        stream_usage=isinstance(options, dict) and bool(options.get("include_usage")),
    )


def _tools(tools: Any) -> list[dict[str, Any]]:
    def is_tool(tool: Any) -> bool:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return False
        parameters = function.get("parameters") or {}
        return isinstance(parameters, dict) and isinstance(parameters.get("properties") or {}, dict)

    wanted = "tools must be a list of functions, each with a name and with an object as its parameters."
    require(isinstance(tools, list) and all(map(is_tool, tools)), wanted)
    return tools


def _limit(body: dict[str, Any]) -> int | None:
    limits = {name: body[name] for name in ("max_tokens", "max_completion_tokens") if body.get(name) is not None}
    for name, limit in limits.items():
        require(type(limit) is int and limit > 0, f"{name} must be an integer of 1 or more.")
    return min(limits.values(), default=None)


def _stops(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    valid = isinstance(stops, list) and len(stops) <= _MOST_STOPS and all(isinstance(each, str) for each in stops)
    require(valid, f"stop must be a text, or a list of at most {_MOST_STOPS}.")
    return [each for each in stops if each]
