"""What the scheduler is asked for, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rlmega.batch.sample import Sample
from rlmega.data.prompts import Prompt
from rlmega.inference.engine import Sampling


@dataclass(frozen=True)
class RolloutRequest:
    """What to generate, over the whole job. Prompt i becomes group i."""

    step: int
    prompts: Sequence[Prompt]
    samples_per_prompt: int
    sampling: Sampling
    validation: bool = False
    greedy: bool = False  # also one greedy response to each prompt
    round: int = 0  # of dynamic sampling; it sets the step's requests apart


@dataclass
class RolloutResult:
    samples: list[Sample]  # this rank's part, in whole groups
    reward_wait: float = 0.0  # seconds of scoring that generation did not hide
    failure: str | None = None  # why this rank's engine is lost; the samples are then incomplete
    final: bool = False  # whether a restart is of no use, as when the failure came with a signal to stop
    greedy: list[Sample] = field(default_factory=list)  # one for each of this rank's groups, if requested
