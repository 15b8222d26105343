"""What the trainer knows of a rollout backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from rlmega.batch.sample import Sample
from rlmega.data.prompts import Prompt


@dataclass(frozen=True)
class Sampling:
    """The whole distribution: nothing is taken from the model's generation_config.json."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1


@dataclass(frozen=True)
class RolloutRequest:
    """What to generate, over the whole job. Prompt i becomes group i."""

    step: int
    prompts: Sequence[Prompt]
    samples_per_prompt: int
    sampling: Sampling
    validation: bool = False
    greedy: bool = False  # also one greedy response to each prompt
    round: int = 0  # of dynamic sampling; it sets the step's orders apart


@dataclass
class RolloutResult:
    samples: list[Sample]  # this rank's part, in whole groups
    reward_wait: float = 0.0  # seconds of scoring that generation did not hide
    failure: str | None = None  # why this rank's engine is lost; the samples are then incomplete
    interrupted: bool = False  # the failure came with a signal to stop, so a restart is of no use
    restartable: bool = True  # whether the engine is a process that can be started again
    greedy: list[Sample] = field(default_factory=list)  # one for each of this rank's groups, if ordered


class Rollout(Protocol):
    """All ranks call every method together. A backend starts asleep, and one cycle runs in this order.

    An engine that fails raises nothing, so that the ranks stay in step. It ignores every call until `restart`, and
    `collect` reports it.
    """

    needs_weights: bool

    def wake_weights(self) -> None:
        """Takes memory for the weights. Its contents are garbage until they are loaded."""

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Takes every tensor under its checkpoint name, and forgets whatever was cached under the old ones."""

    def wake_cache(self) -> None:
        """Takes the memory for generating."""

    def logprobs(self, ids: list[int]) -> list[float] | None:
        """Of ids[1:], at temperature 1. None on a rank that drives no engine."""

    def collect(self, order: RolloutRequest) -> RolloutResult:
        """Scored samples. Given the same order after a failure, it generates only those that are missing."""

    def sleep(self) -> None:
        """Gives all memory back."""

    def restart(self) -> None:
        """Replaces the engines that have failed, and leaves all asleep."""

    def close(self) -> None:
        """Ends the backend's processes. Safe in any state, and needs no other rank."""
