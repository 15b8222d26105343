"""An inference engine: ids in, ids and log-probs out. It knows nothing of prompts, rewards or steps."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Protocol

from rlmega.batch.sample import Image
from rlmega.errors import RolloutError


@dataclass(frozen=True)
class Sampling:
    """The whole distribution: nothing is taken from the model's generation_config.json."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1
    stop_ids: tuple[int, ...] = ()


@dataclass
class Completion:
    ids: list[int]  # the stop token included
    logprobs: list[float]  # after temperature, before top-k and top-p


class Generator(Protocol):
    """What the scheduler uses of an engine. No method makes a collective call."""

    index: int | None  # among the job's engines; None on a rank that drives none
    count: int
    failure: str | None  # why it is lost, until it is restarted
    restartable: bool

    async def generate(
        self, ids: list[int], sampling: Sampling, seed: tuple[int, ...], images: tuple[Image, ...]
    ) -> Completion:
        """One response. Many calls run at once, and the engine batches them. No two get the same `seed`."""

    def serving(self, tasks: asyncio.TaskGroup) -> contextlib.AbstractAsyncContextManager[None]:
        """Whatever must run in the background, as part of `tasks`, for `generate` to return."""

    def fail(self, error: RolloutError) -> None:
        """Takes note of an error that `generate` or `serving` raised, and frees what is left."""


class Engine(Generator, Protocol):
    """All ranks call these methods together, and one cycle runs in their order, with the weight sync second.

    An engine that fails raises nothing here, so that the ranks stay in step. It ignores every call until `restart`.
    """

    def wake_weights(self) -> None:
        """Takes memory for the weights. Its contents are garbage until they are loaded."""

    def wake_cache(self) -> None:
        """Takes the memory for generating, and forgets whatever was cached under the old weights."""

    def logprobs(self, ids: list[int]) -> list[float] | None:
        """Of ids[1:], at temperature 1. None on a rank that drives no engine."""

    def sleep(self) -> None:
        """Gives all memory back."""

    def restart(self) -> None:
        """Replaces the engines that have failed, and leaves all asleep."""

    def close(self) -> None:
        """Ends the engine's processes. Safe in any state, and needs no other rank."""
