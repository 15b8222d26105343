"""Finds the verl command in a script, and reads its Hydra overrides as settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlmega.commands.from_verl.shell import Command, Shell
from rlmega.commands.from_verl.words import GAP, Scope
from rlmega.errors import InputError

_LARGEST = 2**20  # bytes
_ENTRY = re.compile(r"(?:[\w./-]*[./])?(main_(?:ppo\w*|dapo|generation\w*|eval)|\w*sft_trainer\w*)(?:\.py)?")
_OTHER_JOB = re.compile(r"(?<![a-z])(generat(e|ion)|eval|distill(ation)?|gkd|opd|dpo|spin|sppo|prime)(?![a-z])")
_OVERRIDE = re.compile(r"(~|\+{0,2})([A-Za-z_][\w.@/-]*)(?:=(.*))?", re.DOTALL)
_KNOWN_ENTRIES = ("main_ppo", "main_ppo_v0", "main_dapo", "sft_trainer", "sft_trainer_ray", "fsdp_sft_trainer")
_KNOWN_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer", "dapo_trainer", "dapo_megatron_trainer", "sft_trainer_engine")
_NO_LAUNCHERS = ("pkill", "pgrep", "grep", "cp", "mv", "rm", "mkdir", "touch", "tee", "tail", "cat", "sed", "ls")
_LISTS = ("betas", "_files", "logger", "_modules", "_contents")  # by the end of their keys
_NAMES = ("trainer.project_name", "trainer.experiment_name")


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be read from the script."""

    why: str


@dataclass
class Setting:
    key: str  # as the script spells it
    value: Any


@dataclass
class Script:
    entry: str  # the last part of the module's name
    settings: list[Setting] = field(default_factory=list)
    config_name: str = ""
    torchrun: dict[str, Any] = field(default_factory=dict)  # its nnodes and nproc_per_node
    doubts: list[str] = field(default_factory=list)  # what could make the translation wrong
    remarks: list[str] = field(default_factory=list)


def read_script(path: Path, arguments: Sequence[str], environment: Mapping[str, str], number: int = 1) -> Script:
    """`number` picks one of several verl commands."""
    scope = Scope(str(path), arguments, environment)
    shell = Shell(scope, lambda command: _entry(command) is not None)
    text = _text(path)
    try:
        shell.read(text)
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}. Mend that, or put the verl command in a file alone.") from None
    except (RecursionError, IndexError):
        raise InputError(f"Cannot follow how {path} nests. Put the verl command in a file alone.") from None
    places = {command: _entry(command) for command in shell.commands}
    launches = {command: place for command, place in places.items() if place is not None}
    if not launches:
        raise InputError(
            f"{path} reaches no verl command, such as `python -m verl.trainer.main_ppo key=value`. If it calls another "
            "script, give that one. If it needs arguments or variables, give them as you would to run it."
        )
    if not 1 <= number <= len(launches):
        raise InputError(f"--command is {number}, and {path} has {len(launches)} verl command(s). Count from 1.")

    command, place = list(launches.items())[number - 1]
    module = command.words[place]
    other_job = _OTHER_JOB.search(".".join(re.split(r"[./]", module.removesuffix(".py"))[-2:]))
    if other_job:
        raise InputError(
            f"{path} starts {_shown(module)}, which is neither PPO, GRPO nor SFT. rlmega has no config for that job."
        )
    entry = _ENTRY.fullmatch(module)
    script = Script(entry[1] if entry else "", doubts=list(shell.doubts))
    if script.entry not in _KNOWN_ENTRIES or not re.search(r"verl|^recipe[./]dapo", module):
        script.doubts.append(f"{_shown(module)} is not verl's own trainer. Its code and its defaults are not read.")
    if len(launches) > 1:
        lines = ", ".join(str(launch.line) for launch in launches)
        script.doubts.append(
            f"The script has {len(launches)} verl commands (lines {lines}). This is number {number}; "
            "--command N, before the script's name, picks another."
        )
    if shell.commands[command]:
        script.doubts.append(f"line {command.line}: this command stands under {shell.commands[command]}.")
    for name, value in re.findall(r"--(nnodes|nproc.per.node)[= ](\S+)", " ".join(command.words[:place])):
        script.torchrun[name.replace("-", "_")] = int(value) if value.isdecimal() else Unknown(_why(value, scope))
    _read_arguments(script, command.words[place + 1 :], scope)
    _find_unpassed(script, arguments)
    _survey(script, shell, [other for other in shell.commands if other not in launches])
    files = re.findall(r"--runtime-env(?:-json)?", " ".join(command.words[:place]))
    if files:
        script.remarks.append(f"Ray's {files[0]} is not read.")
    if not arguments and re.search(r"\$\{?[@*]", text):
        script.remarks.append("The script passes on its own arguments, and none were given after its name.")
    return script


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:  # which also reads CRLF as LF
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > _LARGEST:
        raise InputError(f"{path} is over 1 MiB. Put the verl command in a file alone.")
    return text


