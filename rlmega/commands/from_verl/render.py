"""A translation as YAML, with its account in comments."""

import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from rlmega.commands.from_verl.convert import MISSING
from rlmega.commands.from_verl.script import Setting, Unknown
from rlmega.commands.from_verl.translate import Line, Translation
from rlmega.config.layout import check_layout
from rlmega.config.load import load_config
from rlmega.config.rl_checks import check_recipe
from rlmega.config.schema import Config, leaves
from rlmega.errors import InputError
from rlmega.support.secrets import is_secret

_SECTIONS = list(dict.fromkeys(name.partition(".")[0] for name, _, _ in leaves(Config())))


def render(result: Translation, name: str) -> str:
    head = [f"From {name}. Where results differ from verl's on purpose, docs/from-verl.md says so.", _command(result)]
    head += [f"  {_shown(setting)}" for setting in result.launch]
    if result.doubts:
        head += ["", "CHECK", *_bullets(result.doubts)]
    if result.unsupported:
        head += ["", "UNSUPPORTED", *_groups(result.unsupported)]
    foot = ["UNNEEDED", *_groups(result.unneeded), ""] if result.unneeded else []
    foot += ["NOTES", *_bullets(result.remarks)] if result.remarks else []

    tree: dict[str, Any] = {section: {} for section in _SECTIONS}
    for key, line in result.lines.items():
        *sections, leaf = key.split(".")
        _section(tree, sections)[leaf] = line
    body = _body({section: keys for section, keys in tree.items() if keys}, "")
    return "\n".join([*map(_comment, head), "", *body, "", *map(_comment, foot)]).rstrip("#\n") + "\n"


def problem(result: Translation, text: str) -> str | None:
    """Why `rlmega ppo` or `sft` would refuse the config, as far as that shows without the model and the data."""
    missing = [key for key, line in result.lines.items() if line.value == MISSING]
    if missing:
        return f"Fill in each ???: {', '.join(missing)}."
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(text, encoding="utf-8")
        try:
            config = load_config(path, trainer=result.trainer, trains=not result.validates_only)
            if result.trainer == "ppo":
                check_recipe(config)
            if result.nodes and result.gpus:
                check_layout(config.parallel, result.nodes * result.gpus)
        except InputError as error:
            return str(error)
    return None


def _command(result: Translation) -> str:
    program = "eval" if result.validates_only else result.trainer
    apart = result.lines["rollout.gpus"].value if "rollout.gpus" in result.lines else 0
    if result.nodes == 1 and not apart:
        return f"Run: rlmega {program} --nproc {result.gpus or 'N'} --config FILE"
    workers = result.nodes * result.gpus + apart if result.nodes and result.gpus and apart != MISSING else "N"
    return f"Run: rlmega ray {program} --workers {workers} --address auto --config FILE"


def _section(tree: dict[str, Any], path: list[str]) -> dict[str, Any]:
    for part in path:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    return tree


def _body(tree: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, node in tree.items():
        if isinstance(node, Line):
            origin = " ".join(map(_shown, node.sources)) or "from verl's defaults"
            copied = any(node.value in (source.value, [source.value]) for source in node.sources)
            note = f" ({node.note})" if node.note and not copied else ""
            value = MISSING if node.value == MISSING else _yaml(node.value)  # within brackets, YAML wants it quoted
            yield f"{indent}{name}: {value}  {_comment(origin + note)}"
        else:
            yield f"{indent}{name}:"
            yield from _body(node, f"{indent}  ")


def _yaml(value: Any) -> str:
    """On one line. Text stays text: it is quoted, and OmegaConf finds nothing in it to interpolate."""
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        tree: dict[str, Any] = {}
        for key, item in value.items():
            *sections, leaf = str(key).split(".")
            _section(tree, sections)[leaf] = item
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in tree.items()) + "}"
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if re.fullmatch(r"(~?/|[A-Za-z])[\w./+-]*", value) and yaml.safe_load(value) == value:
        return value
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return yaml.safe_dump(escaped, default_style='"', width=sys.maxsize, allow_unicode=True).rstrip("\n")


def _shown(setting: Setting) -> str:
    if isinstance(setting.value, Unknown):
        return f"{setting.key}={MISSING}"
    hidden = is_secret(setting.key.rpartition(".")[2], setting.value) or ".env_vars." in setting.key
    return f"{setting.key}={'(not shown)' if hidden else 'null' if setting.value is None else setting.value}"


def _groups(groups: Mapping[str, list[Setting]]) -> Iterator[str]:
    for reason, settings in groups.items():
        yield f"- {reason}{':' if settings else ' (the setting is a default of verl)'}"
        yield from (f"    {_shown(setting)}" for setting in settings)


def _bullets(texts: list[str]) -> Iterator[str]:
    for text in texts:
        yield from textwrap.wrap(
            f"- {text}", 118, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )


def _comment(text: str) -> str:
    """Nothing in the text can end the comment, or drive a terminal."""
    return f"# {''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)}".rstrip()
