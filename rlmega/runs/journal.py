"""Takes each step's metrics to the trackers, the terminal and the choice of the best checkpoint."""

from collections.abc import Mapping, Sequence

from rlmega.distributed.world import World
from rlmega.runs.display import Display
from rlmega.runs.metrics import Metrics
from rlmega.runs.saver import Saver
from rlmega.runs.trackers import Tracker


class Journal:
    def __init__(
        self, metrics: Metrics, trackers: Sequence[Tracker], saver: Saver, display: Display, world: World
    ) -> None:
        self._metrics = metrics
        self._trackers = trackers
        self._saver = saver
        self._display = display
        self._world = world

    def log(self, step: int) -> None:
        """All ranks must call it together."""
        values = dict(self._metrics.values)  # they stay there for a checkpoint, should a tracker fail
        self._saver.note(step, values)
        with self._world.together("a tracker"):
            for tracker in self._trackers if values or step else []:
                tracker(step, values)
        self._metrics.take()
        for name, count in values.items():
            if name.endswith("/skipped_updates") and count:
                self._display.say(
                    f"warning: in step {step}, {count} {name.partition('/')[0]} update(s) were skipped: "
                    "the gradient was not finite."
                )
        self._display.report(step, values)

    def amend(self, step: int, values: Mapping[str, float]) -> None:
        """Writes a further row for a step that is logged already. All ranks must call it together."""
        with self._world.together("a tracker"):
            for tracker in self._trackers if values else []:
                tracker(step, values)
