"""A YAML file or a packaged recipe, its `defaults:` list and `key=value` overrides become one typed config."""

import contextlib
import functools
import json
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException

from rlmega.config.checks import check_config
from rlmega.config.evaluation import leave_out_training
from rlmega.config.limits import MOST_DEPTH, check_brackets, check_interpolation, check_nesting, within_limits
from rlmega.config.loop import Loop
from rlmega.config.paths import anchored
from rlmega.config.rl import GROUP_BASELINES, GROUP_SIZE
from rlmega.config.schema import Config, leaves
from rlmega.config.sft import SFT_DEFAULTS
from rlmega.errors import InputError, did_you_mean, first_line
from rlmega.support.secrets import HOLDERS, WITHHELD, is_secret, marked

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the recipes inside the package; a checkout holds them beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_DEFAULTS = {name: value for name, _, value in leaves(Config())}
_OPEN = tuple(f"{name}." for name, value in _DEFAULTS.items() if isinstance(value, dict))  # any key may follow
_GROUP_SIZE = "rollout.samples_per_prompt"
_TYPES = {name: spec.type for name, spec, _ in leaves(Config())}


def load_config(
    source: str | Path,
    overrides: Sequence[str] = (),
    trainer: str | None = "ppo",
    for_sft: str = "run `rlmega sft`",
    trains: bool = True,
) -> Config:
    """Raises InputError for anything that can be seen to be wrong from the config alone.

    `trainer` is ppo, sft, or None for a user's loop. `for_sft` is the advice when ppo is given SFT's keys.
    Without `trains`, the config is for a validation alone.
    """
    path = _find(str(source))
    with within_limits():
        settings: list[tuple[str, Any]] = list(SFT_DEFAULTS.items()) if trainer == "sft" else []
        settings += anchored(path, list(_flatten(_compose(path), "", str(path))))
        for override in overrides:
            name, value = _parse(override)
            settings += _flatten({name: value}, "", "the command line")
        chosen_size = dict(settings).get(_GROUP_SIZE) is not None
        config = _resolve([(name, value) for name, value in settings if name != _GROUP_SIZE or value is not None])
    if not chosen_size:
        grouped = trainer != "sft" and not config.replays and config.algorithm.advantage in GROUP_BASELINES
        config.rollout.samples_per_prompt = GROUP_SIZE if grouped and config.algorithm.loss != "none" else 1
    config.loop = Loop(built_in=trainer is not None, data="examples" if trainer == "sft" else "prompts")
    for section, name in ((config.data, "weights"), (config.teacher, "by_source")):  # YAML reads 2024 as a number
        setattr(section, name, {str(source): value for source, value in getattr(section, name).items()})
    if not trains:
        leave_out_training(config)
    check_config(config, for_sft)
    return config


def _resolve(settings: Sequence[tuple[str, Any]]) -> Config:
    typed = OmegaConf.structured(Config)
    for name, value in settings:
        if isinstance(_DEFAULTS.get(name), list) and isinstance(value, str | None):
            value = [value] if value else []
        if isinstance(_DEFAULTS.get(name), dict) and value is None:
            value = {}  # its lines are commented out
        try:
            OmegaConf.update(typed, name, value)
        except OmegaConfBaseException as error:
            if name.startswith(HOLDERS):  # the library's words would quote it too
                raise InputError(f"{name} cannot have that value. Check its type, and write a ${{ as \\${{.") from None
            raise InputError(f"{name} cannot be {value!r:.200}: {first_line(error):.200}.") from None
    try:
        config = cast(Config, OmegaConf.to_object(typed))
    except MissingMandatoryValue as error:
        why = ", as rlmega writes it in place of a secret" if str(error.full_key).startswith(HOLDERS) else ""
        raise InputError(
            f"{error.full_key} has no usable value: it is {WITHHELD}{why}. Give it, as in {error.full_key}=..."
        ) from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key} has no usable value: {first_line(error):.200}.") from None
    except RecursionError:
        raise InputError(f"The config's ${{...}} lead more than {MOST_DEPTH} levels deep. Write them out.") from None
    for name, _, value in leaves(config):
        check_nesting(name, value)
    _mark_secrets(config, cast(dict[str, Any], OmegaConf.to_container(typed)))
    return config


