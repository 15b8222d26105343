"""Writes each step's metrics to metrics.jsonl, TensorBoard and wandb."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict

from rlmega.config import Config
from rlmega.errors import RunError, first_line
from rlmega.trainer.folder import run_folder

Tracker = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def jsonl(config: Config, _first_step: int) -> Iterator[Tracker]:
    def write(step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        print(json.dumps({"step": step, **finite}), file=file, flush=True)

    with (run_folder(config) / "metrics.jsonl").open("a", encoding="utf-8") as file:
        yield write


@contextlib.contextmanager
def tensorboard(config: Config, first_step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # TensorBoard then hides what an interrupted run logged from that step on.
    with SummaryWriter(run_folder(config) / "tensorboard", purge_step=first_step) as writer:
        yield write


@contextlib.contextmanager
def wandb(config: Config, _first_step: int) -> Iterator[Tracker]:
    """A resumed run is a new wandb run of the same name, since wandb drops steps that it has seen."""
    import wandb

    folder = run_folder(config)
    try:
        run = wandb.init(project=config.trainer.project, name=folder.resolve().name, dir=folder, config=asdict(config))
    except wandb.Error as error:
        raise RunError(
            f"wandb did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with run:
        yield lambda step, metrics: run.log(dict(metrics), step=step, commit=True)


TRACKERS = {"jsonl": jsonl, "tensorboard": tensorboard, "wandb": wandb}
