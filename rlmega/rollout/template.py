"""The tokens that a chat template puts between two of the model's turns.

A conversation is never rendered whole, since encoding the model's text again could give other ids, and some templates
rewrite earlier turns. Only the new messages are rendered, after a stand-in for the turn before them.
"""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from rlmega.config.schema import DataConfig
from rlmega.data.prompts import chat_renderer


class Template:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self.tokenizer, self._render = tokenizer, chat_renderer(tokenizer, config)
        self._mark = uuid.uuid4().hex  # no message holds it
        # Not only the special ones: <tool_call> and <think> are often added tokens without that flag.
        names = sorted((name for name in tokenizer.get_added_vocab() if len(name.strip()) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def between_turns(self, last: int, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """What follows the model's token `last`: the end of its turn, the messages, and the start of its next."""
        quoted: list[str] = []

        def hide(match: re.Match[str]) -> str:
            quoted.append(match[0])
            return f"{self._mark}x{len(quoted) - 1}x"

        def hidden(value: Any) -> Any:
            # Half a character, as from a file name, would fail the tokenizer.
            return self._control.sub(hide, value.encode(errors="replace").decode()) if isinstance(value, str) else value

        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": f"{self._mark}end"}]
        whole = self._render(before + [{key: hidden(value) for key, value in item.items()} for item in messages])
        _, found, text = whole.partition(f"{self._mark}end")
        if not found:
            raise ValueError("the chat template leaves out the assistant's messages")
        ending = self.tokenizer.decode([last])
        if self._control.fullmatch(ending) and text.lstrip().startswith(ending):  # the model has ended its turn itself
            text = text.lstrip().removeprefix(ending)
        pieces: list[str] = []
        for index, part in enumerate(re.split(f"{self._mark}x([0-9]+)x", text)):
            pieces += list(quoted[int(part)]) if index % 2 else [part]  # a character at a time, it is only text
        return [token for ids in self.tokenizer(pieces, add_special_tokens=False)["input_ids"] for token in ids]
