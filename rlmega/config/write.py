"""A config as others may see it: in a run's folder, in a checkpoint and in a tracker."""

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from rlmega.config.schema import Config, leaves
from rlmega.support.secrets import HOLDERS, Secret, comparable, masked


def public_settings(config: Config) -> dict[str, Any]:
    """Nested, as in a file, and without secrets."""
    return _without_secrets(asdict(config))


def comparable_settings(config: Config) -> dict[str, Any]:
    """By their dotted names. All secrets are alike there, so that a new key is no other setting."""
    return {name: comparable(value) if name in HOLDERS else value for name, _, value in leaves(config)}


def config_yaml(config: Config) -> str:
    """Loading it gives the same config, once any secret that was typed in is given again."""
    settings = _without_secrets(_each_text(asdict(config), _escape))
    return OmegaConf.to_yaml(settings)  # it quotes a text such as 1e-5, which only its own loader takes for a number


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    del settings["loop"]
    for holder in HOLDERS:
        *sections, leaf = holder.split(".")
        section = functools.reduce(operator.getitem, sections, settings)
        section[leaf] = masked(section[leaf])
    return settings


def _escape(text: str) -> str:
    """A `${` in a resolved value is only text."""
    return text if isinstance(text, Secret) else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
