"""A model's chat template, and what it does with each part of a row.

A template is a program, so it is asked, not read: a mark is put into a message, and looked for in the text.
"""

import contextlib
import functools
import itertools
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlmega.data.messages import Message, arguments_of, function_of, is_blank
from rlmega.errors import InputError, first_line

Variables = Mapping[str, Any]

MARK = str(uuid.uuid4().int)  # no row holds it, and no filter changes digits
THINK_TAIL = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")  # what a generation prompt may open or close
_REMEMBERED = 4096  # shapes of conversation
_OTHER = "Give a template that writes it in data.chat_template, or take it out of the row."


@contextlib.contextmanager
def rendering(place: str) -> Iterator[None]:
    """Names the row in whatever goes wrong while it passes through a template."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except Exception as error:  # a template can raise anything
        raise InputError(f"{place}: the chat template fails on this row: {first_line(error)}") from None


class CallForm(NamedTuple):
    """How a template wants a message that calls tools."""

    no_text: str | None  # its content, if it says nothing
    as_json: bool  # its arguments, in place of an object


class ChatTemplate:
    """`source` replaces the tokenizer's own template. A row's variables win over `variables`."""

    def __init__(self, tokenizer: Any, source: str | None = None, variables: Variables | None = None) -> None:
        self.exists = bool(source or tokenizer.chat_template)
        self._tokenizer = tokenizer
        self._source = source
        self._variables = dict(variables or {})
        self._left_out: dict[Any, dict[int, str]] = {}
        self._used: set[str] = set()

    def render(self, messages: Sequence[Message], variables: Variables | None = None, **options: bool) -> str:
        """`options` are apply_chat_template's. Raises whatever the template does."""
        fitted = [
            _fit(message, self._call_form) if message.get("tool_calls") else _bare(message) for message in messages
        ]
        return self._apply(fitted, variables or {}, **options)

    def left_out(self, messages: Sequence[Message], variables: Variables, **options: bool) -> dict[int, str]:
        """What the template does not write of each message, in words, by the message's index."""
        parts = [(item["role"], is_blank(item.get("content")), bool(item.get("tool_calls"))) for item in messages]
        shape = (*parts, *variables, *options)
        if shape not in self._left_out:
            if len(self._left_out) == _REMEMBERED:
                self._left_out.clear()
            marks: dict[str, tuple[int, str]] = {}
            text = self.render(
                [_marked(index, item, marks) for index, item in enumerate(messages)], variables, **options
            )
            self._left_out[shape] = dict(found for mark, found in marks.items() if mark not in text)
        return self._left_out[shape]

    def check_row(self, messages: Sequence[Message], variables: Variables) -> None:
        """Refuses text that has been through the template already, and variables that it does not read."""
        for number, message in enumerate(messages, 1):
            marker = self._marker_in(message)
            if marker:
                raise InputError(
                    f"message {number} already holds the chat template's {marker!r}, and would be wrapped in it again. "
                    "Give the messages without it. To encode text as it stands, set data.chat_template to a file that "
                    "holds {{ messages[0].content }}."
                )
        for name in variables:
            if name not in self._used and not self._reads(name, messages, variables):
                raise InputError(f"the chat template does not use the row's {name}. {_OTHER}")
            self._used.add(name)

    def _apply(self, messages: Sequence[Message], variables: Variables, **options: bool) -> str:
        merged = self._variables | dict(variables)
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._source, tokenize=False, **options, **merged
        )

    def _reads(self, name: str, messages: Sequence[Message], variables: Variables) -> bool:
        if name in ("tools", "documents"):
            # Some templates read them from the system message.
            without = [{key: value for key, value in message.items() if key != name} for message in messages]
            return self.render(messages, variables) != self.render(without, {**variables, name: None})
        source = self._tokenizer.get_chat_template(self._source, variables.get("tools"))
        return re.search(rf"\b{re.escape(name)}\b", source) is not None

    @functools.cached_property
    def _call_form(self) -> CallForm:
        """The first form in which a call's arguments come out, and as JSON rather than in Python's notation."""
        arguments = {"value": MARK}
        call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        message = {"role": "assistant", "tool_calls": [call]}
        texts = {}
        for form in itertools.starmap(CallForm, itertools.product(("", None), (False, True))):
            with contextlib.suppress(Exception):  # a template can raise anything
                texts[form] = self._apply([{"role": "user", "content": "?"}, _fit(message, form)], {})
        for form, text in texts.items():
            as_json = form._replace(as_json=True)
            if MARK in text:
                return as_json if text.replace(repr(arguments), json.dumps(arguments)) == texts.get(as_json) else form
        return CallForm("", False)

    def _marker_in(self, message: Message) -> str | None:
        text = message.get("content") or ""
        markers, closing = self._markers
        if closing and message["role"] == "user" and text.rstrip().endswith(closing):
            return closing
        return next((marker for marker in markers if marker in text), None)

    @functools.cached_property
    def _markers(self) -> tuple[list[str], str]:
        """The openings of a user's and an assistant's turn that hold a control token, and the words that end a prompt.

        Ordinary words, such as `Assistant:`, may well stand in the middle of a question.
        """
        try:
            text = self._apply([{"role": "user", "content": MARK}], {}, add_generation_prompt=True)
        except Exception:  # a template can raise anything, and may need more than one message
            return [], ""
        before, found, after = text.rpartition(MARK)
        if not found:
            return [], ""
        after = THINK_TAIL.sub("", after.rstrip()).strip()
        controls = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        markers = []
        for frame in (before.strip(), after):
            start = max((frame.rfind(token) for token in controls), default=-1)
            if start >= 0 and frame[start:] not in (self._tokenizer.bos_token, self._tokenizer.eos_token):
                markers.append(frame[start:])
        return markers, after if len(after) > 2 else ""


def left_out_error(what: str) -> InputError:
    return InputError(f"the chat template leaves out {what}. {_OTHER}")


def _bare(message: Message) -> Message:
    """Without an empty list of calls, which some templates take for a call, and with some content."""
    if "content" in message and "tool_calls" not in message:
        return message
    return {"content": ""} | {key: value for key, value in message.items() if key != "tool_calls"}


def _fit(message: Message, form: CallForm) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = function_of(call)
        arguments = arguments_of(function)
        if form.as_json and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(_with_function(call, function | {"arguments": arguments}))
    return message | {"content": message.get("content") or form.no_text, "tool_calls": calls}


def _with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": function} if call.get("function") else function


def _marked(index: int, message: Message, marks: dict[str, tuple[int, str]]) -> Message:
    """With a mark after its text and in its calls. `marks` gains what each stands for."""
    marked = dict(message)
    if not is_blank(message.get("content")):
        mark = f"{MARK}0{index:08}"
        marks[mark] = index, f"the text of message {index + 1}, whose role is {message['role']!r:.80}"
        marked["content"] += mark
    if message.get("tool_calls"):
        mark = f"{MARK}1{index:08}"
        marks[mark] = index, f"the tool_calls of message {index + 1}"
        calls = message["tool_calls"]
        marked["tool_calls"] = [_with_function(call, function_of(call) | {"name": mark}) for call in calls]
    return marked
