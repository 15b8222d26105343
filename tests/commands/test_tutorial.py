"""The commands of docs/tutorial.md, as they are written but for a small model, after an install from a git URL."""

import os
import re

from installed import ROOT, build_wheel, install, run
from tiny import read_jsonl


def git_url(folder):
    """Of a new repository that holds the working tree, so that changes count before they are committed."""
    git = ["git", f"--git-dir={folder}", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "--bare", folder)
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    run(*git, "--work-tree=.", "add", "--force", *(name for name in files if (ROOT / name).exists()), cwd=ROOT)
    run(*git, "--work-tree=.", "commit", "--no-gpg-sign", "--no-verify", "--message=Test", cwd=ROOT)
    return f"git+{folder.as_uri()}"


def test_the_tutorial_leads_from_a_file_to_a_model_that_answers(tmp_path, llama, monkeypatch):
    install(build_wheel(git_url(tmp_path / "rlmega.git"), tmp_path), tmp_path / "venv")
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    folder = tmp_path / "empty"
    folder.mkdir()

    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S))
    script, replaced = re.subn(r"HuggingFaceTB/\S+", str(llama), script)
    assert replaced == 1
    output = run("bash", "-ec", f"{script}type rlmega python", cwd=folder)
    for said in ("0.25", "step 12/12", "prompt     Is a tuna", "wrote report.html", "The model says: "):
        assert said in output
    assert output.count(str(tmp_path / "venv/bin")) == 2
    (evaluated,) = read_jsonl(folder / "outputs/animals-eval/metrics.jsonl")
    assert "val-core/animals/reward/pass@8" in evaluated
