"""rlmega as it is installed: the wheel, what its commands import, and the pins of the GPU image."""

import argparse
import importlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from installed import PROJECT, ROOT, build_wheel, install, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from tiny import read_jsonl

from rlmega.commands.main import COMMANDS

EXTRAS = [line for extra in ("sglang", "ray", "wandb") for line in PROJECT["optional-dependencies"][extra]]
# Quick to import. torch and transformers take seconds, and numpy, pyarrow and the hub's client add up.
FOR_HELP = {"rlmega", "psutil"}
FOR_CONFIGS = FOR_HELP | {"hydra", "omegaconf", "antlr4", "attr", "yaml", "packaging", "typing_extensions"}
LIST_IMPORTS = """
import atexit, sys
before = set(sys.modules)
loaded = lambda: {name for name, module in sys.modules.items() if getattr(module, "__file__", None)} - before
atexit.register(lambda: print("imported", *{name.partition(".")[0] for name in loaded()}))
import rlmega.__main__
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the files that a Docker build is given."""
    source = tmp_path_factory.mktemp("source")
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    return build_wheel(".", source)


def test_the_wheel_holds_the_package_the_recipes_and_the_licence(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    files = {path for path in (ROOT / "rlmega").rglob("*.*") if "__pycache__" not in path.parts and path.name[0] != "."}
    expected = {str(path.relative_to(ROOT)) for path in files}
    expected |= {f"rlmega/configs/{path.name}" for path in (ROOT / "configs").iterdir()}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_the_installed_wheel_trains_and_reports_with_only_its_declared_dependencies(wheel, llama, tmp_path):
    venv = tmp_path / "venv"
    folder = tmp_path / "elsewhere"
    packages = install(wheel, venv)
    folder.mkdir()
    where = "import importlib.util, rlmega; print(rlmega.__path__[0], importlib.util.find_spec('pytest'))"
    assert run(venv / "bin/python", "-c", where, cwd=folder) == f"{packages / 'rlmega'} None\n"
    small = [f"model.path={llama}", "data.max_prompt_tokens=256", "trainer.steps=1", "rollout.dump=true"]
    assert "step 1/1" in run(venv / "bin/rlmega", "ppo", "--config", "quickstart", *small, cwd=folder)
    assert [row["step"] for row in read_jsonl(folder / "outputs/quickstart/metrics.jsonl")] == [0, 1]
    run(venv / "bin/rlmega", "report", "outputs/quickstart", cwd=folder)
    page = (folder / "report.html").read_text()
    assert "64 scored" in page and "&lt;|end|&gt;assistant:" in page


def commands(parser=None, words=()):
    """Every command and subcommand, with its parser."""
    if parser is None:
        parser = argparse.ArgumentParser()
        top = parser.add_subparsers()
        for module in COMMANDS:
            importlib.import_module(f"rlmega.commands.{module}").register(top)
    yield pytest.param(words, parser, id=" ".join(("rlmega", *words)))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from commands(child, (*words, name))


def imports(*arguments):
    """The exit code, the error output, and the packages that were imported from outside the standard library."""
    command = [sys.executable, "-c", LIST_IMPORTS, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    names = set(result.stdout.rpartition("imported")[2].split()) - sys.stdlib_module_names
    assert "rlmega" in names
    return result.returncode, result.stderr, {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize(("words", "parser"), list(commands()))
def test_help_and_config_errors_import_nothing_slow(words, parser, tmp_path):
    code, _, names = imports(*words, "--help")
    assert code == 0 and names <= FOR_HELP, "import these inside the function that runs the command"
    if "--config" in parser._option_string_actions:
        file = tmp_path / "bad.yaml"
        file.write_text("defaults: [quickstart]\nactor: {learning_rate: 1}\n")
        others = [
            [*action.option_strings[:1], next(iter(action.choices or ["1"]))]
            for action in parser._actions
            if action.required and action.dest not in ("config", "overrides")
        ]
        code, error, names = imports(*words, *(word for other in others for word in other), "--config", file)
        assert code == 2 and "Unknown key actor.learning_rate" in error
        assert names <= FOR_CONFIGS, "import these after the config is read"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.tp=3", "try parallel.tp=2"),
        ("algorithm.loss=gpso", "Did you mean gspo?"),
        ("data.val_files=gone.csv", "gone.csv does not exist"),
    ],
)
def test_a_bad_layout_algorithm_or_path_is_refused_before_any_rank_starts(override, message):
    code, error, names = imports("ppo", "--config", "quickstart", "--nproc", 2, override)
    assert code == 2 and message in error and names <= FOR_CONFIGS
    assert imports("ppo", "--config", "quickstart", override)[2] <= FOR_CONFIGS


def test_no_range_reaches_past_the_series_that_the_tests_run():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, PROJECT["dependencies"] + EXTRAS):
        tested = Version(pins[canonicalize_name(requirement.name)])
        assert tested in requirement.specifier
        assert f"{tested.major}.{tested.minor + 1}" not in requirement.specifier, requirement
    assert "0.5.16" not in Requirement(PROJECT["optional-dependencies"]["sglang"][0]).specifier  # its series are these


def test_the_demo_and_the_readmes_commands_use_the_launcher_that_stays_on_loopback():
    demo = run("make", "--dry-run", "--old-file=setup", "demo", cwd=ROOT)
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    assert "rlmega ppo" in demo and "rlmega ppo" in commands and "torchrun" not in demo + commands


def test_the_gpu_lock_satisfies_the_project_and_matches_the_dockerfile():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)$", (ROOT / "requirements-gpu.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, PROJECT["dependencies"] + EXTRAS):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin and pin in requirement.specifier, f"{requirement} is not in the lock. Run scripts/lock_gpu.sh."
    assert f"transformer-engine-torch=={pins['transformer-engine']}\n" in (ROOT / "Dockerfile").read_text()
    assert "apex" not in pins
