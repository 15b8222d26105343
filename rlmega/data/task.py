"""The columns beside a row's prompt that change its task. Each is used, or named in an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlmega.data.cells import unpack
from rlmega.data.columns import NESTED, Columns, fold
from rlmega.data.holding import holds, holds_all
from rlmega.data.images import PLACEHOLDER, Source, looks_like_image, parse_images, refuse_own_size
from rlmega.data.messages import Message, function_of, parse_messages
from rlmega.errors import InputError

_BEFORE = ("instruction", "instructions")  # joined to the question
_AFTER = ("input", "context", "passage")
_LISTS = ("choices", "options")  # only the author knows how these are labelled
_SYSTEM = ("system", "system_prompt", "system_message")
_HISTORY = ("history", "chat_history", "conversation_history")
_IMAGES = ("images", "image_urls", "image_paths")
_IMAGE = ("image", "image_url", "image_path")
_MEDIA = ("video", "videos", "audio", "audios")
_VARIABLES = ("enable_thinking", "reasoning_effort", "thinking_budget", "documents", "tool_choice", "response_format")
_WORDS = {"true": True, "false": False}
_UNUSED = "If it is not meant for the model, rename it or move it into extra_info."


@dataclass
class Task:
    """What the model is given."""

    messages: list[Message]
    is_text: bool  # one user's message, made from text alone
    images: tuple[Source, ...]
    variables: dict[str, Any]  # for the chat template
    unread_images: str | None  # a column that seems to hold some, in a row that has no others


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
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else self.messages(prompt)
        messages = self._history() + asked
        messages = self._system(messages) + messages
        self._join(messages, [message for message in asked if message["role"] == "user"])
        self._refuse_unused(messages)
        messages += answer
        is_text = isinstance(prompt, str) and len(messages) == 1 + len(answer)
        images = self._images(messages)
        return Task(messages, is_text, images, self._variables(messages), None if images else self._unread_images())

    def _column(self, name: str) -> Any:
        return None if name in self._keys else self._columns.filled(name)

    def _one_of(self, names: Sequence[str]) -> tuple[str, Any]:
        """The column that the row has, of several that mean the same."""
        filled = [name for name in names if self._column(name) is not None] or [names[0]]
        if any(self._column(name) != self._column(filled[0]) for name in filled):
            raise InputError(f"{self._place} has the columns {' and '.join(filled)}, and they differ. Keep one.")
        return filled[0], self._column(filled[0])

    def _join(self, messages: list[Message], questions: list[Message]) -> None:
        """Alpaca's `input` always follows its `instruction`. Another prompt may have been built from them already."""
        if len(questions) != 1:
            return
        question = questions[0].get("content", "")

        def parts(names: Sequence[str]) -> list[str]:
            texts = [str(value) for value in map(self._column, names) if type(value) in (str, int, float)]
            is_alpaca = self._keys[0] in _BEFORE
            return [text for text in texts if (text != question if is_alpaca else not holds(_given(messages), text))]

        questions[0]["content"] = "\n\n".join([*parts(_BEFORE), question, *parts(_AFTER)])

    def _history(self) -> list[Message]:
        """Earlier turns, as messages or as LLaMA-Factory's pairs."""
        name, stored = self._one_of(_HISTORY)
        history = unpack(self._place, name, stored) or []
        if not isinstance(history, list):
            raise InputError(f"{self._place}: {name} must be a list of earlier turns, not {history!r:.80}. {_UNUSED}")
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
            elif not holds(_given(present), text):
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
        text = _given(messages)
        return holds_all(text, value) or (name in _LISTS and holds_all(text, unpack(self._place, name, value)))

    def _unread_images(self) -> str | None:
        others = (name for name in self._columns.values if fold(str(name)) not in (*self._keys, *NESTED))
        return next((name for name in others if looks_like_image(self._columns.values[name])), None)

    def _images(self, messages: list[Message]) -> tuple[Source, ...]:
        """From a column, or else from the messages' parts. A lone `image` without a placeholder opens the question."""
        _, images = self._one_of(_IMAGES)
        _, lone = self._one_of(_IMAGE)
        if images is None and lone is not None:
            images = lone
            if not any(PLACEHOLDER in message.get("content", "") for message in messages):
                first = next((message for message in messages if message["role"] == "user"), messages[0])
                first["content"] = PLACEHOLDER + first.get("content", "")
        for part in self._image_parts:
            refuse_own_size(f"{self._place}: an image", part)
        return parse_images(self._place, unpack(self._place, "images", images) or self._image_parts, messages)

    def _variables(self, messages: list[Message]) -> dict[str, Any]:
        own = unpack(self._place, "chat_template_kwargs", self._column("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise InputError(f"{self._place}: chat_template_kwargs must be an object, not {own!r:.80}.")
        columns = {name: self._column(name) for name in _VARIABLES}
        columns["tools"] = self._column("tools") or self._column("functions")
        variables: dict[str, Any] = {}
        in_messages = [("tools", message.get("tools") or message.get("functions") or None) for message in messages]
        for name, stored in (*columns.items(), *own.items(), *in_messages):
            value = None if stored is None else self._variable(name, stored)
            if value is not None and variables.setdefault(name, value) != value:
                raise InputError(
                    f"{self._place} has one {name} as a column, another in chat_template_kwargs or a message. Keep one."
                )
        return variables

    def _variable(self, name: str, value: Any) -> Any:
        """A cell of a CSV file is text, and a template would take "false" for true."""
        if name == "tools":
            return self._tools(value) or None
        if name == "tool_choice" and value == "auto":  # as without it
            return None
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


def _given(messages: list[Message]) -> str:
    """The text that the model reads, and does not write itself."""
    return "\n".join(message.get("content", "") for message in messages if message["role"] != "assistant")
