"""Whether a checkpoint gives back the weights and the optimizer's state, bit for bit."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.distributed.world import World
from rlmega.errors import InputError
from rlmega.megatron.host_optimizer import HostOptimizer
from rlmega.megatron.loading import Saved
from rlmega.megatron.model import Model
from rlmega.runs.display import Display
from rlmega.runs.inputs import Inputs
from rlmega.runs.metrics import Metrics
from rlmega.runs.resume import Start, find_start
from rlmega.runs.saver import Saver
from rlmega.support.scratch import Scratch
from rlmega.trainer.handoff import Handoff
from rlmega.trainer.room import check_disk, check_memory
from rlmega.verify.changes import discarding, own_tensors
from rlmega.verify.finding import Finding, judged, some
from rlmega.verify.rounding import checksum

_LR = 1e-6  # it moves the master weights, and leaves the policy as it is for the checks that follow
_CAUSES = {  # in the order in which one follows from another
    "weights": "the save or the load loses or alters a weight",
    "optimizer state": "the save or the load loses the optimizer's state",
    "next update": "the optimizer has state that is not saved or not loaded, such as its count of steps",
}
Checksums = list[tuple[str, int]]


def memory_shortage(config: Config, inputs: Inputs, world: World) -> str:
    """Why the hosts could not save, if so. As in a run, ask before the models load, or they would count twice."""
    try:
        check_memory(config, inputs, world)
    except InputError as error:
        return str(error)
    return ""


class ResumeCheck:
    def __init__(
        self, job: Config, config: Config, inputs: Inputs, models: list[Model], handoff: Handoff, shortage: str
    ) -> None:
        """`job` is the user's config, and `config` the one that runs. `models` are those that train, and `shortage`
        is what `memory_shortage` gave."""
        self._shortage = shortage
        self._job = job
        self._config = config
        self._inputs = replace(inputs, steps=1)
        self._models = models
        self._handoff = handoff
        self._world = models[0].mesh.world

    def __call__(self) -> Iterator[Finding]:
        with _shared_scratch(self._job.run_folder, self._world) as folder:
            trainer = replace(self._config.trainer, output_dir=str(folder), save_every=0, save_hf=False)
            config = replace(self._config, trainer=trainer)
            start = find_start(config, self._inputs)
            try:
                check_disk(config, self._inputs, start, self._world)
                require(not self._shortage, self._shortage)
            except InputError as error:
                yield Finding("skipped" if self._job.trainer.save_every is None else "FAILED", "resume", str(error))
                return
            self._save(config, start)
            resumed = find_start(config, self._inputs)
            differences = {model.name: self._differences(model, resumed) for model in self._models}
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            self._world.barrier()  # before the first rank deletes it
        yield _judge(differences, size)

    def _save(self, config: Config, start: Start) -> None:
        for model in self._models:
            self._handoff.make_room_for(model)
            _step(model)
            self._handoff.offload(model)  # they need not fit on a GPU together
        metrics = Metrics(self._world.device, lambda phase: None)
        quiet = Display(Console(quiet=True), steps=1)
        saver = Saver(config, start, self._world, self._models, self._handoff.offload, metrics, quiet)
        saver.save(1, {}, {}, None, None)
        saver.finish()

    def _differences(self, model: Model, resumed: Start) -> dict[str, list[str]]:
        """Between the model and its resumed copy, over all ranks. The two are never on the device together,
        and only one has its optimizer's state on the host."""
        assert resumed.checkpoint
        self._handoff.make_room_for(model)
        expected = _trace(model)
        self._handoff.offload(model)
        saved = Saved(resumed.checkpoint / model.name, resumed.manifest["updates"][model.name])
        if isinstance(model.optimizer, HostOptimizer):
            model.optimizer.drop_state()
        twin = Model(model.name, model.source, model.role, model.mesh, model.dtype, head=model.head, saved=saved)
        with discarding(twin):
            found = _trace(twin)
            if isinstance(model.optimizer, HostOptimizer) and isinstance(twin.optimizer, HostOptimizer):
                model.optimizer.take_state(twin.optimizer)
        own = {part: [name for name, _ in sorted(set(expected[part]) ^ set(found[part]))] for part in expected}
        of_ranks = self._world.gather(own)
        return {part: [name for each in of_ranks for name in each[part]] for part in expected}


def _judge(differences: dict[str, dict[str, list[str]]], size: int) -> Finding:
    for part, cause in _CAUSES.items():
        for model, found in differences.items():
            if found[part]:
                return judged("resume", f"the resumed {model} differs in its {part}: {some(found[part])}", cause)
    text = f"weights, optimizer state and the next update of the {' and the '.join(differences)} are the same"
    return judged("resume", f"{text}, bit for bit, from a checkpoint of {size / 2**20:,.0f} MiB", None, bytes=size)


def _trace(model: Model) -> dict[str, Checksums]:
    """This rank's state, and what a further update makes of it."""
    weights, state = _checksums(model)
    _step(model)
    next_weights, next_state = _checksums(model)
    return {"weights": weights, "optimizer state": state, "next update": next_weights + next_state}


@torch.no_grad()
def _step(model: Model) -> None:
    """On a gradient that follows from the weights. A backward pass on a GPU would not repeat exactly."""
    assert model.optimizer
    model.residency.restore_for_update()
    model.optimizer.zero_grad()
    for parameter in model.optimizer.shares:
        parameter.main_grad.copy_(parameter).mul_(1000).add_(model.updates + 1).sin_()  # type: ignore[attr-defined]
    model.optimizer.step(_LR)
    model.updates += 1


def _checksums(model: Model) -> tuple[Checksums, Checksums]:
    """Of the weights, and of the optimizer's state."""
    assert model.optimizer
    model.residency.restore_for_update()
    device = model.mesh.device
    names = own_tensors(model)
    state = [
        (f"{kind} of {names[parameter]}", checksum(tensor, device))
        for parameter in model.optimizer.shares
        for kind, tensor in model.optimizer.state_of(parameter).items()
    ]
    return [(name, checksum(tensor, device)) for tensor, name in names.items()], state


@contextlib.contextmanager
def _shared_scratch(run_folder: Path, world: World) -> Iterator[Path]:
    """Beside the run's folder, since that file system is the one that all nodes share and that has the room."""
    with contextlib.ExitStack() as stack:
        folder = None
        with world.together("making a folder for the checkpoint"):
            if world.rank == 0:
                nearest = next(path for path in run_folder.resolve().parents if path.exists())
                parent = nearest if os.access(nearest, os.W_OK) else Path(tempfile.gettempdir())
                folder = stack.enter_context(Scratch("verify", parent))
        yield Path(str(world.gather(folder)[0]))