def _mark_secrets(config: Config, written: dict[str, Any]) -> None:
    for holder in HOLDERS * 2:  # twice, since a value may be built from a secret that comes after it
        *sections, leaf = holder.split(".")
        section = functools.reduce(getattr, sections, config)
        unresolved = functools.reduce(operator.getitem, sections, written)[leaf]
        setattr(section, leaf, marked(getattr(section, leaf), unresolved))


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    recipes = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    recipe = recipes.get(source.removesuffix(".yaml"))
    if recipe:
        return recipe
    raise InputError(
        f"No config file or recipe is called {source}.{did_you_mean(path.stem, recipes)} "
        f"The recipes are: {', '.join(recipes)}."
    )


def _compose(path: Path) -> Mapping[Any, Any]:
    """Resolves `defaults:` against the file's own folder first, then the packaged recipes."""
    try:
        node = OmegaConf.load(path)
        if not isinstance(node, DictConfig):
            raise InputError(f"{path} must hold sections such as `model:` and `data:`, not a list.")
        # Going through the store lets the file have any name; Hydra itself opens only *.yaml.
        ConfigStore.instance().store(name="rlmega_primary", node=node)
        with warnings.catch_warnings(), initialize_config_dir(str(path.resolve().parent), version_base="1.3"):
            warnings.simplefilter("ignore")  # about a missing `_self_`, which then comes last, as users expect
            composed = compose("rlmega_primary", [f"hydra.searchpath=['file://{RECIPES}']"])
    except RecursionError:
        raise InputError(f"The `defaults:` list of {path} leads back to itself. Rename the file.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except GrammarParseError as error:  # its own words would quote the value, which may be a secret
        raise InputError(f"{error.full_key} in {path} has a ${{ that cannot be read. For text, write \\${{.") from None
    except (HydraException, OmegaConfBaseException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error).replace('rlmega_primary', path.name)}") from None
    return cast(Mapping[Any, Any], OmegaConf.to_container(composed))


def _parse(override: str) -> tuple[str, Any]:
    name, equals, text = override.partition("=")
    name = name.lstrip("+")
    # A misspelled key may hold a secret too.
    private = name.startswith(HOLDERS) or is_secret(name.rpartition(".")[2], text)
    quoted = f"of {name!s:.200}" if private else f"{override!r:.200}"
    if not equals or override.startswith("~"):
        raise InputError(f"Cannot read the override {quoted}. Write it as key=value.")
    check_brackets(text, f"The override of {name:.80}", depth=name.count("."))
    check_interpolation(text, f"The override of {name:.80}")
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except HydraException:
        if isinstance(_DEFAULTS.get(name), str | list | None) and not text.startswith(("[", "{", "'", '"')):
            return name, text  # a path with characters that Hydra's grammar reserves
        with contextlib.suppress(ValueError):
            return name, json.loads(text)  # that grammar takes no quotes around a key
        raise InputError(f"Cannot read the override {quoted}. Check its brackets and quotes.") from None
    if parsed.is_sweep_override():
        raise InputError(f"The override {quoted} has several values. Write a list as key=[a,b].")
    name = parsed.key_or_group
    value = parsed.value()
    if _TYPES.get(name) in (str, str | None) and isinstance(value, int | float):
        return name, text  # a folder called 1.10 is not 1.1
    return name, value


def _flatten(node: Mapping[Any, Any], prefix: str, origin: str) -> Iterator[tuple[str, Any]]:
    for part, value in node.items():
        name = f"{prefix}{part}"
        if name in _DEFAULTS or name.startswith(_OPEN):
            yield name, value
        elif any(known.startswith(f"{name}.") for known in _DEFAULTS):
            if not isinstance(value, Mapping | None):
                raise InputError(f"{name} in {origin} is a section. Set the keys under it.")
            yield from _flatten(value or {}, f"{name}.", origin)
        elif isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{name}.", origin)  # fails at a leaf, whose full name gives a better hint
        else:
            hint = did_you_mean(name, _DEFAULTS) or " docs/keys.md lists the keys."
            raise InputError(f"Unknown key {name} in {origin}.{hint}")
