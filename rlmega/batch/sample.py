"""The one record that travels from the rollout engine to the loss. It is never padded."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from rlmega.batch.sets import SamplingSets

T = TypeVar("T")


class Summary(NamedTuple):
    """What every rank knows of every episode in a step."""

    group: int
    prompt_tokens: int
    response_tokens: int
    loss_tokens: int
    reward: float | None
    truncated: bool
    extras: dict[str, float]
    error: str | None
    image_tokens: int = 0  # among the prompt's
    data_source: str | None = None
    source: str | None = None
    skipped: bool = False
    oldest_version: int | None = None
    later_prompt_tokens: int = 0  # in the episode's further samples
    history_tokens: int = 0  # of those, about as many as are not shared: what the longest adds to the first
    score: float | None = None

    @property
    def trainable(self) -> bool:
        return self.reward is not None and self.loss_tokens > 0

    @property
    def passes(self) -> bool:
        score = self.reward if self.score is None else self.score
        return self.reward is not None and self.extras.get("correct", score or 0) >= 1

    @property
    def failed_response(self) -> bool:
        """Whether it failed after the model had spoken, so that the response may be the cause."""
        return self.error is not None and self.response_tokens > 0


@dataclass(frozen=True)
class Image:
    """As the model sees it: in RGB, and resized to a whole number of tokens each way."""

    png: bytes = field(repr=False)
    start: int  # its first token's place in the prompt
    rows: int  # of tokens
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass
class Sample:
    group: int  # samples of one group answer the same prompt
    prompt_ids: list[int]
    response_ids: list[int]  # as the engine produced them, the stop token included
    reward: float | None = None  # without one, the sample does not train
    loss_mask: list[int] | None = None  # one a response token; None means that all carry loss
    logprobs: list[float] | None = None  # the engine's, one a response token
    truncated: bool = False
    response: str | None = None  # decoded for the reward, and never encoded again
    extras: dict[str, float] = field(default_factory=dict)  # the scorer's other numbers
    notes: dict[str, str] = field(default_factory=dict, kw_only=True)  # and its strings
    score: float | None = field(default=None, kw_only=True)  # the scorer's, if something has been added to the reward
    error: str | None = None  # why scoring failed; the reward is then None, or the step's lowest
    baseline: float | None = None  # for ReMax, the score of the greedy response to this prompt
    images: tuple[Image, ...] = ()  # the prompt's, in order; a group's samples hold the same objects
    data_source: str | None = None
    source: str | None = None  # its prompt's file and row
    skipped: bool = False  # left out of its group on purpose
    versions: list[int] | None = None  # of the weights that drew each response token
    sampling_sets: SamplingSets | None = None  # one a response token, over which its log-prob is normalised
    # The experts that the engine chose, in ascending order: [all tokens but the last, layers with experts, top k].
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)
    turn_rewards: list[float] | None = None  # the parts of `reward` that lie on each response token, and not at the end
    # An episode that rewrote its history has several samples. The last stands for it, and holds the others' tokens.
    earlier: tuple["Sample", ...] = ()

    @property
    def loss_tokens(self) -> int:
        return len(self.response_ids) if self.loss_mask is None else sum(self.loss_mask)

    @property
    def episode(self) -> tuple["Sample", ...]:
        """All of its samples, in the order in which they ended."""
        return *self.earlier, self

    def with_bonus(self, bonus: float) -> "Sample":
        """Its turns' rewards, or a reward model's. Whether it passes still depends on its score alone."""
        assert self.reward is not None
        return replace(self, reward=self.reward + bonus, score=self.reward if self.score is None else self.score)

    def loss_sets(self) -> SamplingSets:
        """The sampling sets of the tokens that carry loss."""
        if self.sampling_sets is None:
            return SamplingSets.empty(self.loss_tokens)
        return self.sampling_sets if self.loss_mask is None else self.sampling_sets.at(np.flatnonzero(self.loss_mask))

    def loss_logprobs(self) -> list[float]:
        """The engine's log-probs of the tokens that carry loss; NaN if it gave none."""
        if self.logprobs is None:
            return [math.nan] * self.loss_tokens
        return self._with_loss(self.logprobs)

    def loss_rewards(self) -> list[float]:
        """The turns' rewards at the tokens that carry loss."""
        return [0.0] * self.loss_tokens if self.turn_rewards is None else self._with_loss(self.turn_rewards)

    def staleness(self, step: int) -> list[int]:
        """Of the tokens that carry loss, when that step trains them. Without versions they count as fresh."""
        if self.versions is None:
            return [0] * self.loss_tokens
        return [step - 1 - version for version in self._with_loss(self.versions)]

    def _with_loss(self, values: list[T]) -> list[T]:
        return values if self.loss_mask is None else list(itertools.compress(values, self.loss_mask))

    def summary(self) -> Summary:
        """Of its whole episode."""
        episode = self.episode
        versions = (version for each in episode if each.versions for version in each._with_loss(each.versions))
        return Summary(
            group=self.group,
            prompt_tokens=len(episode[0].prompt_ids),
            response_tokens=sum(len(each.response_ids) for each in episode),
            loss_tokens=sum(each.loss_tokens for each in episode),
            reward=self.reward,
            truncated=self.truncated,
            extras=self.extras,
            error=self.error,
            image_tokens=sum(image.tokens for image in self.images),
            data_source=self.data_source,
            source=self.source if self.error else None,
            skipped=self.skipped,
            oldest_version=min(versions, default=None),
            later_prompt_tokens=sum(len(each.prompt_ids) for each in episode[1:]),
            history_tokens=max(len(each.prompt_ids) for each in episode) - len(episode[0].prompt_ids),
            score=self.score,
        )
