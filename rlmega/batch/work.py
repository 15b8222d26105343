"""The size of a step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from rlmega.batch.sample import Sample


@dataclass(frozen=True)
class Work:
    """The largest step that a config allows."""

    prompts: int = 1
    group: int = 1  # samples of each prompt
    prompt_tokens: int = 1
    response_tokens: int = 1
    longest: int = 1  # sample

    def holding(self, step: Sequence[Sample]) -> "Work":
        """Grown to the size of a replayed step."""
        groups = Counter(sample.group for sample in step)
        sizes = [(len(sample.prompt_ids), len(sample.response_ids)) for sample in step]
        found = len(groups), max(groups.values()), *map(max, zip(*sizes, strict=True)), max(map(sum, sizes))
        return Work(*map(max, astuple(self), found))
