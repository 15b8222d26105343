"""A Hugging Face sequence classifier as a reward: what it reads, and whether it can be one."""

import functools
from typing import Any

from safetensors import safe_open

from rlmega.config.checks import require
from rlmega.config.schema import Config
from rlmega.data.rows import Row, as_messages
from rlmega.errors import InputError, first_line
from rlmega.models.positions import positions
from rlmega.models.source import ModelSource


class Classifier:
    """Opening one raises InputError, and loads no weights."""

    def __init__(self, source: ModelSource, config: Config) -> None:
        settings = config.reward.model
        self.source = source
        source.check_supported(settings.max_tokens)
        self.max_tokens = min(settings.max_tokens, positions(source.family.hf))
        require(
            not source.saved and "score.weight" in source.tensors,
            f"reward.model.path: {source.name} is not a Hugging Face sequence classifier: it has no score.weight.",
        )
        with safe_open(source.tensors["score.weight"], "numpy") as file:
            labels = file.get_slice("score.weight").get_shape()[0]
        require(labels == 1, f"reward.model.path: {source.name} has {labels} labels, and a reward model has one.")
        self._tokenizer: Any = source.tokenizer(config.model.trust_remote_code)
        require(
            bool(self._tokenizer.chat_template),
            f"reward.model.path: {source.name} has no chat template. Save one there as chat_template.jinja.",
        )
        require(
            len(self._tokenizer) <= source.hf.vocab_size,
            f"reward.model.path: the tokenizer of {source.name} has more tokens than the model. Use the model's own.",
        )

    def render(self, row: Row, response: str) -> str:
        """The conversation in the model's own template."""
        require(
            not row.images,
            f"{row.place} has images, and a reward model reads only text. Use reward.function for such data.",
        )
        messages = as_messages(row.prompt)
        if messages[-1]["role"] == "assistant":  # opening words, which the response continues
            answer = messages[-1] | {"content": messages[-1].get("content", "") + response}
            messages = [*messages[:-1], answer]
        else:
            messages = [*messages, {"role": "assistant", "content": response}]
        try:
            return self._tokenizer.apply_chat_template(messages, tools=row.variables.get("tools"), tokenize=False)
        except Exception as error:  # a template can raise anything
            raise InputError(f"{row.place}: the reward model's chat template fails: {first_line(error)}") from None

    def encode(self, row: Row, response: str) -> list[int]:
        """Up to the token whose output transformers takes: the last that is not padding."""
        text = self.render(row, self._without_markers(response))
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        while len(ids) > 1 and ids[-1] == self.source.hf.pad_token_id:
            ids.pop()
        return ids

    def _without_markers(self, response: str) -> str:
        """Without the special tokens that frame a turn, by which a response could put words in another's mouth."""
        while any(marker in response for marker in self._markers):
            for marker in self._markers:
                response = response.replace(marker, "")
        return response

    @functools.cached_property
    def _markers(self) -> list[str]:
        frame = self.render(Row("reward.model.path", "?", "", None, {}), "?")
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return [token for token in special if token in frame and token not in ("<think>", "</think>")]
