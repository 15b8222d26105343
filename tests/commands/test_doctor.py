"""`rlmega doctor`, and the check of versions at launch, in installations that the tests break."""

import os
import re
import resource
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from rlmega.commands.doctor import examine, host
from rlmega.commands.main import main
from rlmega.support.versions import libraries


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a module, or a version's record, ahead of the real one, here and in child processes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))

    def install(name, version=None, code=None):
        if version:
            record = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        if code is not None:
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
            (tmp_path / name / "__init__.py").write_text(code)

    return install


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code, re.sub(" +", " ", "".join(capsys.readouterr()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it names a CPU's choices")
def test_a_sound_installation_passes_and_says_what_runs(install, capsys):
    install("sglang", code="__version__ = '0.5.15.post1'")
    install("sglang/srt/entrypoints/http_server", code="")
    code, text = command(capsys, "doctor", "--config", "quickstart", "rollout.backend=sglang", "model.dtype=bf16")
    assert code == 0, text
    for line in (
        "log-probs torch, in bfloat16",
        "layers torch",
        "optimizer torch's AdamW",
        "rollouts SGLang 0.5.15.post1",
    ):
        assert f"ok {line}\n" in text
    assert "ok weight sync" in text


@pytest.mark.parametrize(
    "code, said",
    [
        ("raise OSError('libcudnn.so.9 is missing')", "OSError: libcudnn.so.9 is missing"),
        ("import os; os.kill(os.getpid(), 9)", "the process that tried it was killed by SIGKILL"),
        ("import time; time.sleep(60)", "the process that tried it hung"),
    ],
)
def test_a_broken_torch_is_named_and_the_rest_is_still_checked(install, capsys, monkeypatch, code, said):
    monkeypatch.setattr(examine, "PATIENCE_S", 1 if "sleep" in code else 600)
    install("torch", code=code)
    install("megatron-core", "0.12.0")
    install("apex", code="")
    exit_code, text = command(capsys, "doctor")
    assert exit_code == 1 and said in text and "ok open files" in text
    assert re.search(r"PROBLEM megatron-core 0.12.0.*\n Fix: .* -m pip install 'megatron-core<0.17,>=0.16.1'", text)
    assert re.search(r"WARNING apex .*\n Fix: .* -m pip uninstall apex", text)


def test_an_sft_config_is_checked_without_an_engine(capsys):
    code, text = command(capsys, "doctor", "--config", "sums_sft", "--trainer", "sft")
    assert code == 0 and "ok optimizer" in text and "rollouts" not in text


def test_sglangs_compilers_are_looked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    assert [finding.level for finding in host.compilers()] == ["warning", "warning"]
    (tmp_path / "bin").mkdir()
    for name in ("bin/nvcc", "c++"):
        (tmp_path / name).touch(0o755)
    assert [finding.level for finding in host.compilers()] == ["ok", "ok"]


def test_nvidias_apex_is_told_from_pypis(install):
    install("apex", code="")
    install("apex/optimizers", code="")
    assert [finding.level for finding in host.apex()] == ["ok"]


@pytest.mark.parametrize("gpus, connections, levels", [(0, 0, "ok ok ok"), (8, 2048, "problem problem warning")])
def test_limits_count_only_where_they_matter(tmp_path, monkeypatch, gpus, connections, levels):
    (tmp_path / "mlx5_0").touch()
    monkeypatch.setattr(host, "INFINIBAND", tmp_path)
    monkeypatch.setattr(host, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    findings = list(host.limits(gpus, connections, 0))
    assert [finding.level for finding in findings] == levels.split()
    assert all(finding.fix for finding in findings if finding.level != "ok")


@pytest.mark.parametrize(
    "name, version",
    [
        ("megatron-core", "0.21.0"),
        ("transformers", "4.57.1"),
        ("transformers", "5.27.0"),
        ("torch", "2.16.0"),
        ("sglang", "0.4.9"),
        ("sglang", "0.5.23"),
    ],
)
def test_a_wrong_version_at_launch_names_the_fix(install, capsys, name, version):
    install(name, version)
    code, text = command(capsys, "ppo", "--config", "quickstart", "rollout.backend=sglang")
    assert code == 2 and f"{version} is installed. Run: {sys.executable} -m pip install " in text
    assert name + str(next(library for library in libraries() if library.name == name).requirement.specifier) in text


def test_builds_of_a_release_count_as_that_release():
    (library,) = (library for library in libraries() if library.name == "torch")
    versions = "2.11.0a0+git1a2b.nv26", "2.13.0+cpu", "2.10.1", "2.10.0a0", "odd", None
    assert list(map(library.accepts, versions)) == [True, True, False, False, False, False]
