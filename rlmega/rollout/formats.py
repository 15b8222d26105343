"""How each family writes its reasoning and its tool calls, and which of those ways a chat template teaches."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from rlmega.data.chat import MARK
from rlmega.data.messages import Message, function_of

Tools = Sequence[Mapping[str, Any]]
_OPEN = "<tool_call>"
_CLOSE = "</tool_call>"
_END = rf"\s*(?:{_CLOSE}|\Z)"
_PYTHONS = {"True": True, "False": False, "None": None}  # as Jinja writes them


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass
class Reply:
    """A turn of the model, taken apart."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call | None] = field(default_factory=list)  # None for a broken one, which stays in `content`


class Format:
    """Reasoning in <think>, and no calls."""

    example = ""  # of a call, for a model that has written a broken one
    tagged = False  # whether calls stand in <tool_call>
    answer_header = ""  # between the prompt for a turn and the words of its answer
    # Tokens that end the model's turn, with what its template writes for each.
    endings: ClassVar[Mapping[str, str]] = {}

    def parse(self, text: str, reasoning_open: bool = False, tools: Tools = ()) -> Reply:
        """Without `tools`, a call is only text. So is one inside the reasoning."""
        reply = Reply()
        text = "<think>" + text if reasoning_open else text
        openings = re.compile(f"<think>|{_OPEN}" if tools and self.tagged else "<think>")
        place = 0
        while found := openings.search(text, place):
            reply.content += text[place : found.start()]
            if found[0] == _OPEN:
                place = self._add_call(reply, text, found, tools)
            else:
                thought, closing, _ = text[found.end() :].partition("</think>")
                reply.reasoning += thought
                place = found.end() + len(thought + closing)
        reply.content += text[place:]
        return _trimmed(reply) if place else reply

    def is_thinking(self, text: str, reasoning_open: bool) -> bool:
        """Whether a turn that was cut after `text` is still inside its reasoning."""
        _, opened, after = ("<think>" * reasoning_open + text).rpartition("<think>")
        return bool(opened) and "</think>" not in after

    def fit(self, message: Message) -> Message:
        """An assistant's message, as the family's template reads it."""
        return message

    def is_taught(self, probe: str) -> bool:
        """`probe` is a template's text from a user's question on, in which the assistant makes `PROBE`."""
        return PROBE in self.parse(probe, tools=[PROBE_TOOL]).calls

    def _read_call(self, text: str, start: int, tools: Tools) -> tuple[Call, int] | None:
        """The call after an opening tag, and where it ends. A closing tag within its arguments does not end it."""
        return None

    def _add_call(self, reply: Reply, text: str, opening: re.Match[str], tools: Tools) -> int:
        found = self._read_call(text, opening.end(), tools)
        reply.calls.append(found[0] if found else None)
        if found:
            return found[1]
        broken = "".join(text[opening.start() :].partition(_CLOSE)[:2])
        reply.content += broken
        return opening.start() + len(broken)


class Json(Format):
    """Qwen2.5, Qwen3 and SmolLM3."""

    example = '{"name": ..., "arguments": {...}}'
    tagged = True

    def _read_call(self, text: str, start: int, tools: Tools) -> tuple[Call, int] | None:
        start += len(text[start:]) - len(text[start:].lstrip())
        with contextlib.suppress(ValueError, RecursionError):
            value, stop = json.JSONDecoder().raw_decode(text, start)
            call = _as_call(value, "arguments")
            end = re.compile(_END).match(text, stop)
            return (call, end.end()) if call and end else None
        return None


class JsonInContent(Json):
    """For a template that teaches it and leaves out a message's `tool_calls`, as SmolLM3's does."""

    def fit(self, message: Message) -> Message:
        functions = (function_of(call) for call in message.get("tool_calls", ()))
        calls = [f"{_OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{_CLOSE}" for function in functions]
        return message | {"content": "\n".join(filter(None, [message.get("content"), *calls])), "tool_calls": []}


class _Pairs(Format):
    """A name, and then each argument as plain text between tags. The tool's schema says which are more than text."""

    tagged = True
    name: re.Pattern[str]
    pair: re.Pattern[str]
    end: re.Pattern[str]

    def _read_call(self, text: str, start: int, tools: Tools) -> tuple[Call, int] | None:
        named = self.name.match(text, start)
        if not named:
            return None
        functions = [function_of(dict(tool)) for tool in tools]
        schema: dict[str, Any] = next((function for function in functions if function["name"] == named[1]), {})
        parameters = schema.get("parameters") or {}
        wanted = parameters.get("properties") or {}
        arguments = {}
        place = named.end()
        while pair := self.pair.match(text, place):
            arguments[pair[1]] = _typed(pair[2], _alternatives(wanted.get(pair[1]), parameters))
            place = pair.end()
        end = self.end.match(text, place)
        return (Call(named[1], arguments), end.end()) if end else None


class Xml(_Pairs):
    """Qwen3-Coder and Qwen3.5."""

    example = "<function=NAME><parameter=KEY>VALUE</parameter></function>"
    name = re.compile(r"\s*<function=([^>\s]+)>")
    pair = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL)
    end = re.compile(rf"\s*</function>{_END}")


