"""Messages in OpenAI's and ShareGPT's forms, read into the one form that chat templates take."""

from typing import Any

from rlmega.config.checks import require
from rlmega.data.cells import unpack
from rlmega.data.images import PLACEHOLDER
from rlmega.errors import InputError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool")
_CALLERS = ("function_call", "tool_call")  # roles of a message whose text is the assistant's calls
_MEDIA = ("image", "images", "image_url", "video", "videos", "audio")
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "trainable")
_LOSS_FLAGS = (*WEIGHT_KEYS, "loss", "train", "training", "masked")
_PART_FLAGS = "loss_flags_of_parts"


def parse_messages(place: str, items: list[Any], images: list[Any]) -> list[Message]:
    """Each has a role, and text or tool calls. An image among a message's parts is appended to `images`."""
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        name = f"{place}: message {number}"
        message = _message(name, unpack(place, f"message {number}", item), images)
        is_call = message["role"].lower() in _CALLERS
        if is_call:
            calls = parse_calls(name, message.get("content"))
            message |= {"role": "assistant", "content": "", "tool_calls": calls}
        if is_call and messages and messages[-1]["role"] == "assistant":  # one turn, after a remark or another call
            earlier = messages.pop()
            message |= earlier | {"tool_calls": (earlier.get("tool_calls") or []) + message["tool_calls"]}
        messages.append(message)
    return messages


def _message(name: str, item: Any, images: list[Any]) -> Message:
    wrong = f'{name} must be {{"role": text, "content": text}}, or ShareGPT\'s "from" and "value"'
    if not isinstance(item, dict):
        raise InputError(f"{wrong}, not {item!r:.80}.")
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if isinstance(message.get("content"), list):
        message |= _join_parts(name, message["content"], images)
    if message.get("tool_calls"):
        message["tool_calls"] = _calls(name, message["tool_calls"])
    elif message.get("function_call"):
        message["tool_calls"] = parse_calls(name, message.pop("function_call"))
    speaks = any(message.get(key) for key in ("tool_calls", *REASONING_KEYS))
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content", "" if speaks else None), str):
        raise InputError(f"{wrong}, not {item!r:.80}.")
    for key in REASONING_KEYS:
        require(isinstance(message.get(key, ""), str), f"{name}: its {key} must be text.")
    for key in _MEDIA:
        if message.get(key):
            raise InputError(f"{name} has a key {key!r}, which is not read. Give images as parts of its content.")
    message["role"] = _ROLES.get(message["role"].strip().lower(), message["role"])
    return message


def _join_parts(name: str, parts: list[Any], images: list[Any]) -> Message:
    """The parts follow one another with nothing between them, as templates that take parts write them."""
    texts = []
    thoughts = []
    flags = []
    for item in parts:
        part = unpack(name, "a part", item)
        if not isinstance(part, dict):
            raise InputError(f'{name}: a part of its content must be {{"type": ..., ...}}, not {part!r:.80}.')
        kind = part.get("type") or next((key for key, value in part.items() if value is not None), None)
        text = next((part[key] for key in ("text", "thinking", "value", "content") if part.get(key) is not None), None)
        flags.append({key: part[key] for key in _LOSS_FLAGS if part.get(key) is not None})
        if kind in ("image", "image_url", "input_image"):
            images.append(part)
            texts.append(PLACEHOLDER)
        elif kind in ("text", "input_text", "output_text") and isinstance(text, str):
            texts.append(text)
        elif kind in ("thinking", "reasoning") and isinstance(text, str):
            thoughts.append(text)
        else:
            raise InputError(
                f"{name} has a part of the type {kind!r:.80}, {part!r:.80}, and only text, reasoning and images are "
                "supported. Give a video's frames as images and a call in tool_calls, or remove the row."
            )
    joined: Message = {"content": "".join(texts)}
    if thoughts:
        joined["reasoning_content"] = "".join(thoughts)
    if any(flags):
        joined[_PART_FLAGS] = flags
    return joined


def _calls(name: str, value: Any) -> list[dict[str, Any]]:
    """Their arguments stay as they are stored, since some templates want an object and others its JSON."""
    value = unpack(name, "a tool call", value)
    calls = [unpack(name, "a tool call", item) for item in (value if isinstance(value, list) else [value])]
    for call in calls:
        function = function_of(call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'{name}: a tool call must be {{"name": text, "arguments": ...}}, not {call!r:.80}.')
        arguments_of(function, name)
    return calls


def parse_calls(name: str, value: Any) -> list[dict[str, Any]]:
    """In the form that every template reads."""
    return [call if "function" in call else {"type": "function", "function": call} for call in _calls(name, value)]


def function_of(entry: dict[str, Any]) -> Any:
    """The part of a call or a schema that holds its name."""
    return entry.get("function") or entry


def arguments_of(function: dict[str, Any], place: str = "a message") -> Any:
    """A call's arguments as an object, however often they were turned into JSON."""
    arguments = function.get("arguments")
    if isinstance(arguments, str) and arguments.lstrip().startswith('"{'):
        arguments = unpack(place, "a tool call's arguments", f"[{arguments}]")[0]
    return unpack(place, "a tool call's arguments", arguments) or {}


def loss_flag(name: str, message: Message) -> bool | None:
    """Whether a message is marked as carrying loss, or None if it has no mark."""
    own = _flag(name, message)
    parts = [_flag(f"{name}: a part", part) for part in message.get(_PART_FLAGS, ())]
    if not parts:
        return own
    verdicts = {own is not False if flag is None else flag for flag in parts} | ({own} - {None})
    if len(verdicts) > 1:
        raise InputError(
            f"{name} marks only some of its parts as carrying loss, and a message carries loss wholly or not. "
            "Mark them alike, or split the message."
        )
    return verdicts.pop()


def _flag(name: str, holder: dict[str, Any]) -> bool | None:
    flags = {key: holder[key] for key in _LOSS_FLAGS if key in holder}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise InputError(f"{name} has {key} {flag!r:.80}, and a message carries loss wholly or not. Give 1 or 0.")
    return all(bool(flag) != (key == "masked") for key, flag in flags.items()) if flags else None


def is_blank(text: str | None) -> bool:
    return not (text or "").replace("\u200b", "").replace("\ufeff", "").strip()


def check_asks(place: str, prompt: list[Message]) -> None:
    """Refuses a prompt that gives the model nothing to answer."""
    questions = [message for message in prompt if message["role"] == "user"][-1:]
    others = [message for message in prompt if message["role"] != "assistant"]
    require(
        not all(is_blank(message.get("content")) for message in questions or others),
        f"{place}: the prompt is empty, with no text from the user to answer. Fill it in, or remove the row.",
    )
