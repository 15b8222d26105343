"""Trains on dumped samples. It needs no data files, reward function or engine."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from rlmega.rollout.dumps import read_step
from rlmega.rollout.request import RolloutRequest, RolloutResult


class ReplayRollout:
    """Rank 0 reads each file; the step's usual exchange takes the samples to their replicas."""

    needs_weights = False

    def __init__(self, folder: Path, vocab_size: int, rank: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._rank = rank

    def collect(self, order: RolloutRequest) -> RolloutResult:
        return RolloutResult(read_step(self._folder, order.step, self._vocab_size) if self._rank == 0 else [])

    # Files hold no memory and take no weights.
    def wake_weights(self) -> None: ...
    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None: ...
    def wake_cache(self) -> None: ...
    def logprobs(self, ids: list[int]) -> None: ...
    def sleep(self) -> None: ...
    def restart(self) -> None: ...
    def close(self) -> None: ...
