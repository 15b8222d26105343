"""Loads a function that the config names as `file.py:name`."""

import contextlib
import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from rlmega.errors import InputError, did_you_mean
from rlmega.support.secrets import hide

# A user's file is a submodule of this one, and its name spells its path. So a process that the file spawns can import
# it to unpickle a function, whatever the file is called.
__path__: list[str] = []
_PREFIX = f"{__name__}.file_"


def load_function(reference: str, key: str, own_process: bool = False) -> Callable[..., Any]:
    """The function, from a file that imports its neighbours as a script does. `key` is what errors name.

    Neighbours come before installed packages: for good if the file has its `own_process`, else while it is imported.
    """
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not name:
        raise InputError(f"{key} is {reference!r}. Write it as file.py:name.")
    if not path.is_file():
        raise InputError(f"{key}: the file {file} does not exist. Check the path.")
    try:
        module = _import(path, path.read_bytes(), own_process)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(hide(f"{key}: importing {file} fails{where}: {type(error).__name__}: {error}")) from None
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{key}: {file} has no function {name}.{did_you_mean(name, vars(module))}")
    return function


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """Goes around the user's code. A process that it forks ends here, and does not go on as a second copy of ours."""
    pid = os.getpid()
    try:
        yield
    finally:
        if os.getpid() != pid:
            os._exit(0)


@functools.cache
def _import(path: Path, contents: bytes, own_process: bool) -> ModuleType:
    """Once for given contents, so that the functions of one file share its state."""
    spec = importlib.util.spec_from_file_location(_PREFIX + os.fsencode(path).hex(), path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    displaced = _put_neighbours_first(path)
    try:
        with ending_forks():
            spec.loader.exec_module(module)
    finally:
        if not own_process:
            _put_neighbours_last(path, displaced)
    return module


def _put_neighbours_first(path: Path) -> dict[str, ModuleType]:
    """Returns the imported modules that had to make way for neighbours of the same name."""
    folder = str(path.parent)
    _UserFiles.folders[path.stem] = folder
    sys.path.insert(0, folder)
    shadowed = set()
    for name, neighbour in _imported_namesakes(path).items():
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
        if origin not in ("built-in", "frozen") and not (origin and Path(origin).resolve() == neighbour):
            shadowed.add(name)
    return _forget(shadowed)


def _put_neighbours_last(path: Path, displaced: dict[str, ModuleType]) -> None:
    """Gives the rest of this process its own packages back."""
    folder = str(path.parent)
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.append(folder)
    outranked = set()
    for name, neighbour in _imported_namesakes(path).items():
        first = PathFinder.find_spec(name)
        imported = getattr(sys.modules[name], "__file__", None)
        is_neighbour = imported and Path(imported).resolve() == neighbour
        if is_neighbour and first and first.origin and Path(first.origin).resolve() != neighbour:
            outranked.add(name)
    _forget(outranked)
    sys.modules.update(displaced)


def _imported_namesakes(path: Path) -> dict[str, Path]:
    """The file's neighbours that have the name of an imported module."""
    names = {name for name in list(sys.modules) if "." not in name} - {path.stem, "__main__", "encodings", "rlmega"}
    specs = (PathFinder.find_spec(name, [str(path.parent)]) for name in names)
    return {spec.name: Path(spec.origin).resolve() for spec in specs if spec and spec.origin}


def _forget(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


class _UserFiles:
    """The import hook for users' files."""

    folders: ClassVar[dict[str, str]] = {}  # of each loaded file, by its name

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        if name in cls.folders:  # in a file called code.py, `import code` means the library
            return PathFinder.find_spec(name, [entry for entry in sys.path if entry != cls.folders[name]])
        if not name.startswith(_PREFIX):
            return None
        path = Path(os.fsdecode(bytes.fromhex(name.removeprefix(_PREFIX))))
        _put_neighbours_first(path)  # this is a process that the file has spawned
        return importlib.util.spec_from_file_location(name, path)


sys.meta_path.insert(sys.meta_path.index(PathFinder), _UserFiles)
