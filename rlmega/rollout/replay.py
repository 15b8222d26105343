"""Trains on dumped samples. It needs no data files, reward function or engine."""

from pathlib import Path

from rlmega.distributed.world import World
from rlmega.models.blocks import Routing
from rlmega.rollout.dumps import read_step
from rlmega.rollout.source import Scored


class ReplaySource:
    """Rank 0 reads each file. The step's usual all-to-all takes the samples to their replicas."""

    def __init__(self, folder: Path, vocab_size: int, routing: Routing | None, world: World) -> None:
        """`routing` is the model's, if routes are replayed."""
        self._folder = folder
        self._vocab_size = vocab_size
        self._routing = routing
        self._world = world

    def collect(self, step: int) -> Scored:
        with self._world.together():
            samples = read_step(self._folder, step, self._vocab_size, self._routing) if self._world.rank == 0 else []
        summaries = self._world.gather([sample.summary() for sample in samples])[0]
        return Scored(samples, summaries, summaries)
