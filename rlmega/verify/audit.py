"""Looks into an engine for the tensors that a sync has missed. Log-probs in bf16 would not show one expert of many."""

import base64
import contextlib
import json
import math
import os
import pickle
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from rlmega.config.rl import SGLangConfig
from rlmega.inference.embedded import EmbeddedEngine
from rlmega.inference.sglang import SGLangEngine
from rlmega.inference.sglang_server import interpreter
from rlmega.inference.sync import WeightSync
from rlmega.megatron.model import Model
from rlmega.megatron.weights import Weights
from rlmega.models.families import CARRIED, Family
from rlmega.verify.in_sglang import rlmega_audit

_MODULE = "rlmega_audit"
LOADERS = {"custom_weight_loader": [f"{_MODULE}.erase", f"{_MODULE}.report"]}  # flags of the server
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()
_FIND_MODULE = f"import importlib.util; assert importlib.util.find_spec('{_MODULE}')"


class Audit(Protocol):
    """All ranks must call it together, while the engine's weights are awake. It speaks of this rank's engine."""

    compares: bool  # whether `misplaced` can find anything

    def erase(self) -> None: ...

    def unwritten(self) -> list[str]:
        """The tensors that are still erased, in whole or in part. Those parts become 0."""

    def misplaced(self, actor: Model) -> list[str]:
        """The tensors that differ from the actor's."""


class EmbeddedAudit:
    compares = True

    def __init__(self, engine: EmbeddedEngine, sync: WeightSync) -> None:
        self._views = engine.views
        self._sync = sync

    def erase(self) -> None:
        for view in self._views.values():
            view.fill_(math.nan)

    def unwritten(self) -> list[str]:
        return rlmega_audit.zero_erased(self._views.items())

    def misplaced(self, actor: Model) -> list[str]:
        """They are read off the ranks anew, without the calls that the sync makes, unless there are adapters."""
        views = self._views
        actor.residency.restore_weights()
        has_adapters = actor.chunks[0].adapters is not None
        tensors = actor.engine_weights() if has_adapters else Weights(actor.chunks, actor.source, critic=False).export()
        converted = self._sync.convert(tensors) if self._sync.convert else tensors
        return [name for name, tensor in converted if not views[name].equal(tensor.to(views[name].dtype))]


class SGLangAudit:
    """The server must have been started with LOADERS, within `importable_in_sglang`."""

    compares = False  # it holds the tensors fused and cut up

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

    def misplaced(self, actor: Model) -> list[str]:
        return []

    def _call(self, function: str) -> None:
        self._engine.call(
            "update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self._engine.team.size,
            load_format=f"{_MODULE}.{function}",
            flush_cache=False,
        )


@contextlib.contextmanager
def importable_in_sglang(config: SGLangConfig, folder: Path) -> Iterator[bool]:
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
