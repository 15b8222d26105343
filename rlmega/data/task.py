"""The columns beside a row's prompt that change its task. Each is used, or named in an error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlmega.data.cells import unpack
from rlmega.data.columns import Columns, fold
from rlmega.data.images import PLACEHOLDER, Source, parse_images, refuse_own_size
from rlmega.data.messages import Message, function_of, parse_messages
from rlmega.errors import InputError

_BEFORE = ("instruction",)  # joined to a prompt that is text
_AFTER = ("input", "context", "passage")
_LISTS = ("choices", "options")  # only the author knows how these are labelled
_SYSTEM = ("system", "system_prompt", "system_message")
_MEDIA = ("video", "videos", "audio", "audios")
_VARIABLES = ("enable_thinking", "reasoning_effort", "thinking_budget", "documents")
_WORDS = {"true": True, "false": False}
_UNUSED = "If it is not meant for the model, rename it or move it into extra_info."


@dataclass
class Task:
    """What the model is given."""

    messages: list[Message]
    is_text: bool  # one user's message, made from text alone
    images: tuple[Source, ...]
    variables: dict[str, Any]  # for the chat template


class TaskReader:
    """Of one row. `keys` are the columns that the config names, the prompt's first; they have no other meaning."""

    def __init__(self, columns: Columns, keys: Sequence[str]) -> None:
        self._columns = columns
        self._place = columns.place
        self._keys = [fold(key) for key in keys]
        self._image_parts: list[Any] = []

    def messages(self, items: list[Any]) -> list[Message]:
        return parse_messages(self._place, items, self._image_parts)

    def read(self, prompt: str | list[Any], answer: Sequence[Any] = ()) -> Task:
        """`answer` holds messages that follow the prompt. They end the task's, one for one or fewer."""
        opening = self._history()
        if isinstance(prompt, str):
            messages = [*opening, {"role": "user", "content": self._join(prompt)}]
        else:
            messages = opening + self.messages(prompt)
        messages = self._system(messages) + messages + list(answer)
        self._refuse_unused(messages)
        is_text = isinstance(prompt, str) and len(messages) == 1 + len(answer)
        return Task(messages, is_text, self._images(messages), self._variables())

    def _column(self, name: str) -> Any:
        return None if name in self._keys else self._columns.filled(name)

    def _join(self, prompt: str) -> str:
        """Alpaca's `input` always follows its `instruction`. Another prompt may have been built from them already."""

        def parts(names: Sequence[str]) -> Iterator[str]:
            for name in names:
                value = self._column(name)
                if type(value) in (str, int, float):
                    text = str(value)
                    if text.strip() not in prompt or (self._keys[0] in _BEFORE and text != prompt):
                        yield text

        return "\n\n".join([*parts(_BEFORE), prompt, *parts(_AFTER)])

    def _history(self) -> list[Message]:
        """Earlier turns, as messages or as LLaMA-Factory's pairs."""
        history = unpack(self._place, "history", self._column("history")) or []
        if not isinstance(history, list):
            raise InputError(f"{self._place}: history must be a list of earlier turns, not {history!r:.80}. {_UNUSED}")
        items: list[Any] = []
        for entry in history:
            if isinstance(entry, list | tuple) and len(entry) == 2:
                items += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
            else:
                items.append(entry)
        return self.messages(items)

    def _system(self, messages: list[Message]) -> list[Message]:
        """The system message that a column adds, if any."""
        added: list[Message] = []
        for name in _SYSTEM:
            text = self._column(name)
            if text is None:
                continue
            if not isinstance(text, str):
                raise InputError(f"{self._place}: {name} must be text, not {text!r:.80}. {_UNUSED}")
            present = [message for message in added + messages if message["role"] == "system"]
            if not present:
                added.append({"role": "system", "content": text})
            elif not any(text.strip() in message.get("content", "") for message in present):
                raise InputError(f"{self._place} has a system message, and another in the column {name}. Keep one.")
        return added

    def _refuse_unused(self, messages: list[Message]) -> None:
        for name in _MEDIA:
            if unpack(self._place, name, self._column(name)):
                kind = name.removesuffix("s")
                raise InputError(f"{self._place} has the column {name}, and {kind} is not supported. {_UNUSED}")
        for name in (*_BEFORE, *_AFTER, *_LISTS):
            value = self._column(name)
            if value is not None and not self._holds(messages, name, value):
                raise InputError(
                    f"{self._place} has the column {name}, {value!r:.80}, which its prompt leaves out. "
                    f"Write it into the prompt where it belongs. {_UNUSED}"
                )

    def _holds(self, messages: list[Message], name: str, value: Any) -> bool:
        text = "\n".join(message.get("content", "") for message in messages)
        if isinstance(value, str) and value.strip() in text:
            return True
        return all(
            leaf.strip() in text for leaf in _leaves(unpack(self._place, name, value) if name in _LISTS else value)
        )

    def _images(self, messages: list[Message]) -> tuple[Source, ...]:
        """From a column, or else from the messages' parts. A lone `image` without a placeholder opens the question."""
        images = self._column("images")
        lone = self._column("image")
        if images is None and lone is not None:
            images = lone
            if not any(PLACEHOLDER in message.get("content", "") for message in messages):
                first = next((message for message in messages if message["role"] == "user"), messages[0])
                first["content"] = PLACEHOLDER + first.get("content", "")
        for part in self._image_parts:
            refuse_own_size(f"{self._place}: an image", part)
        return parse_images(self._place, unpack(self._place, "images", images) or self._image_parts, messages)

    def _variables(self) -> dict[str, Any]:
        own = unpack(self._place, "chat_template_kwargs", self._column("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise InputError(f"{self._place}: chat_template_kwargs must be an object, not {own!r:.80}.")
        columns = {name: self._column(name) for name in _VARIABLES}
        columns["tools"] = self._column("tools") or self._column("functions")
        variables: dict[str, Any] = {}
        for name, stored in (*columns.items(), *own.items()):
            value = None if stored is None else self._variable(name, stored)
            if value is not None and variables.setdefault(name, value) != value:
                raise InputError(
                    f"{self._place} has one {name} as a column, another in chat_template_kwargs. Keep one."
                )
        return variables

    def _variable(self, name: str, value: Any) -> Any:
        """A cell of a CSV file is text, and a template would take "false" for true."""
        if name == "tools":
            return self._tools(value) or None
        if name == "documents":
            return unpack(self._place, name, value) or None
        if name == "enable_thinking":
            flag = (_WORDS | {"1": True, "0": False, "1.0": True, "0.0": False}).get(str(value).strip().lower())
            if flag is None:
                raise InputError(f"{self._place}: enable_thinking must be true or false, not {value!r:.80}.")
            return flag
        return _WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value

    def _tools(self, value: Any) -> list[dict[str, Any]]:
        listed = unpack(self._place, "tools", value)
        tools: list[Any] = (
            [unpack(self._place, "a tool", tool) for tool in listed] if isinstance(listed, list) else [None]
        )
        for tool in tools:
            if not isinstance(tool, dict) or not isinstance(function_of(tool), dict):
                raise InputError(f"{self._place}: tools must be a list of schemas, not {listed!r:.80}.")
            function = function_of(tool)
            if "parameters" in function:
                function["parameters"] = unpack(self._place, "a tool's parameters", function["parameters"])
        return tools


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)
