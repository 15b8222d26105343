"""The limit on a row's tokens, and a record of what met it."""

from array import array
from typing import Any

from rlmega.errors import InputError

_LISTED = 10


class Lengths:
    """Of one set of rows. `key` is the setting that holds `limit`, and `subject` leads from a place to its length."""

    def __init__(self, tokenizer: Any, key: str, limit: int, overlong: str, subject: str = "") -> None:
        self.key = key
        self.limit = limit
        self._drop = overlong == "drop"
        self._subject = subject
        self.tokens = array("I")  # of every row that was tokenised, kept or not
        self.dropped = 0
        self.reasons: list[str] = []  # for the first few that were dropped
        self._characters = limit * max(map(len, tokenizer.get_vocab()))

    @property
    def longest(self) -> int:
        """Of the rows that were kept."""
        return max((tokens for tokens in self.tokens if tokens <= self.limit), default=0)

    def may_fit(self, text: str) -> bool:
        """False if even the vocabulary's longest token could not spell it within the limit: no need to tokenise."""
        return len(text) <= self._characters

    def admit(self, place: str, tokens: int, for_images: int = 0) -> bool:
        self.tokens.append(tokens)
        if tokens > self.limit:
            share = f", {for_images} of them for images (data.max_image_pixels)" if for_images else ""
            self._exclude(place, f"{tokens} tokens{share}")
        return tokens <= self.limit

    def refuse(self, place: str, text: str) -> None:
        self._exclude(place, f"{len(text):,} characters")

    def _exclude(self, place: str, size: str) -> None:
        reason = f"{place}{self._subject} has {size}, and {self.key} is {self.limit}."
        if not self._drop:
            raise overlong_error(reason)
        self.dropped += 1
        if len(self.reasons) < _LISTED:
            self.reasons.append(reason)


def overlong_error(reason: str) -> InputError:
    return InputError(f"{reason} Raise that, or set data.overlong=drop.")
