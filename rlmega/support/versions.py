"""The installed libraries against the ranges that rlmega declares. Imports none of them."""

import functools
import importlib.metadata
import importlib.util
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from rlmega.errors import InputError

EXTRAS = ("sglang", "ray", "wandb")
# With the wrong version of one of these, a run fails far from the cause, or trains wrongly.
_CRITICAL = ("torch", "megatron-core", "mbridge", "transformers")
_MODULES = {"megatron-core": "megatron", "hydra-core": "hydra"}


class Library(NamedTuple):
    requirement: Requirement
    optional: bool

    @property
    def name(self) -> str:
        return self.requirement.name

    def version(self) -> str | None:
        """None if it is absent, and empty if it is there without metadata, as a checkout on PYTHONPATH is."""
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return "" if importlib.util.find_spec(_MODULES.get(self.name, self.name.replace("-", "_"))) else None

    def accepts(self, version: str | None) -> bool:
        if not version:
            return version is not None
        try:
            # NVIDIA's containers call their torch 2.11.0a0, and a build from source has a .dev of its release.
            parsed = Version(version)
            return (parsed.base_version if parsed.is_prerelease else parsed) in self.requirement.specifier
        except InvalidVersion:
            return False

    def require(self, version: str | None, python: str) -> None:
        if not self.accepts(version):
            found = f"{version} is installed" if version else "it is not installed"
            raise InputError(
                f"rlmega needs {self.name}{self.requirement.specifier}, and {found}. Run: {self.fix(python)}\n"
                "`rlmega doctor` checks the rest."
            )

    def fix(self, python: str = sys.executable) -> str:
        return shlex.join([python, "-m", "pip", "install", f"{self.name}{self.requirement.specifier}"])


@functools.cache
def libraries() -> list[Library]:
    """None for a checkout that was never installed, which declares nothing."""
    lines = [line for found in importlib.metadata.distributions(name="rlmega") for line in found.requires or ()]
    found = []
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        required = not marker or marker.evaluate({"extra": ""})
        if required or (marker and any(marker.evaluate({"extra": name}) for name in EXTRAS)):
            found.append(Library(requirement, optional=not required))
    return list({library.name: library for library in found}.values())


def check_versions(also: Sequence[str] = ()) -> None:
    """`also` names the extras that this run needs, which are checked only if they are installed."""
    for library in libraries():
        if library.name not in (*_CRITICAL, *also):
            continue
        version = library.version()
        if version or not library.optional:
            library.require(version, sys.executable)


def check_version(name: str, version: str, python: str) -> None:
    """Of a library that another interpreter has."""
    for library in libraries():
        if library.name == name:
            library.require(version, python)
