"""What makes a run the same run, what it keeps, and what it never writes down."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
from faults import patch
from safetensors.torch import load_file, save_file
from saving import (
    SCORER,
    assert_identical,
    checkpoints,
    command,
    generated,
    hf_tensors,
    learned,
    merge,
    overrides,
    replayed,
    saved_tensors,
)
from tiny import prompt_rows, read_jsonl, write_jsonl, write_model

RELEASED = Path(__file__).parents[1] / "data/format_1_bf16"
ACCEPT = "trainer.accept_changes=true"
KEY = "first-key-4821"
TOKEN = "from-the-environment-77"
NEW_KEY = "second-key-9135"


def succeeds(*arguments, **options):
    outcome = command(*arguments, **options)
    assert outcome.code == 0, outcome.err
    return outcome.out + outcome.err


def refused(*arguments, **options):
    outcome = command(*arguments, **options)
    assert outcome.code == 2, outcome.out + outcome.err
    return outcome.err


def files_that_hold(folder, *texts):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


@pytest.fixture(scope="module")
def project(tmp_path_factory, llama):
    """A folder with a run of one step. All its paths are relative, and its scorer imports a neighbour."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("JUDGE", TOKEN)
        settings = generated(Path("."), shutil.copytree(llama, Path("model")))
        settings |= {"trainer.steps": 1, "trainer.save_every": 1, "algorithm.loss": "loss.py:loss"}
        settings["reward.kwargs"] = {"api_key": KEY, "judge": "${oc.env:JUDGE}", "strictness": 1}
        Path("loss.py").write_text("def loss(logprobs, old, advantages, config):\n    return -logprobs * advantages\n")
        Path("reward.py").write_text("from scoring_rules import score\n")
        Path("scoring_rules.py").write_text(SCORER)
        succeeds(*overrides(Path("run"), settings))
    return folder


@pytest.fixture
def train(project, tmp_path, monkeypatch):
    """The command that started the project's run, in a copy of the project."""
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.setenv("JUDGE", TOKEN)
    return ["ppo", "--config", "run.yaml"]


def test_secrets_are_written_nowhere_and_a_new_key_resumes(train, monkeypatch):
    assert not files_that_hold(Path("run"), KEY, TOKEN)
    monkeypatch.setenv("JUDGE", NEW_KEY)
    changed = [f"reward.kwargs.api_key={NEW_KEY}", "trainer.steps=2"]
    said = refused(*train, *changed, "reward.kwargs.strictness=2")
    assert "reward.kwargs.strictness was 1 and is 2" in said
    said += succeeds(*train, *changed) + succeeds("report", "run", "--output", "run/report.html")
    assert checkpoints(Path("run")) == ["1", "2"] and not files_that_hold(Path("run"), KEY, TOKEN, NEW_KEY)
    assert not any(secret in said for secret in (KEY, TOKEN, NEW_KEY))


def test_keys_that_the_first_release_wrote_out_are_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    monkeypatch.setenv("JUDGE", NEW_KEY)
    Path("reward.py").write_text(SCORER)
    for file in (Path("grpo/run.json"), Path("grpo/global_step_2/manifest.json")):
        content = json.loads(file.read_text())
        content.get("run", content)["config"]["reward.kwargs"] = {"api_key": KEY, "judge": TOKEN}
        file.write_text(json.dumps(content))
    train = ["ppo", "--config", "grpo/config.yaml", "reward.on_failure=drop"]
    said = refused(*train, "reward.kwargs.strictness=2")
    said += succeeds(*train, f"reward.kwargs.api_key={NEW_KEY}", "reward.kwargs.judge=${oc.env:JUDGE}")
    assert checkpoints(Path("grpo")) == ["2", "3"] and not files_that_hold(Path("grpo"), KEY, TOKEN, NEW_KEY)
    assert KEY not in said and TOKEN not in said


def test_a_change_needs_the_flag_once_and_takes_effect(train):
    lower = ["actor.lr=1e-4", "trainer.steps=2"]
    Path("run/run.json").unlink()
    said = refused(*train, *lower)
    assert "actor.lr was 0.001 and is 0.0001" in said and ACCEPT in said and "run.json" not in said
    assert "actor.lr was 0.001 and is 0.0001" in succeeds(*train, *lower, ACCEPT)
    own = ["ppo", "--config", "run/config.yaml", f"reward.kwargs.api_key={KEY}", "trainer.steps=3"]
    for change in ("actor.lr=1e-3", "reward.on_failure=drop", "reward.by_source.sums=scoring_rules.py:score"):
        assert change.partition("=")[0].removesuffix(".sums") in refused(*own, change)
    succeeds(*own)
    assert [row["actor/lr"] for row in read_jsonl(Path("run/metrics.jsonl"))[1:]] == pytest.approx([1e-3, 1e-4, 1e-4])


