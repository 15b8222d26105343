"""Loads a function that the config names as `file.py:name`."""

import functools
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlmega.errors import InputError, did_you_mean


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """The file may import its neighbours, as if it ran as a script. `key` is the config key that errors name."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not name:
        raise InputError(f"{key} is {reference!r}. Write it as file.py:name.")
    if not path.is_file():
        raise InputError(f"{key}: the file {file} does not exist. Check the path.")
    try:
        module = _import(path, path.read_bytes())
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{key}: importing {file} fails{where}: {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{key}: {file} has no function {name}.{did_you_mean(name, vars(module))}")
    return function


@functools.cache
def _import(path: Path, contents: bytes) -> ModuleType:
    """Once for given contents, so that the functions of one file share its state."""
    spec = importlib.util.spec_from_file_location(f"rlmega_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
