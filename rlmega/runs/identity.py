"""What makes a run this run, and how two starts of it differ. run.json and each checkpoint's manifest hold it."""

import ast
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlmega.config import Config
from rlmega.config.paths import PATH_KEYS, PLUGIN_KEYS, map_texts, plugin_file, same_place, texts
from rlmega.config.schema import leaves
from rlmega.config.unused import unused_keys
from rlmega.config.write import comparable_settings
from rlmega.data.prompts import read_template
from rlmega.rollout.dumps import step_file
from rlmega.runs.inputs import Inputs
from rlmega.support.secrets import HOLDERS, WITHHELD, comparable

Identity = dict[str, Any]


class Difference(NamedTuple):
    text: str
    binds: bool = False  # whether resuming with it needs trainer.accept_changes
    lasting: str = ""  # what it changes, if no checkpoint can be trained on with it


_BINDING = {name for name, spec, _ in leaves(Config()) if spec.metadata.get("binds")}
CONTENTS = {
    "trainer": Difference("the kind of data that the loop takes", True, "its trainer"),
    "model_sha256": Difference("the model (model.path)", True, "the model that it started from"),
    "critic_sha256": Difference("the critic's starting model (critic.path)", True, "the model that it started from"),
    "others_sha256": Difference("the loop's further models", True, "the models that it started from"),
    "reward_sha256": Difference("the reward model (reward.model.path)", True),
    "teachers_sha256": Difference("the teacher (teacher.path, teacher.by_source)", True),
    "data_sha256": Difference("the training data or its chat template", True),
    "validation": Difference("the validation data or its sampling"),
}


def identify(config: Config, inputs: Inputs) -> Identity:
    """It holds no secret."""
    settings = _settings(config)
    reward = inputs.reward_model.source if inputs.reward_model else None
    inputs.hashes = inputs.hashes or {"data": _data_hash(config, inputs), "val": _validation_hash(config, inputs)}
    identity: Identity = {"model_sha256": inputs.policy.fingerprint(), "data_sha256": inputs.hashes["data"]}
    identity |= {"critic_sha256": inputs.critic.fingerprint()} if inputs.critic else {}
    identity["reward_sha256"] = reward.fingerprint() if reward else ""
    identity["others_sha256"] = {name: source.fingerprint() for name, source in inputs.others.items()}
    identity["teachers_sha256"] = _teacher_fingerprints(config, inputs)
    sources = filter(None, (*inputs.sources, reward))
    identity["revisions"] = {name: commit for source in sources for name, commit in source.revisions.items()}
    identity["validation"] = inputs.hashes["val"]
    identity["trains"] = config.loop.trains
    unused = unused_keys(config)
    references = (text for name in PLUGIN_KEYS if not name.startswith(unused) for text in texts(settings[name]))
    identity["plugins"] = {file: _code_hash(file) for file in filter(None, map(plugin_file, references))}
    return identity | {"trainer": inputs.trainer, "working_folder": os.getcwd(), "config": settings}


def differences(old: Identity, new: Identity, config: Config, inputs: Inputs) -> Iterator[Difference]:
    """`new` is the identity of `config`. A key that `old` lacks was at its default."""
    for name, difference in CONTENTS.items():
        if name in old and name in new and old[name] != new[name]:
            yield difference
    # A run from before reward.on_failure had neither of its values.
    before = _settings(Config()) | {"reward.on_failure": config.reward.on_failure} | old["config"]
    unused = (*unused_keys(config), "trainer.accept_changes")
    for name, value in new["config"].items():
        if name.startswith(unused):
            continue
        was = before[name]
        if name in HOLDERS:
            yield from (_difference(text, name, was, inputs) for text in _entry_changes(name, comparable(was), value))
        elif _respelled(name, value, was, old, new) != was:
            yield _difference(f"{name} was {json.dumps(was)} and is {json.dumps(value)}", name, was, inputs)
    for file, code in new["plugins"].items():
        earlier = [code for path, code in old.get("plugins", {}).items() if _same_place(path, file, old)]
        if earlier and code not in earlier:
            keys = [name for name in PLUGIN_KEYS if file in map(plugin_file, texts(new["config"][name]))]
            yield Difference(f"{file} ({', '.join(keys)}) was edited, or a file beside it that it imports")


