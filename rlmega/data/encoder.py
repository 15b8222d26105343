"""SFT rows become token ids, with a mask of those that carry loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.data.chat import rendering
from rlmega.data.images import ImageLayout, ImageSpan, refuse_images, refuse_unread_images
from rlmega.data.lengths import Lengths
from rlmega.data.prompts import check_needs_no_template, check_vocabulary, encodable, open_template, without_bos
from rlmega.data.transcripts import Example, Passage, Transcript
from rlmega.data.turns import check_context, write_turn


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
        self.lengths = Lengths(tokenizer, "sft.max_tokens", config.sft.max_tokens, config.data.overlong)
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._vocabulary = vocabulary
        self._layout = layout
        self._eos = stop_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._template = open_template(tokenizer, config.data)
        self._texts = GrowingTexts(tokenizer)

    def encode(self, row: Transcript) -> Example | None:
        """None for an overlong row, if the config says to drop those."""
        if self._layout:
            refuse_unread_images(row.place, row.unread_images)
            row = replace(row, messages=self._layout.mark(row.place, row.messages, len(row.images)))
        else:
            refuse_images(row.place, row.images)
        example = self._passages(row) if self._template.exists else self._plain(row)
        if not example:
            return None
        if self._layout:
            image_spans = self._layout.measure(row.place, row.images)
            example = [self._widen(row, passage, self._layout, image_spans) for passage in example]
        check_vocabulary(row.place, max(passage.ids.max() for passage in example), self._vocabulary)
        return example if self.lengths.admit(row.place, max(len(passage.ids) for passage in example)) else None

    @staticmethod
    def _widen(row: Transcript, passage: Passage, layout: ImageLayout, image_spans: Sequence[ImageSpan]) -> Passage:
        first = int(passage.mask.argmax())
        require(
            not image_spans or int(np.sum(passage.ids[:first] == layout.reserved[0])) >= len(image_spans),
            f"{row.place} has an image after the assistant has begun, and SFT takes images only before that. "
            "Give the earlier turns as the prompt, and the last as the response.",
        )
        repeats, image_spans = layout.widen(row.place, passage.ids.tolist(), image_spans)
        return Passage(passage.ids.repeat(repeats), passage.mask.repeat(repeats), image_spans, row.images, row.place)

    def _passages(self, row: Transcript) -> Example | None:
        """Every turn follows the very ids that the model would be given to write it.

        Where the template rewrites earlier turns, as Qwen3's drops their reasoning, that takes a new passage.
        """
        with rendering(row.place):
            self._template.check_row(row.messages[: row.taught[-1] + 1], row.variables)
            check_context(self._template, row.messages, row.taught, row.variables)
        passages = []
        ids: list[int] = []
        mask: list[bool] = []
        for index in row.taught:
            with rendering(row.place):
                turn = write_turn(self._template, row.messages[: index + 1], row.variables)
            text = turn.text.rstrip()
            if not self._may_fit(row, turn.prompt + text):
                return None
            prompt = self._texts.encode(turn.prompt)
            answer = self._answer(prompt, turn.prompt, text)
            if prompt[: len(ids)] != ids:
                passages.append(self._finish(row, ids, mask))
                ids = []
                mask = []
            mask += [False] * (len(prompt) - len(ids)) + [True] * len(answer)
            ids = prompt + answer
        return [*passages, self._finish(row, ids, mask)]

    def _answer(self, prompt: list[int], prompt_text: str, text: str) -> list[int]:
        """The ids of `text` after `prompt`. A token that would span the two is not one that the model could draw."""
        whole = self._texts.encode(prompt_text + text)
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :] or [self._eos]
        alone: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if self._tokenizer.decode(prompt + alone) == self._tokenizer.decode(whole):
            return alone
        # SentencePiece puts a space before a text's first word.
        lead = self._tokenizer.encode("\n", add_special_tokens=False)
        led = self._tokenizer.encode(f"\n{text}", add_special_tokens=False, verbose=False)
        return led[len(lead) :] if led[: len(lead)] == lead else alone

    def _plain(self, row: Transcript) -> Example | None:
        check_needs_no_template(row.place, row.plain, row.variables)
        question, answer = (message["content"] for message in row.messages)
        if not self._may_fit(row, question + answer):
            return None
        prompt = self._tokenizer.encode(without_bos(question, self._tokenizer), verbose=False)
        response = self._tokenizer.encode(answer, add_special_tokens=False, verbose=False)
        return [self._finish(row, prompt + response, [False] * len(prompt) + [True] * len(response))]

    def _may_fit(self, row: Transcript, text: str) -> bool:
        if not self.lengths.may_fit(encodable(text, row.place)):
            self.lengths.refuse(row.place, text)
            return False
        return True

    def _finish(self, row: Transcript, ids: list[int], mask: list[bool]) -> Passage:
        require(not mask[0], f"{row.place}: the prompt comes out with no tokens. Check the chat template.")
        if ids[-1] not in self._stop_ids:  # else the model would never learn to stop
            ids = [*ids, self._eos]
            mask = [*mask, True]
        return Passage(np.array(ids, np.int32), np.array(mask))


class GrowingTexts:
    """Encodes texts that mostly go on from the one before, so that a conversation costs one pass and not one a turn.

    A tokenizer splits a text at its added tokens first, so what stands before one keeps its ids whatever follows.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._splitters = {index for index, token in added if not token.normalized and not token.single_word}
        self._splitters.discard(tokenizer.unk_token_id)  # which also stands for other text
        self._known = ""  # through the last such token
        self._start = 0  # of that token
        self._ids: list[int] = []  # before it

    def encode(self, text: str) -> list[int]:
        if not text.startswith(self._known):
            self._known = ""
            self._start = 0
            self._ids = []
        start = self._start
        # A template writes its own BOS, so the tokenizer must not add another.
        found = self._tokenizer(text[start:], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        fresh: list[int] = found["input_ids"]
        ids = self._ids + fresh
        last = next((index for index in reversed(range(len(fresh))) if fresh[index] in self._splitters), None)
        if last is not None:
            begin, end = found["offset_mapping"][last]
            self._known = text[: start + end]
            self._start = start + begin
            self._ids = self._ids + fresh[:last]
        return ids