def _entry(command: Command) -> int | None:
    """The place of the module or file that verl's arguments follow."""
    words = command.words
    if _is_stray(words[0]) or words[0] in _NO_LAUNCHERS:
        return None
    place = next((place for place, word in enumerate(words) if place and _ENTRY.fullmatch(word)), None)
    if place:
        return place
    if any(word.lstrip("+").startswith("actor_rollout_ref.") for word in words):  # a recipe's own entry point
        return next((at for at, word in enumerate(words) if at and (words[at - 1] == "-m" or word[-3:] == ".py")), None)
    return None


def _is_stray(word: str) -> bool:
    return re.match(r"\+*\w+\.[\w.]+=", word) is not None


def _shown(word: str) -> str:
    return GAP.sub("...", word)


def _why(word: str, scope: Scope) -> str:
    return f"it comes from {scope.why(word)}" if "\0" in word else f"{word} is not a number"


def _read_arguments(script: Script, words: Sequence[str], scope: Scope) -> None:
    # The second kind of split parts the keys that an open branch left in one word.
    left = [part for word in words for part in re.split(r"(?<=\0) (?=\+*\w+\.[\w.]+=)", word)]
    while left:
        word = left.pop(0)
        parts = _OVERRIDE.fullmatch(word)
        flag = re.fullmatch(r"(--config-name|-cn|--config-path|-cp|--config-dir|-cd)(?:=(.*))?", word, re.DOTALL)
        if flag:
            value = _shown(flag[2] or (left.pop(0) if left else ""))
            if flag[1] in ("--config-name", "-cn"):
                script.config_name = value.removesuffix(".yaml")
            if value.removesuffix(".yaml").removeprefix("./") not in (*_KNOWN_CONFIGS, "config"):
                script.doubts.append(f"{flag[1]} {value}: what that config sets is not read. Add it as arguments.")
        elif parts and parts[3] is not None and parts[1] != "~":
            script.settings += _flatten(parts[2], _value(script, parts[2], parts[3], scope))
        elif "\0" in word:
            script.doubts.append(f"An argument cannot be known: {_why(word, scope)}.")
        elif word.strip():
            script.doubts.append(f"The argument {word} is not key=value, and is left out.")


def _value(script: Script, key: str, text: str, scope: Scope) -> Any:
    if key in (*_NAMES, "trainer.default_local_dir"):  # these only name the run, often by the clock
        for gap in GAP.finditer(text):
            if key in _NAMES or re.match(r"(\$\(|`) *date\b", scope.why(gap[0])):
                text = text.replace(gap[0], "x")
                script.doubts.append(f"In {key}, x stands for {scope.why(gap[0])}.")
    if "\0" in text:
        return Unknown(_why(text, scope))
    try:
        (parsed,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:  # a path with characters that Hydra's grammar reserves is still a path
        return Unknown(f"Hydra cannot read {text}") if text.startswith(("[", "{", "'", '"')) else text
    if parsed.is_sweep_override():
        return Unknown(f"{text} is a sweep over several values")
    value = parsed.value()
    is_quoted_list = isinstance(value, str) and value != text and value.startswith("[") and key.endswith(_LISTS)
    return _value(script, key, str(value), scope) if is_quoted_list else value


def _flatten(key: str, value: Any) -> Iterator[Setting]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _flatten(f"{key}.{name}", item)
    else:
        yield Setting(key, value)


def _find_unpassed(script: Script, arguments: Sequence[str]) -> None:
    """Many scripts have no `$@`."""
    keys = [word.lstrip("+").partition("=")[0] for word in arguments if _is_stray(word)]
    lost = [key for key in keys if not any(f"{one.key}.".startswith(f"{key}.") for one in script.settings)]
    if lost:
        script.doubts.append(
            f"The script does not pass these of its arguments on to verl, so they are left out: {', '.join(lost)}."
        )


def _survey(script: Script, shell: Shell, others: Sequence[Command]) -> None:
    """Accounts for the rest of the script."""
    skipped = []
    for line, words in others:
        if _is_stray(next((word for word in words if GAP.sub("", word)), "")):  # which may follow an empty $EXTRA
            keys = ", ".join(_shown(word).partition("=")[0] for word in words)
            script.doubts.append(
                f"line {line}: a comment, or a missing or misplaced backslash, cuts these off from the command. "
                f"verl never saw them, and they are left out: {keys}."
            )
        elif words[0] in ("source", ".") and words[1:]:
            script.doubts.append(f"line {line}: {_shown(words[1])} is not read. Export the variables that it sets.")
        elif words[0] in ("cd", "pushd"):
            script.doubts.append(f"line {line}: the script changes folder, and relative paths are left as they are.")
        else:
            skipped.append(f"{_shown(words[0])} (line {line})")
    scope = shell.scope
    for what, names in (
        ("Taken from the environment", scope.inherited),
        ("Not set in the environment, so read as the script's default or as empty", scope.missing),
        ("The script exports these, and a config cannot", shell.exported),
        ("Its other commands were not run", dict.fromkeys(skipped)),
    ):
        if names:
            script.remarks.append(f"{what}: {', '.join(names)}.")
