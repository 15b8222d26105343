"""rlmega in a fresh environment, with only the dependencies that it declares."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def needed(requirements, extras=("",), found=None):
    """The installed distributions that these requirements come to, by name."""
    found = {} if found is None else found
    for requirement in map(Requirement, requirements):
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        applies = not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and key not in found:
            found[key] = importlib.metadata.distribution(requirement.name)
            needed(found[key].requires or [], ("", *requirement.extras), found)
    return found


def build_wheel(source, folder):
    """From whatever pip can install, such as a folder or a git URL."""
    run(sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", source, cwd=folder)
    return next(folder.glob("*.whl"))


def install(wheel, venv):
    """Returns the folder of its packages. The dependencies are links, which spares gigabytes of downloads."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    for distribution in needed(PROJECT["dependencies"]).values():
        for name in {line.partition("/")[0].partition(",")[0] for line in distribution.read_text("RECORD").split("\n")}:
            if name not in ("", "..", "__pycache__") and not (packages / name).is_symlink():
                (packages / name).symlink_to(distribution.locate_file(name))
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-index", "--no-compile", wheel)
    return packages