def test_no_flag_resumes_another_model_or_other_adapters(train, tmp_path):
    other = write_model(tmp_path / "other", tie_word_embeddings=True, initializer_range=0.05)
    before = Path("run/run.json").read_text()
    for change, named in ((f"model.path={other}", "the model (model.path)"), ("actor.lora.rank=2", "lora.rank was 0")):
        said = refused(*train, change, "trainer.steps=2", ACCEPT)
        assert named in said and "cannot change" in said and ACCEPT not in said
    assert Path("run/run.json").read_text() == before


def test_a_reference_with_one_other_weight_is_refused(tmp_path, llama):
    model = shutil.copytree(llama, tmp_path / "model")
    train = overrides(tmp_path / "run", replayed(tmp_path, model, 2) | {"algorithm.kl_loss_coef": 0.1})
    succeeds(*train, "trainer.steps=1")
    tensors = load_file(llama / "model.safetensors")
    tensors["model.norm.weight"][-1] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert "weights in model.path are not those" in refused(*train, ACCEPT)
    shutil.copy(llama / "model.safetensors", model)
    succeeds(*train, ranks=2)


def test_edited_plug_ins_are_said_and_moved_ones_and_unused_keys_bind_nothing(train):
    for name in ("scoring_rules.py", "loss.py"):
        Path(name).write_text(Path(name).read_text() + "# edited\n")
    said = succeeds(*train, "trainer.steps=2", "critic.lr=0.5", "actor.lora.alpha=3", "rollout.tools.max_turns=2")
    assert "reward.py (reward.function) was edited" in said and "loss.py (algorithm.loss) was edited" in said
    Path("reward.py").rename("moved.py")
    assert "edited" not in succeeds(*train, "trainer.steps=3", "reward.function=moved.py:score")


def test_a_new_kl_coefficient_replaces_the_adapted_one(tmp_path, llama):
    settings = replayed(tmp_path, llama, 2) | {"algorithm.kl_reward_coef": 0.05, "algorithm.kl_target": 0.01}
    train = overrides(tmp_path / "run", settings)
    succeeds(*train, "trainer.steps=1")
    succeeds(*train, "algorithm.kl_reward_coef=0.5", ACCEPT)
    manifest = json.loads((tmp_path / "run/global_step_2/manifest.json").read_text())
    assert manifest["kl_coef"] == pytest.approx(0.5, rel=0.01)


def test_a_runs_own_config_resumes_it_from_any_folder(train, tmp_path, monkeypatch):
    home = Path.cwd()
    monkeypatch.chdir(tmp_path)
    said = succeeds("ppo", "--config", "project/run/config.yaml", f"reward.kwargs.api_key={KEY}", "trainer.steps=2")
    assert checkpoints(home / "run") == ["1", "2"] and os.listdir(tmp_path) == ["project"] and "edited" not in said
    monkeypatch.chdir(home)
    said = succeeds(*train, "trainer.steps=3")
    assert [line.split()[1] for line in said.splitlines() if line.startswith("changed")] == ["trainer.steps"]

    shutil.copytree(RELEASED, tmp_path / "released")
    succeeds("sft", "--config", "../released/sft/config.yaml")
    assert checkpoints(tmp_path / "released/sft") == ["2", "3"]


def scored_by_step(folder, table):
    """A scorer for which the Nth validation of a source gives table[source][N]. None is an error."""
    (folder / "reward.py").write_text(
        "from pathlib import Path\n"
        "def score(data_source, solution_str, **_):\n"
        "    if data_source == 'sums':\n"
        "        return sum(map(ord, solution_str)) % 7 / 7\n"
        "    with Path(__file__).with_name(data_source).open('a') as calls:\n"
        "        seen = calls.tell()\n"
        "        calls.write('.')\n"
        f"    return float({table!r}[data_source][seen])\n"
    )


def metrics_are_read_only_at_the_start(run):
    read = Path.read_bytes

    def guarded(path):
        assert not (path.name == "metrics.jsonl" and (run / "global_step_1").exists()), "read again in a step"
        return read(path)

    patch(Path, "read_bytes", guarded)


def test_a_save_does_not_read_the_metrics_again(tmp_path, llama):
    run = tmp_path / "run"
    train = overrides(run, replayed(tmp_path, llama, 2) | {"trainer.save_every": 1})
    succeeds(*train, before=functools.partial(metrics_are_read_only_at_the_start, run))
    assert checkpoints(run) == ["1", "2"]


