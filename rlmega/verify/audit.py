"""Looks into an engine for the tensors that a sync has missed. Log-probs in bf16 would not show one expert of many."""

import base64
import contextlib
import json
import math
import os
import pickle
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch

from rlmega.config import Config
from rlmega.config.rl import SGLangConfig, ToolsConfig
from rlmega.distributed.watchdog import Watchdog
from rlmega.distributed.world import World, pick_dtype
from rlmega.inference.embedded import EmbeddedEngine
from rlmega.inference.sglang import SGLangEngine
from rlmega.inference.sglang_server import interpreter
from rlmega.models.families import CARRIED, Family
from rlmega.runs.inputs import Inputs
from rlmega.trainer.backends import open_inference, open_task
from rlmega.trainer.handoff import Inference
from rlmega.verify.in_sglang import rlmega_audit
from rlmega.verify.rounding import checksum

_MODULE = "rlmega_audit"
_LOADERS = {"custom_weight_loader": [f"{_MODULE}.erase", f"{_MODULE}.report"]}  # flags of the server
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()
_FIND_MODULE = f"import importlib.util; assert importlib.util.find_spec('{_MODULE}')"

Contents = dict[str, tuple[torch.dtype, int]]  # each tensor's type and checksum


class Audit(Protocol):
    """All ranks must call it together, while the engine's weights are awake. It speaks of this rank's engine."""

    def erase(self) -> None: ...

    def unwritten(self) -> list[str]:
        """The tensors that are still erased, in whole or in part. Those parts become 0."""

    def contents(self) -> Contents:
        """Empty unless it holds the tensors as the trainer sends them."""


def open_audited(
    config: Config, inputs: Inputs, world: World, watchdog: Watchdog, stack: contextlib.ExitStack
) -> tuple[Inference, Audit | None]:
    """The job's engine, with the way to look into it. `world` has the ranks that generate."""
    task = open_task(_unscored(config), inputs, watchdog, stack, scores=world.rank % config.rollout.tp == 0)
    folder = config.run_folder / "audit"
    audited = False
    if inputs.backend == "sglang":
        folder.mkdir()
        audited = all(world.gather(stack.enter_context(_importable_in_sglang(config.rollout.sglang, folder))))
        config.rollout.sglang.args |= _LOADERS
    inference = open_inference(config, inputs, task, world, pick_dtype(config.model.dtype, world.device), stack)
    engine = inference.engine
    if isinstance(engine, EmbeddedEngine):
        return inference, EmbeddedAudit(engine)
    assert isinstance(engine, SGLangEngine)
    return inference, SGLangAudit(engine, inputs.policy.family, folder) if audited else None


class EmbeddedAudit:
    def __init__(self, engine: EmbeddedEngine) -> None:
        self._views = engine.views

    def erase(self) -> None:
        for view in self._views.values():
            view.fill_(math.nan)

    def unwritten(self) -> list[str]:
        return rlmega_audit.zero_erased(self._views.items())

    def contents(self) -> Contents:
        return {name: (view.dtype, checksum(view, view.device)) for name, view in self._views.items()}


class SGLangAudit:
    """The server must have been started with _LOADERS, within `_importable_in_sglang`."""

    def __init__(self, engine: SGLangEngine, family: Family, folder: Path) -> None:
        self._engine = engine
        self._family = family
        self._folder = folder

    def erase(self) -> None:
        self._call("erase")

    def unwritten(self) -> list[str]:
        """A tower that is only carried is never sent, and never run."""
        self._call("report")
        names = []
        for file in sorted(self._folder.glob("*.json")):
            names += json.loads(file.read_text())
            file.unlink()
        return [name for name in names if not self._family.own_name(name).startswith(CARRIED)]

    def contents(self) -> Contents:
        """It holds the tensors fused and cut up."""
        return {}

    def _call(self, function: str) -> None:
        self._engine.call(
            "update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self._engine.team.size,
            load_format=f"{_MODULE}.{function}",
            flush_cache=False,
        )
        self._engine.team.barrier()  # the first rank has called for the server's parts on other nodes too


def _unscored(config: Config) -> Config:
    """For single turns that run no tool and no scorer, since those may cost money or change things."""
    reward = replace(config.reward, group_function=None, model=replace(config.reward.model, alone=True))
    return replace(config, reward=reward, rollout=replace(config.rollout, function=None, tools=ToolsConfig()))


@contextlib.contextmanager
def _importable_in_sglang(config: SGLangConfig, folder: Path) -> Iterator[bool]:
    """Sets the variables that a server inherits. Gives False if its interpreter is a script that drops them."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(rlmega_audit.__file__).parent)]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), rlmega_audit.FOLDER: str(folder)}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield subprocess.run([str(interpreter(config)), "-P", "-c", _FIND_MODULE], capture_output=True).returncode == 0
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