class Glm(_Pairs):
    example = "NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    name = re.compile(r"\s*([\w.-]+)")
    pair = re.compile(
        rf"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*<arg_key>|{_END})", re.DOTALL
    )
    end = re.compile(_END)


class Llama(Format):
    """Llama 3.1 to 3.3: a whole turn is one call."""

    example = '{"name": ..., "parameters": {...}}'
    endings: ClassVar = {"<|eom_id|>": "<|eot_id|>"}

    def parse(self, text: str, reasoning_open: bool = False, tools: Tools = ()) -> Reply:
        reply = super().parse(text, reasoning_open)
        body = reply.content.strip().removeprefix("<|python_tag|>").strip()
        if tools and body.startswith("{") and '"parameters"' in body:
            call = _as_call(_loaded(body), "parameters")
            reply.calls.append(call)
            reply.content = "" if call else reply.content
        return reply

    def is_taught(self, probe: str) -> bool:
        return json.dumps({"name": PROBE.name, "parameters": PROBE.arguments}) in probe and _OPEN not in probe


class Harmony(Format):
    """gpt-oss: a turn is several messages, each with a header that names its channel and any recipient."""

    example = "<|channel|>commentary to=functions.NAME<|message|>{...}"
    answer_header = "<|channel|>final<|message|>"
    endings: ClassVar = {"<|return|>": "<|end|>"}

    def parse(self, text: str, reasoning_open: bool = False, tools: Tools = ()) -> Reply:
        reply = Reply()
        for message in text.split("<|end|><|start|>assistant"):
            header, opened, body = message.removesuffix("<|end|>").partition("<|message|>")
            recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
            if not opened:  # it was cut, or has left the format
                reply.content += "" if "<|channel|>" in header else header
            elif recipient and tools:
                arguments = _loaded(body)
                reply.calls.append(Call(recipient[1], arguments) if isinstance(arguments, dict) else None)
                reply.content += "" if reply.calls[-1] else body
            elif "<|channel|>analysis" in header:
                reply.reasoning += body
            else:
                reply.content += body
        return reply

    def fit(self, message: Message) -> Message:
        """Beside a call, its template takes reasoning or content, and not both."""
        if not message.get("reasoning_content"):
            return message
        return (
            message
            | {"thinking": message["reasoning_content"]}
            | ({"content": ""} if message.get("tool_calls") else {})
        )

    def is_taught(self, probe: str) -> bool:
        return f"to=functions.{PROBE.name}" in probe and "<|channel|>" in probe


PROBE = Call("probe", {"value": f"a{MARK}"})
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE.name,
        "description": "Probes.",
        "parameters": {"type": "object", "properties": {"value": {"type": "string", "description": "Any."}}},
    },
}
KNOWN = "Qwen's JSON and XML, Llama 3, GLM, gpt-oss and SmolLM3"


def find_format(render: Callable[[list[Message], dict[str, Any]], str]) -> Format:
    """`render` applies a chat template to messages and variables. For a syntax that is not known, it has no calls."""
    question: Message = {"role": "user", "content": f"q{MARK}"}
    call = {"id": "123456789", "type": "function", "function": PROBE._asdict()}
    texts = []
    turn: Message = {"role": "assistant", "tool_calls": [call]}
    for messages in ([question], [question, turn]):
        with contextlib.suppress(Exception):  # a template can raise anything
            texts.append(render(messages, {"tools": [PROBE_TOOL]}))
    text = texts[-1] if texts else ""
    if PROBE.arguments["value"] not in text:
        teaches = (
            each for sign, each in (("<function=", Xml), ("<arg_key>", Glm), (_OPEN, JsonInContent)) if sign in text
        )
        return next(teaches, Format)()
    probe = text.partition(question["content"])[2]
    return next((each for each in (Harmony(), Json(), Xml(), Glm(), Llama()) if each.is_taught(probe)), Format())


def _as_call(value: Any, key: str) -> Call | None:
    if isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get(key, {}), dict):
        return Call(value["name"], value.get(key, {}))
    return None


def _loaded(text: str, otherwise: Any = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """An argument's JSON schema, and those that it refers to or combines, as pydantic writes an enum or a union."""
    definitions = {
        f"#/{place}/{name}": each
        for place in ("$defs", "definitions")
        if isinstance(root.get(place), dict)
        for name, each in root[place].items()
    }
    found = [schema]
    for option in filter(lambda each: isinstance(each, dict), found):
        found += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(option.get(key))]
        found.append(definitions.pop(str(option.get("$ref")), None))  # once, since it may refer to itself
    return [option for option in found if isinstance(option, dict)]


def _typed(text: str, options: list[dict[str, Any]]) -> Any:
    """An argument that may be a string is one, as it stands."""
    kinds = str([option.get("type") for option in options])
    if "null" in kinds and text.strip() in ("null", "None"):
        return None
    if "string" in kinds or any(text in (option.get("const"), *_listed(option.get("enum"))) for option in options):
        return text
    return _PYTHONS[text.strip()] if text.strip() in _PYTHONS else _loaded(text, otherwise=text)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _trimmed(reply: Reply) -> Reply:
    """Without the blank lines that lie around tags."""
    return Reply(reply.content.strip(), reply.reasoning.strip(), reply.calls)