@pytest.mark.parametrize("failures", [{}, {"reward.on_failure": "drop"}], ids=["lowest", "drop"])
def test_the_best_is_chosen_over_the_same_sources(tmp_path, llama, failures):
    run = tmp_path / "run"
    settings = generated(tmp_path, llama)
    scored_by_step(tmp_path, {"easy": [0, 0.9, 0.7, 0.1, 0.1, 0.8], "hard": [0, 0.4, None, 0.1, 0.1]})
    write_jsonl(tmp_path / "val.jsonl", prompt_rows(1, "easy") + prompt_rows(1, "hard"))
    settings |= {"trainer.save_every": 1, "trainer.validate_every": 1, "trainer.keep_checkpoints": 2}
    train = overrides(run, settings | failures)
    succeeds(*train, "trainer.steps=4")
    assert checkpoints(run) == ["1", "3", "4"]

    write_jsonl(tmp_path / "val.jsonl", prompt_rows(1, "easy"))  # 0.8 here is not above 0.9 and 0.4 there
    succeeds(*train, "trainer.steps=5")
    assert checkpoints(run) == ["1", "4", "5"]


def test_the_last_healthy_checkpoint_outlives_a_ruin_and_its_resumes(tmp_path, llama):
    run = tmp_path / "run"
    settings = replayed(tmp_path, llama, 9)
    train = overrides(run, settings | {"trainer.save_every": 1, "trainer.keep_checkpoints": 1})
    succeeds(*train, "trainer.steps=2")
    healthy = saved_tensors(run / "global_step_2/actor")
    for flags in ([ACCEPT], []):
        assert command(*train, "actor.lr=1e20", *flags).code == 1
        assert checkpoints(run)[-1] == "2"
        assert_identical(saved_tensors(run / "global_step_2/actor"), healthy)
    assert f"resuming from {run}/global_step_2" in succeeds(*train, "trainer.steps=3")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_run_outlives_the_checkpoint_that_it_started_from(tmp_path, llama, lora):
    """The full run names A's folder, which moves on. The LoRA run names a step of A, which is pruned."""
    a = tmp_path / "a"
    b = tmp_path / "b"
    whole = tmp_path / "whole"
    settings = replayed(tmp_path, llama, 4) | {"algorithm.advantage": "gae", "trainer.save_every": 1}
    first = overrides(a, settings | {"trainer.keep_checkpoints": 1})
    succeeds(*first, "trainer.steps=1")
    origin = a / "global_step_1" if lora else a
    settings |= {"model.path": origin, "critic.path": origin, "algorithm.kl_loss_coef": 0.1, "trainer.steps": 2}
    settings |= {"actor.lora.rank": 2 * lora}
    succeeds(*overrides(whole, settings))
    expected = hf_tensors(merge(whole, tmp_path / "expected"))
    succeeds(*overrides(b, settings), "trainer.steps=1")

    succeeds(*first)
    assert "1" not in checkpoints(a)
    succeeds(*overrides(b, settings))
    assert learned(read_jsonl(b / "metrics.jsonl")) == learned(read_jsonl(whole / "metrics.jsonl"))
    shutil.rmtree(a)
    assert_identical(hf_tensors(merge(b.rename(tmp_path / "moved"), tmp_path / "merged")), expected)


def hub_is(cache):
    from huggingface_hub import constants

    patch(constants, "HF_HUB_CACHE", str(cache))
    patch(constants, "HF_HUB_OFFLINE", True)


def test_a_hub_model_keeps_its_revision(tmp_path, llama):
    repository = tmp_path / "hub/models--acme--tiny"
    run = tmp_path / "run"
    shutil.copytree(llama, repository / "snapshots" / ("a" * 40))
    write_model(repository / "snapshots" / ("b" * 40), tie_word_embeddings=True, initializer_range=0.05)
    (repository / "refs").mkdir()
    train = overrides(run, replayed(tmp_path, "acme/tiny", 2) | {"actor.lora.rank": 2})
    for steps, commit in ((1, "a"), (2, "b")):
        (repository / "refs/main").write_text(commit * 40)
        succeeds(*train, f"trainer.steps={steps}", before=functools.partial(hub_is, tmp_path / "hub"))
    assert checkpoints(run) == ["1", "2"] and "a" * 40 in (run / "run.json").read_text()


def test_a_flipped_bit_leaves_the_run_as_it_was(tmp_path, llama):
    run = tmp_path / "run"
    train = overrides(run, replayed(tmp_path, llama, 3) | {"trainer.save_every": 1})
    succeeds(*train, "trainer.steps=2")
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "actor/lr": 1}\n')
    shard = run / "global_step_2/actor/dist_ckpt/__0_0.distcp"
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    kept = [*(run / "global_step_1").rglob("*.*"), run / "metrics.jsonl", run / "run.json", run / "config.yaml"]
    before = [file.read_bytes() for file in kept]
    said = refused(*train)
    assert str(shard) in said and "resume from step 1" in said and [file.read_bytes() for file in kept] == before


def test_the_report_prints_names_as_text(tmp_path):
    run = write_jsonl(tmp_path / "run/metrics.jsonl", [{"step": 1, "reward/\x1b[2J\nx/mean": None}]).parent
    said = succeeds("report", run, "--output", tmp_path / "\x1b]0;title\x07.html")
    assert "reward/\\x1b[2J\\nx/mean" in said and "\x1b" not in said and "\x07" not in said
