"""SFT rows: a prompt with its response, or a conversation. They are checked without a model, and encoded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlmega.batch.sample import Image, Sample
from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.sft import SFTConfig
from rlmega.data.cells import unpack, unpack_messages
from rlmega.data.files import load
from rlmega.data.images import ImageLayout, Slot, Source, load_images, parse_images, refuse_images
from rlmega.data.lengths import Lengths
from rlmega.data.prompts import check_vocabulary, encodable, read_template
from rlmega.data.rows import parse_message
from rlmega.errors import InputError, first_line


@dataclass
class Conversation:
    place: str
    messages: list[dict[str, Any]]
    taught: list[int]  # the messages that carry loss
    tools: list[Any] | None = None
    plain: bool = False  # a prompt and a response that are both text, and so need no chat template
    images: tuple[Source, ...] = ()


class Passage(NamedTuple):
    """Starts with a token that carries no loss, and ends with one that does."""

    ids: np.ndarray
    mask: np.ndarray
    slots: Sequence[Slot] = ()
    sources: Sequence[Source] = ()
    place: str = ""

    def sample(self, group: int) -> Sample:
        """Only a sample with a reward trains, and nothing reads this one. Its images have no pixels yet."""
        first = int(self.mask.argmax())
        mask = self.mask[first:].astype(int).tolist()
        images = tuple(Image(b"", slot.start, slot.rows, slot.columns) for slot in self.slots)
        return Sample(group, self.ids[:first].tolist(), self.ids[first:].tolist(), 0.0, mask, images=images)

    def images(self) -> tuple[Image, ...]:
        return load_images(self.place, self.sources, self.slots)


Example = list[Passage]  # a row: one passage, or several where the template rewrites earlier turns


def load_conversations(files: Sequence[str], config: Config) -> Sequence[Conversation]:
    return load(files, lambda place, raw: _parse(place, raw, config.data.prompt_key, config.sft))


def _parse(place: str, raw: dict[str, Any], prompt_key: str, keys: SFTConfig) -> Conversation:
    prompt, response, whole = (_look_up(place, raw, key) for key in (prompt_key, keys.response_key, keys.messages_key))
    tools = unpack(place, "tools", raw.get("tools")) or None
    if not isinstance(tools, list | None):
        raise InputError(f"{place}: tools must be a list of schemas, not {tools!r:.80}.")
    if response is None:
        if whole is None or keys.response_key != SFTConfig().response_key:  # a column that was asked for must exist
            raise InputError(
                f"{place} has no {keys.response_key!r}. It has: {', '.join(_columns(raw))}. Name the response's "
                "column in sft.response_key, or leave that unset and name a conversation's in sft.messages_key."
            )
        messages = _messages(place, keys.messages_key, unpack(place, keys.messages_key, whole), None)
        start = 0
    else:
        if prompt is None:
            raise InputError(
                f"{place} has no {prompt_key!r}. It has: {', '.join(_columns(raw))}. "
                "Add the column, or name another in data.prompt_key."
            )
        prompt = unpack_messages(place, prompt_key, prompt)
        response = unpack_messages(place, keys.response_key, response, "assistant")
        response = str(response) if type(response) is int else response  # a float has many spellings
        messages = _messages(place, prompt_key, prompt, "user")
        start = len(messages)
        messages += _messages(place, keys.response_key, response, "assistant")

    taught = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
    require(bool(taught), f'{place} has no message of the role "assistant" to learn from. Add one, or remove the row.')
    require(taught[0] > 0, f"{place} starts with the assistant's message. Put a prompt before it.")
    images = parse_images(place, raw.get("images"), messages)
    return Conversation(place, messages, taught, tools, isinstance(prompt, str) and isinstance(response, str), images)


def _look_up(place: str, value: Any, key: str) -> Any:
    if key in value:  # a column's own name may hold a dot
        return value[key]
    outer, dot, inner = key.partition(".")
    value = unpack(place, outer, value.get(outer)) if dot else None
    return _look_up(place, value, inner) if isinstance(value, dict) else None


def _columns(row: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _columns(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name


def _messages(place: str, key: str, value: Any, role: str | None) -> list[dict[str, Any]]:
    """`role` is who speaks if the value is text."""
    if role and isinstance(value, str) and value.strip():
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not value:
        hint = f" Name a key inside it, such as {key}.{next(iter(value))}." if value and isinstance(value, dict) else ""
        wanted = "some text or a list of messages" if role else "a list of messages"
        raise InputError(f"{place}: {key!r} must be {wanted}, not {value!r:.80}.{hint}")
    return [parse_message(place, number, message) for number, message in enumerate(value, 1)]


class Encoder:
    """A turn carries loss from where the template's generation prompt ends to the token that stops generation."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        vocabulary: int,
        config: Config,
        layout: ImageLayout | None = None,
    ) -> None:
        require(bool(stop_ids), "model.path: the model has no end-of-sequence token. Set eos_token_id in its config.")
        require(tokenizer.is_fast, "model.path: SFT needs a tokenizer.json, for the tokens' offsets. Save one there.")
        self._tokenizer, self._stop_ids, self._vocabulary, self._config = tokenizer, stop_ids, vocabulary, config
        self._layout = layout
        self.lengths = Lengths(tokenizer, "sft.max_tokens", config.sft.max_tokens, config.data.overlong)
        self._eos = stop_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._template = read_template(config.data.chat_template) if config.data.chat_template else None

    def encode(self, row: Conversation) -> Example | None:
        """None for an overlong row, if the config says to drop those."""
        if self._layout:
            row = replace(row, messages=self._layout.mark(row.place, row.messages, len(row.images)))
        else:
            refuse_images(row.place, row.images)
        templated = self._template or self._tokenizer.chat_template
        texts = self._texts(row) if templated else [(str(message.get("content")), []) for message in row.messages]
        if not self.lengths.may_fit(longest := max((text for text, _ in texts), key=len)):
            self.lengths.refuse(row.place, longest)
            return None
        example = [self._passage(row, text, spans) for text, spans in texts] if templated else [self._plain(row)]
        if self._layout:
            slots = self._layout.measure(row.place, row.images)
            example = [self._widen(row, passage, self._layout, slots) for passage in example]
        check_vocabulary(row.place, max(passage.ids.max() for passage in example), self._vocabulary)
        return example if self.lengths.admit(row.place, max(len(passage.ids) for passage in example)) else None

    @staticmethod
    def _widen(row: Conversation, passage: Passage, layout: ImageLayout, slots: Sequence[Slot]) -> Passage:
        first = int(passage.mask.argmax())
        require(
            not slots or int(np.sum(passage.ids[:first] == layout.reserved[0])) >= len(slots),
            f"{row.place} has an image after the assistant has begun, and SFT takes images only before that. "
            "Give the earlier turns as the prompt, and the last as the response.",
        )
        repeats, slots = layout.widen(row.place, passage.ids.tolist(), slots)
        return Passage(passage.ids.repeat(repeats), passage.mask.repeat(repeats), slots, row.images, row.place)

    def _texts(self, row: Conversation) -> list[tuple[str, list[range]]]:
        """Texts, each with the characters that carry loss.

        Every turn follows the very text that the model would be given to write it. Where the template rewrites earlier
        turns, as Qwen3's drops their reasoning, that takes a new text.
        """
        texts: list[tuple[str, list[range]]] = []
        for index in row.taught:
            before, after = self._render(row, index, True), self._render(row, index + 1, False).rstrip()
            require(
                len(after) > len(before) and after.startswith(before),
                f"{row.place}: the chat template does not write message {index + 1} after its own generation prompt, "
                "so the assistant's part cannot be found. Give one that does in data.chat_template.",
            )
            spans = texts.pop()[1] if texts and before.startswith(texts[-1][0]) else []
            texts.append((after, [*spans, range(len(before), len(after))]))
            if not self.lengths.may_fit(after):  # the row is lost, and each further turn would render all of this again
                break
        return texts

    def _render(self, row: Conversation, count: int, ask: bool) -> str:
        variables = self._config.data.chat_template_kwargs | ({"tools": row.tools} if row.tools else {})
        try:
            return self._tokenizer.apply_chat_template(
                row.messages[:count],
                chat_template=self._template,
                add_generation_prompt=ask,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"{row.place}: the chat template fails on this row: {first_line(error)}") from None

    def _passage(self, row: Conversation, text: str, spans: list[range]) -> Passage:
        # A template writes its own BOS, so the tokenizer must not add another.
        tokens = self._tokenize(row, text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = np.array(tokens["offset_mapping"]).T
        mask = np.any([(ends > span.start) & (starts < span.stop) for span in spans], axis=0)
        return self._finish(row, tokens["input_ids"], mask.tolist())

    def _plain(self, row: Conversation) -> Passage:
        require(row.plain, f"{row.place} holds messages, but the model has no chat template. Set data.chat_template.")
        prompt = self._tokenize(row, row.messages[0]["content"])["input_ids"]
        response = self._tokenize(row, row.messages[1]["content"], add_special_tokens=False)["input_ids"]
        return self._finish(row, prompt + response, [False] * len(prompt) + [True] * len(response))

    def _tokenize(self, row: Conversation, text: str, **options: bool) -> Any:
        return self._tokenizer(encodable(text, row.place), verbose=False, **options)

    def _finish(self, row: Conversation, ids: list[int], mask: list[bool]) -> Passage:
        require(not mask[0], f"{row.place}: the prompt comes out with no tokens. Check the chat template.")
        if ids[-1] not in self._stop_ids:  # else the model would never learn to stop
            ids, mask = [*ids, self._eos], [*mask, True]
        return Passage(np.array(ids, np.int32), np.array(mask))
