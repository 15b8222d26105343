"""The tokens that a chat template puts between two of the model's turns.

A conversation is never rendered whole, since encoding the model's text again could give other ids, and some templates
rewrite earlier turns. Only the new messages are rendered, after a stand-in for the turn before them.
"""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlmega.config.schema import DataConfig
from rlmega.data.prompts import chat_renderer
from rlmega.data.rows import as_messages


class Template:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self.tokenizer = tokenizer
        self._config = config
        self._render = chat_renderer(tokenizer, config)
        self._framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        self._mark = uuid.uuid4().hex  # no message holds it
        # Not only the special ones: <tool_call> and <think> are often added tokens without that flag.
        names = sorted((name for name in tokenizer.get_added_vocab() if len(name.strip()) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def text(self, ids: Sequence[int]) -> str:
        """What the model wrote. Tags are often special tokens, so only BOS, EOS and padding are left out."""
        kept = [token for token in ids if token not in self._framing]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def opens_reasoning(self, ids: Sequence[int], messages: str | list[Any]) -> bool:
        """Whether `ids`, the rendering of those messages, end inside <think>. A mention of the tag does not open it."""
        before, tag, after = self.text(ids).rpartition("<think>")
        if not tag or "</think>" in after:
            return False
        if not after.strip():
            return True
        # Words follow the tag. It is the assistant's own if the last message of the others lies wholly before it.
        said = [message for message in as_messages(messages) if message["role"] != "assistant"]
        asked = str(said[-1].get("content") or "").strip() if said else ""
        if isinstance(messages, str) and (tag + after).rstrip() in asked:  # a prompt that no template has wrapped
            return bool(re.search(r"assistant\W*$", before[-40:], re.IGNORECASE))
        return asked not in after and all(part in before for part in asked.split("<image>"))

    def between_turns(
        self, last: int, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """What follows the model's token `last`: the end of its turn, the messages, and the start of its next.

        `variables` are the row's own, for the template.
        """
        quoted: list[str] = []

        def hide(match: re.Match[str]) -> str:
            quoted.append(match[0])
            return f"{self._mark}x{len(quoted) - 1}x"

        def hidden(value: Any) -> Any:
            # Half a character, as from a file name, would fail the tokenizer.
            return self._control.sub(hide, value.encode(errors="replace").decode()) if isinstance(value, str) else value

        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": f"{self._mark}end"}]
        added = [{key: hidden(value) for key, value in item.items()} for item in messages]
        render = self._render
        if variables:
            own = self._config.chat_template_kwargs | dict(variables)
            render = chat_renderer(self.tokenizer, replace(self._config, chat_template_kwargs=own))
        whole = render(before + added)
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
