"""Messages in OpenAI's form, to and from the form that chat templates take. A wrong one raises InputError."""

import base64
import binascii
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rlmega.batch.sample import Image
from rlmega.config.checks import require
from rlmega.data.images import PLACEHOLDER
from rlmega.data.messages import REASONING_KEYS, Message, arguments_of, function_of
from rlmega.errors import InputError
from rlmega.rollout.formats import Reply
from rlmega.rollout.template import IMAGE

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def read_message(name: str, item: Any) -> tuple[Message, list[bytes]]:
    """With the files of its images."""
    require(isinstance(item, Mapping), f"{name} must be an object with a role and content.")
    role = item.get("role")
    require(isinstance(role, str) and role in _ROLES, f"{name}.role must be one of: {', '.join(_ROLES)}.")
    content = item.get("content")
    text, images = read_content(name, "" if content is None and role in ("assistant", "tool") else content)
    message: Message = {"role": _ROLES[role], "content": text}
    message |= {key: item[key] for key in ("name", "tool_call_id") if isinstance(item.get(key), str)}
    reasoning = next((item[key] for key in REASONING_KEYS if isinstance(item.get(key), str) and item[key]), None)
    if reasoning:
        message["reasoning_content"] = reasoning
    if item.get("tool_calls"):
        require(isinstance(item["tool_calls"], list), f"{name}.tool_calls must be a list.")
        message["tool_calls"] = [_read_call(f"{name}.tool_calls", call) for call in item["tool_calls"]]
    return message, images


def read_content(name: str, content: Any) -> tuple[str, list[bytes]]:
    if isinstance(content, str):
        return content, []
    require(isinstance(content, list), f"{name}.content must be text or a list of parts.")
    texts = []
    images = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "image_url":
            images.append(_read_image(name, part.get("image_url")))
        else:
            require(kind == "text" and isinstance(part.get("text"), str), f"{name}: a part must be text or image_url.")
        texts.append(part["text"] if kind == "text" else IMAGE)
    return "".join(texts), images


def as_message(reply: Reply, turn: int) -> Message:
    """For a template. The calls that it holds have ids, which are distinct within an episode."""
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    calls = [call for call in reply.calls if call]
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{turn}_{number}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(calls)
        ]
    return message


def for_client(message: Message) -> Message:
    """A call's arguments are JSON there."""
    if not message.get("tool_calls"):
        return dict(message)
    calls = []
    for number, call in enumerate(message["tool_calls"]):
        function = function_of(call)
        function = {"name": function["name"], "arguments": json.dumps(arguments_of(function))}
        calls.append({"id": call.get("id", f"call_{number}"), "type": "function", "function": function})
    return message | {"content": message.get("content") or None, "tool_calls": calls}


def with_image_parts(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    """A row's messages, for a client."""
    left = iter(images)

    def parts(text: str) -> list[dict[str, Any]]:
        first, *rest = text.split(PLACEHOLDER)
        found: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for more in rest:
            url = f"data:image/png;base64,{base64.b64encode(next(left).png).decode()}"
            found += [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": more}]
        return [part for part in found if part.get("text") != ""]

    return [
        each | {"content": parts(each["content"])} if images and PLACEHOLDER in (each.get("content") or "") else each
        for each in map(for_client, messages)
    ]


def _read_call(name: str, call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{name}: each needs a function with a name.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    require(isinstance(arguments, dict), f"{name}: a function's arguments must be a JSON object.")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": function}


def _read_image(name: str, image: Any) -> bytes:
    """Never a path or an address, which the trainer would open for whoever wrote the message."""
    url: Any = image.get("url") if isinstance(image, Mapping) else image
    require(isinstance(url, str) and url.startswith("data:"), f"{name}: an image must be a data: URL in base64.")
    try:
        return base64.b64decode(url.partition(",")[2])
    except (binascii.Error, ValueError):
        raise InputError(f"{name}: an image's data: URL is not valid base64.") from None
