"""A job whose ranks disagree, or that could not save, is refused before its first step."""

import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from faults import patch
from safetensors.torch import load_file, save_file
from saving import checkpoints, command, generated, overrides, replayed
from tiny import prompt_rows, write_jsonl, write_model

MIB = 2**20


def enter_own_node(folder):
    os.chdir(folder / f"node{os.environ['RANK']}")


@pytest.fixture
def nodes(tmp_path, llama, monkeypatch):
    """Two working folders with the same files, as on two nodes, and a function that runs a rank in each."""
    (tmp_path / "node0").mkdir()
    monkeypatch.chdir(tmp_path / "node0")
    settings = generated(Path("."), shutil.copytree(llama, Path("model")))
    overrides(Path("job"), settings | {"trainer.output_dir": tmp_path / "run", "trainer.steps": 1})
    monkeypatch.chdir(shutil.copytree(tmp_path / "node0", tmp_path / "node1"))  # a test then edits this one
    enter = functools.partial(enter_own_node, tmp_path)
    return functools.partial(command, "ppo", "--config", "job.yaml", ranks=2, before=enter)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def assert_refused(outcome, run, *words):
    assert outcome.code == 2, outcome.out + outcome.err
    assert all(word in outcome.err for word in words), outcome.err
    assert not (run / "metrics.jsonl").exists()


def test_nodes_may_keep_equal_copies_where_they_like(nodes, tmp_path):
    Path("model").rename("weights")
    Path("reward.py").rename("scorer.py")
    edit("job.yaml", '"model"', '"weights"')
    edit("job.yaml", "reward.py", "scorer.py")
    outcome = nodes()
    assert outcome.code == 0 and checkpoints(tmp_path / "run") == ["1"], outcome.err


def test_another_setting_on_one_node_is_refused(nodes, tmp_path):
    edit("job.yaml", '"actor.lr": 0.001', '"actor.lr": 0.1')
    assert_refused(nodes(), tmp_path / "run", "actor.lr is 0.001 on rank 0, and 0.1 on rank 1")


def test_other_data_or_code_on_one_node_is_refused(nodes, tmp_path):
    edit("train.jsonl", "What is 3", "What is 4")
    write_jsonl(Path("val.jsonl"), prompt_rows(3))
    edit("reward.py", "% 7", "% 5")
    edit("model/generation_config.json", '"eos_token_id": 1', '"eos_token_id": 2')
    keys = "data.train_files", "data.val_files", "reward.function", "generation config of model.path"
    assert_refused(nodes(), tmp_path / "run", *keys, "between rank 0 and rank 1")


def test_one_other_weight_on_one_node_is_refused(nodes, tmp_path):
    before = os.stat("model/model.safetensors")
    tensors = load_file("model/model.safetensors")
    tensors["model.norm.weight"][-1] += 1
    save_file(tensors, "edited", {"format": "pt"})
    os.replace("edited", "model/model.safetensors")
    os.utime("model/model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_refused(nodes(), tmp_path / "run", "weights (model.path) differs between rank 0 and rank 1")


def test_a_folder_that_is_not_shared_is_refused_if_the_run_saves(nodes):
    assert_refused(nodes("trainer.output_dir=own"), Path("../node0/own"), "trainer.output_dir is not shared", "rank 1")
    outcome = nodes("trainer.output_dir=own", "trainer.save_every=null")
    assert outcome.code == 0, outcome.err


def disk_has(free):
    usage = shutil.disk_usage("/")._replace(free=free)
    patch(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize(
    "extra",
    [{"algorithm.advantage": "gae", "model.dtype": "bf16", "trainer.save_hf": True}, {}],
    ids=["ppo-bf16-hf", "grpo-fp32"],
)
def test_the_disk_must_hold_what_is_kept_and_one_more(tmp_path, extra):
    model = write_model(tmp_path / "model", vocab_size=8192, tie_word_embeddings=False)
    settings = replayed(tmp_path, model, 5) | extra | {"trainer.save_every": 1}
    assert command(*overrides(tmp_path / "one", settings), "trainer.steps=1").code == 0
    size = sum(file.stat().st_size for file in (tmp_path / "one/global_step_1").rglob("*"))

    def run(name, room, *more):
        free = functools.partial(disk_has, int(room * size))
        return command(*overrides(tmp_path / name, settings), *more, before=free)

    assert_refused(run("run", 2.8), tmp_path / "run", "Too little disk", "3 will be there at once")
    assert run("run", 2, "trainer.steps=2").code == 0
    assert "Too little disk" in run("run", 0.9).err
    assert run("run", 1, "trainer.steps=3").code == 0
    assert run("unsaved", 0, "trainer.save_every=null", "trainer.steps=1").code == 0


def cgroups_are(folder):
    """/proc/self/cgroup and /sys/fs/cgroup as files of the test's, a process of 100 MiB, and no swap."""
    import psutil

    from rlmega.trainer import room

    memory = psutil.Process().memory_info()._replace(rss=100 * MIB, shared=0)
    patch(psutil.Process, "memory_info", lambda _: memory)
    patch(psutil, "swap_memory", lambda: mock.Mock(total=0))
    patch(room, "_OWN_CGROUPS", folder / "own")
    patch(room, "_CGROUPS", folder)


@pytest.mark.parametrize(
    ("own", "file", "ranks"),
    [("0::/job/task", "job/memory.max", 2), ("5:cpu:/\n4:memory:/docker/abc", "memory/memory.limit_in_bytes", 1)],
    ids=["v2-parent", "v1-container"],
)
def test_the_cgroup_must_hold_the_snapshot(tmp_path, llama, own, file, ranks):
    groups = tmp_path / "cgroup"
    for name, text in (("own", own), ("job/task/memory.max", "max"), (file, "")):
        (groups / name).parent.mkdir(parents=True, exist_ok=True)
        (groups / name).write_text(text)
    weights = sum(tensor.nbytes for tensor in load_file(llama / "model.safetensors").values())
    # Each rank has weights and gradients, and they share Adam's two moments. A snapshot is weights and moments.
    training = ranks * (100 * MIB + 2 * weights) + 2 * weights

    def run(name, spare, *more):
        (groups / file).write_text(f"{training + int(spare * weights)}\n")
        train = overrides(tmp_path / name, replayed(tmp_path, llama, 1))
        return command(*train, *more, ranks=ranks, before=functools.partial(cgroups_are, groups))

    assert_refused(run("run", 2.5), tmp_path / "run", "Too little host memory", file)
    assert run("run", 3.5).code == 0
    assert run("unsaved", 2.5, "trainer.save_every=null").code == 0
