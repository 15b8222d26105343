"""The tokens that a chat template makes of a conversation, or puts between two of the model's turns.

A conversation that goes on is not encoded again, since the model's text could give other ids, and some templates
rewrite earlier turns. It is rendered with a mark for the model's last turn, and only what follows the mark is encoded.
"""

import functools
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlmega.batch.sample import Image
from rlmega.config.checks import require
from rlmega.config.schema import DataConfig
from rlmega.data.images import ImageLayout, load_images
from rlmega.data.messages import Message, function_of
from rlmega.data.prompts import open_template
from rlmega.data.rows import as_messages
from rlmega.rewards.answer import open_mark
from rlmega.rollout.formats import Format, Tools, find_format

Variables = Mapping[str, Any]
_MARK = uuid.uuid4().hex  # no message holds it
IMAGE = f"{_MARK}image"  # stands for one in a message's text
_LAST_TURN = f"{_MARK}end"
_TAGS = ("think>", "tool_call>")  # which prompts name, and the model's own text holds
_TAIL_TOKENS = 32  # enough for any mark that a prompt ends in
_ONE_TURN = ({"role": "user", "content": "?"}, {"role": "assistant", "content": ""})


class Template:
    def __init__(
        self, tokenizer: Any, config: DataConfig, stop_ids: tuple[int, ...] = (), layout: ImageLayout | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.layout = layout
        self._variables = config.chat_template_kwargs
        self._chat = open_template(tokenizer, config)
        self._framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        added = {
            number: token for number, token in tokenizer.added_tokens_decoder.items() if len(token.content.strip()) > 1
        }
        # Not only the special ones: <tool_call> and <think> are often added tokens without that flag.
        self._control = _any_of([token.content for token in added.values()])
        self._special = _any_of([t.content for t in added.values() if t.special and not t.content.endswith(_TAGS)])
        self._stops = _any_of([added[number].content for number in stop_ids if number in added])

    @functools.cached_property
    def format(self) -> Format:
        return find_format(self._chat.render)

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.tokenizer.get_vocab()))

    def tools(self, variables: Variables) -> Tools:
        """Those that the model is shown, given a row's own variables."""
        return {**self._variables, **variables}.get("tools") or ()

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

    def render(self, messages: Sequence[Message], variables: Variables) -> str:
        """The text that asks for the model's next turn."""
        fitted = [self._fit(each) if each["role"] == "assistant" else each for each in messages]
        return self._chat.render(fitted, variables, add_generation_prompt=True)

    def whole(self, messages: Sequence[Message], variables: Variables) -> list[int]:
        """If the last message is the assistant's, the model goes on from its words."""
        quoted: list[str] = []
        first_turn = next((n for n, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
        *hidden, last = (self._hidden(each, quoted, number < first_turn) for number, each in enumerate(messages))
        if last["role"] == "assistant" and hidden and not last.get("tool_calls"):
            return self._encode(self._opening_with(self.render(hidden, variables), last["content"]), quoted)
        return self._encode(self.render([*hidden, last], variables), quoted)

    def between_turns(
        self,
        last: int,
        messages: Sequence[Mapping[str, Any]],
        variables: Variables | None = None,
        history: Sequence[Message] = _ONE_TURN,
        opening: str = "",
    ) -> list[int]:
        """What follows the model's token `last`: the end of its turn, the messages, and the start of its next.

        `variables` are the row's own, for the template. `history` ends with the model's turn. `opening` are
        the first words of its next.
        """
        quoted: list[str] = []
        added = [self._hidden(each, quoted, opening=False) for each in messages]
        text = self._after_calls(history, added, variables or {})
        if text is None:
            stand_in = {"role": "assistant", "content": _LAST_TURN}
            _, found, text = self.render([*history[:-1], stand_in, *added], variables or {}).partition(_LAST_TURN)
            if not found:
                raise ValueError("the chat template leaves out the assistant's messages")
        ending = self.tokenizer.decode([last])
        written = self.format.endings.get(ending, ending)
        ending = written if text.lstrip().startswith(written) else ending
        if self._control.fullmatch(ending) and text.lstrip().startswith(ending):  # the model has ended its turn itself
            text = text.lstrip().removeprefix(ending)
        words = self._hidden({"role": "assistant", "content": opening}, quoted, opening=False)["content"]
        return self._encode(self._opening_with(text, words), quoted)

    def opening(self, prompt_ids: list[int], last: Message, drawn: list[int]) -> str:
        """The words of a turn that stand in its prompt, whose last message is `last`."""
        tail = prompt_ids[-_TAIL_TOKENS:]
        words = last.get("content", "") if last["role"] == "assistant" else open_mark(self.text(tail))
        # Some tokenizers drop the space that a text starts with.
        spaced = words and self.text(tail + drawn[:1]) == f"{self.text(tail)} {self.text(drawn[:1])}"
        return f"{words} " if spaced else words

    def with_images(self, ids: list[int], files: Sequence[bytes], start: int) -> tuple[list[int], tuple[Image, ...]]:
        """The ids with each image's tokens, and the images, if the ids follow `start` others. Raises InputError."""
        if not files:
            return ids, ()
        require(self.layout is not None, "The messages hold an image, and the model reads only text.")
        assert self.layout
        repeats, spans = self.layout.widen("The messages", ids, self.layout.measure("The messages", files))
        moved = [span._replace(start=start + span.start) for span in spans]
        return np.repeat(ids, repeats).tolist(), load_images("The messages", files, moved)

    def _opening_with(self, prompt: str, words: str) -> str:
        """An answer's first words come after any reasoning that the template has opened, unless they have its tags."""
        if not words:
            return prompt
        if prompt.rstrip().endswith("<think>") and "think>" not in words:
            return f"{prompt}\n</think>\n\n{words}"
        return prompt + self.format.answer_header + words

    def _fit(self, message: Message) -> Message:
        """A template that knows no reasoning gets it within the content, where the model wrote it."""
        fitted = self.format.fit(message)
        if message.get("reasoning_content") and not self._shows_reasoning:
            return fitted | {
                "content": f"<think>\n{message['reasoning_content']}\n</think>\n{fitted.get('content', '')}"
            }
        return fitted

    @functools.cached_property
    def _shows_reasoning(self) -> bool:
        turn = self.format.fit({"role": "assistant", "content": "!", "reasoning_content": _LAST_TURN})
        return _LAST_TURN in self._chat.render([_ONE_TURN[0], turn])

    def _after_calls(self, history: Sequence[Message], added: list[Message], variables: Variables) -> str | None:
        """From the end of a turn that calls tools, if it does. Some templates write a result by its call."""
        *earlier, last = history[-1].get("tool_calls") or [None]
        if last is None:
            return None
        marked = last | {"function": function_of(last) | {"arguments": {"value": _LAST_TURN}}}
        turn = {"role": "assistant", "tool_calls": [*earlier, marked]}
        text = self.render([*history[:-1], turn, *added], variables).partition(_LAST_TURN)[2]
        end = self._stops.search(text)
        return text[end.start() :] if end else None

    def _hidden(self, message: Mapping[str, Any], quoted: list[str], opening: bool) -> Message:
        """With its control tokens moved to `quoted`. The model's own tags stay, and so do those that a prompt names."""
        control = self._special if opening or message["role"] == "assistant" else self._control

        def hide(match: re.Match[str]) -> str:
            quoted.append(match[0])
            return f"{_MARK}x{len(quoted) - 1}x"

        def hidden(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: hidden(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(hidden, value))
            # Half a character, as from a file name, would fail the tokenizer.
            return control.sub(hide, value.encode(errors="replace").decode()) if isinstance(value, str) else value

        return hidden(message)

    def _encode(self, text: str, quoted: list[str]) -> list[int]:
        text = text.replace(IMAGE, self.layout.marks if self.layout else "")
        pieces: list[str] = []
        for index, part in enumerate(re.split(f"{_MARK}x([0-9]+)x", text)):
            pieces += list(quoted[int(part)]) if index % 2 else [part]  # a character at a time, it is only text
        encoded = self.tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for ids in encoded for token in ids]


def _any_of(names: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
