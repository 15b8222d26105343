"""The order in which steps draw from the data."""

import functools
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rlmega.config.schema import DataConfig
from rlmega.data.mixing import Census, EarlierMix, Mixture

T = TypeVar("T")


class _Span(NamedTuple):
    """The places from `first` on, under one set of weights."""

    first: int
    mixture: Mixture | None
    drawn: Counter[str]  # before it, from each source


class PromptStream(Generic[T]):
    """Passes over the data, back to back. A step may span two, so no prompt is ever left out.

    Under data.weights each source has passes of its own, which go on where the `earlier` weights left them. What lies
    at a place depends on those and the config alone.
    """

    def __init__(
        self,
        prompts: Sequence[T],
        config: DataConfig,
        seed: int,
        census: Census | None = None,
        earlier: Sequence[EarlierMix] = (),
    ) -> None:
        self.prompts = prompts
        self._config = config
        self._seed = seed
        self._members = census.members if census else {}
        self._earlier = earlier
        self._order = functools.lru_cache(maxsize=2 * len(config.weights) + 2)(self._order_of_pass)

    def batch(self, step: int) -> list[T]:
        """Steps count from 1."""
        size = self._config.prompts_per_step
        return [self.at(place) for place in range((step - 1) * size, step * size)]

    def at(self, place: int) -> T:
        """Places count from 0, over all passes."""
        source, count = self._source_at(place)
        number, index = divmod(count, len(self.prompts if source is None else self._members[source]))
        return self.prompts[self._order(source, number)[index]]

    def refill(self, step: int, round: int, size: int) -> list[T]:
        """More prompts for a step, drawn at random, so that later steps need not know how many it took."""
        random = np.random.default_rng([self._seed, step, round])  # rounds count from 1: a last 0 would be ignored
        mixture = self._spans[-1].mixture
        if not mixture:
            return [self.prompts[index] for index in random.choice(len(self.prompts), size, replace=False)]
        shares = mixture.shares
        chosen: list[int] = []
        for source, count in zip(shares, random.multinomial(size, list(map(float, shares.values()))), strict=True):
            members = self._members[source]
            chosen += random.choice(members, count, replace=count > len(members)).tolist()
        return [self.prompts[index] for index in random.permutation(chosen)]

    def _source_at(self, place: int) -> tuple[str | None, int]:
        """With the number of its earlier places. None is all rows as one."""
        span = next(each for each in reversed(self._spans) if each.first <= place)
        if span.mixture:
            source, count = span.mixture.at(place - span.first)
            if source in self._members:  # else the place was open when its source, or all weights, went
                return source, span.drawn[source] + count
        return None, place

    @functools.cached_property
    def _spans(self) -> list[_Span]:
        """On first use, since a run also opens streams that have no rows."""
        spans = []
        first = 0
        drawn: Counter[str] = Counter()
        for weights, size, end in self._earlier:
            mixture = Mixture(weights, size) if weights else None
            spans.append(_Span(first, mixture, drawn))
            own = mixture.drawn_before(end - first) if mixture else self._rows_before(end) - self._rows_before(first)
            drawn = drawn + own
            first = end
        config = self._config
        mixture = Mixture(config.weights, config.prompts_per_step) if config.weights else None
        return [*spans, _Span(first, mixture, drawn)]

    def _rows_before(self, place: int) -> Counter[str]:
        """Each source's, in passes over all rows."""
        number, index = divmod(place, len(self.prompts))
        seen = self._order_of_pass(None, number)[:index]
        return Counter(
            {source: number * len(own) + int(np.isin(seen, own).sum()) for source, own in self._members.items()}
        )

    def _order_of_pass(self, source: str | None, number: int) -> np.ndarray:
        members = np.arange(len(self.prompts)) if source is None else np.asarray(self._members[source])
        if not self._config.shuffle:
            return members
        own = [] if source is None else [zlib.crc32(ascii(source).encode())]
        return members[np.random.default_rng([self._seed, number, *own]).permutation(len(members))]
