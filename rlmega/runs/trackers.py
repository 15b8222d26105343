"""Writes each step's metrics to metrics.jsonl, TensorBoard and wandb."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rlmega.config import Config
from rlmega.config.write import public_settings
from rlmega.errors import RunError, first_line

Tracker = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def jsonl(config: Config, _first_step: int) -> Iterator[Tracker]:
    path = config.run_folder / "metrics.jsonl"

    def write(step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with _writing(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

    yield write


@contextlib.contextmanager
def tensorboard(config: Config, first_step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    folder = config.run_folder / "tensorboard"

    def write(step: int, metrics: Mapping[str, float]) -> None:
        with _writing(folder):
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

    with _writing(folder):
        writer = SummaryWriter(folder, purge_step=first_step)  # hides what an interrupted run logged from there on
    try:
        yield write
    finally:
        with contextlib.suppress(OSError):  # every step was flushed, so this could only repeat its error
            writer.close()


@contextlib.contextmanager
def wandb(config: Config, _first_step: int) -> Iterator[Tracker]:
    """A resumed run is a new wandb run of the same name, since wandb drops steps that it has seen."""
    import wandb

    folder = config.run_folder
    arguments = sys.argv
    sys.argv = arguments[:1]  # wandb records them, with any secret. The config says the same without.
    try:
        run = wandb.init(
            project=config.trainer.project,
            name=folder.resolve().name,
            dir=folder,
            config=public_settings(config),
            settings=wandb.Settings(console="off"),  # it would upload what is printed, before secrets are hidden
        )
    except wandb.Error as error:
        raise RunError(
            f"wandb did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    finally:
        sys.argv = arguments
    with run:
        yield lambda step, metrics: run.log(dict(metrics), step=step, commit=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write the metrics to {path}: {error.strerror or error}.") from None


TRACKERS = {"jsonl": jsonl, "tensorboard": tensorboard, "wandb": wandb}
