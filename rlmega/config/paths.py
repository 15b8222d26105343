"""The keys that name files and folders, and how a run's own config.yaml finds them from any working folder."""

import contextlib
import glob
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

RUN_FILE = "run.json"
CONFIG_FILE = "config.yaml"
PATH_KEYS = (
    *("model.path", "critic.path", "reward.model.path", "data.train_files", "data.val_files", "data.chat_template"),
    *("rollout.replay_dir", "rollout.sglang.python", "trainer.output_dir"),
)
# These may hold `file.py:name`, alone or in a list or a dict.
PLUGIN_KEYS = (
    *("reward.function", "reward.by_source", "rollout.function", "rollout.tools.functions"),
    *("algorithm.advantage", "algorithm.loss"),
)


def plugin_file(reference: str) -> str | None:
    """The file of `file.py:name`. None for the name of something built in."""
    file = reference.rpartition(":")[0]
    return file if file.endswith(".py") else None


def texts(value: Any) -> Iterator[str]:
    """The strings in a key's value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        yield from (item for item in items if isinstance(item, str))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A key's value, with each string changed."""
    if isinstance(value, dict):
        return {name: map_texts(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def same_place(old: str, old_working_folder: str | None, new: str) -> bool:
    """Whether a path of this start names what a path of an earlier one did. Links are not followed, since one such as
    `latest` moves on."""
    if old == new:
        return True
    before = Path(os.path.expanduser(old))
    now = Path(os.path.abspath(os.path.expanduser(new)))
    if old_working_folder is None:
        return now.parts[-len(before.parts) :] == before.parts
    return now == Path(os.path.normpath(old_working_folder / before))


def anchored(file: Path, settings: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """The dotted settings of `file`. If it is a run's own config.yaml, they name that run and its files wherever the
    command is typed, and wherever the run has moved."""
    run = Path(os.path.abspath(file.parent))
    if file.name != CONFIG_FILE or not (run / RUN_FILE).is_file():
        return list(settings)
    output = Path(os.path.expanduser(str(dict(settings).get("trainer.output_dir"))))
    bases = [] if not output.is_absolute() and output.resolve() == run.resolve() else _working_folders(run, output)

    def find(path: str) -> str:
        for base in bases:
            if (base / path).exists() or glob.glob(path, root_dir=base, recursive=True):
                return path if base == Path.cwd() else os.path.normpath(base / path)
        return path  # a hub name, or a checkpoint that is gone

    def find_plugin(reference: str) -> str:
        path = plugin_file(reference)
        return find(path) + reference.removeprefix(path) if path else reference

    found = dict(settings)
    found |= {name: map_texts(found[name], find) for name in PATH_KEYS if name in found}
    found |= {name: map_texts(found[name], find_plugin) for name in PLUGIN_KEYS if name in found}
    found["trainer.output_dir"] = (
        dict(settings)["trainer.output_dir"] if output.resolve() == run.resolve() else str(run)
    )
    return list(found.items())


def _working_folders(run: Path, output: Path) -> list[Path]:
    """Where the run's relative paths may start: beside the run, if they moved with it, or where it last started."""
    folders = []
    depth = len(output.parts)
    if not output.is_absolute() and run.parts[len(run.parts) - depth :] == output.parts:
        folders.append(Path(*run.parts[: len(run.parts) - depth]))
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        folders.append(Path(json.loads((run / RUN_FILE).read_bytes())["working_folder"]))
    return folders