def _teacher_fingerprints(config: Config, inputs: Inputs) -> dict[str, str | None]:
    """By data_source, and under "" for all others."""
    if not inputs.teachers:
        return {}
    found = {path: source.fingerprint() for path, source in zip(config.teacher.paths, inputs.teachers, strict=True)}
    return {
        name: found.get(path or "") for name, path in ({"": config.teacher.path} | config.teacher.by_source).items()
    }


def _difference(text: str, name: str, was: Any, inputs: Inputs) -> Difference:
    if name.endswith(".freeze_vision_tower"):
        source = inputs.critic if name.startswith("critic.") else inputs.policy
        sees = bool(source and source.family.tower)
        return Difference(text, sees, "a frozen tower, which has no optimizer state" if sees and was else "")
    if name.endswith((".lora.rank", ".lora.targets", ".lora.exclude")):
        return Difference(text, True, "its rank or its targets")
    return Difference(text, name in _BINDING)


def _respelled(name: str, value: Any, was: Any, old: Identity, new: Identity) -> Any:
    """`value`, with the old spelling of each path that names the same place, and of each plug-in that only moved."""

    def same_plugin(before: str, now: str) -> bool:
        old_file = plugin_file(before)
        new_file = plugin_file(now)
        if not (old_file and new_file) or before.removeprefix(old_file) != now.removeprefix(new_file):
            return False
        return _same_place(old_file, new_file, old) or old.get("plugins", {}).get(old_file) == new["plugins"][new_file]

    if name in PLUGIN_KEYS:
        return map_texts(value, lambda now: next((text for text in texts(was) if same_plugin(text, now)), now))
    if name in PATH_KEYS:
        return map_texts(value, lambda now: next((text for text in texts(was) if _same_place(text, now, old)), now))
    return value


def _same_place(before: str, now: str, old: Identity) -> bool:
    return same_place(before, old.get("working_folder"), now)


def _entry_changes(name: str, was: Any, now: Any) -> Iterator[str]:
    """Within settings that the user names. A secret may come, go or change. Old text is never quoted, since an old
    record does not show that it came from the environment."""
    if WITHHELD in (was, now) or was == now:
        return
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for index, pair in enumerate(zip(was, now, strict=True)):
            yield from _entry_changes(f"{name}[{index}]", *pair)
    elif isinstance(was or {}, dict) and isinstance(now or {}, dict) and (was or now):
        was = was or {}
        now = now or {}
        for key in was | now:
            yield from _entry_changes(f"{name}.{key}", was.get(key), now.get(key))
    elif isinstance(was, str | list | dict):
        yield f"{name} is now {json.dumps(now)}"
    else:
        yield f"{name} was {json.dumps(was)} and is {json.dumps(now)}"


def _settings(config: Config) -> dict[str, Any]:
    """Through JSON, so that they compare equal to what is read back."""
    settings = comparable_settings(config)
    return json.loads(json.dumps(settings, default=str))


def _hash(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item, default=str).encode())
    return digest.hexdigest()


def _data_hash(config: Config, inputs: Inputs) -> str:
    """The rows and the template, not the token ids: some templates print today's date. Part of checkpoint format 1."""
    if config.replays:
        return hashlib.sha256(step_file(config.replay_folder, 1).read_bytes()).hexdigest()
    own = config.data.chat_template
    template = read_template(own) if own else getattr(inputs.tokenizer, "chat_template", None)
    return _hash(itertools.chain([(template, config.data.chat_template_kwargs)], inputs.contents()))


def _validation_hash(config: Config, inputs: Inputs) -> str:
    """Validation scores can be compared while this stays the same."""
    return _hash(inputs.validation_contents(config))


def _code_hash(file: str) -> str:
    """Of a plug-in's file, and of the modules beside it that it imports, directly or through one another."""
    first = Path(file).expanduser().resolve()
    digest = hashlib.sha256()
    paths = [first]
    for path in paths:  # it grows
        code = path.read_bytes() if os.access(path, os.R_OK) else b""  # else nothing imports it
        digest.update(code)
        for module in _imports(code, path, first.parent):
            candidates = (module.parent / f"{module.name}.py", module / "__init__.py")
            paths += [found for found in candidates if found not in paths and found.is_file()]
    return digest.hexdigest()


def _imports(code: bytes, path: Path, root: Path) -> Iterator[Path]:
    """Where each module that `code` imports would lie, without its suffix, and each package above it."""
    try:
        nodes = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError):  # a module whose import is never reached
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            base = path.parents[min(level, len(path.parents)) - 1] if level else root
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                yield from (base.joinpath(*parts[: depth + 1]) for depth in range(len(parts)))
