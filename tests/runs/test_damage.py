"""A flipped bit in a checkpoint is refused by the file's name, or changes nothing."""

import io
import os
import pickle
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from faults import patch
from saving import command, copy_without, overrides, replayed, saved_tensors

from rlmega.errors import InputError
from rlmega.models.checkpoint import shards as checkpoint

RELEASED = Path(__file__).parents[1] / "data/format_1_bf16"
NORM = "decoder.final_layernorm.weight"


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def place_of(model, key):
    """The shard that holds the tensor's first piece, and that piece's span."""
    index = pickle.loads((model / "dist_ckpt/.metadata").read_bytes())
    place = next(place for name, place in index.storage_data.items() if name.fqn == key)
    return model / "dist_ckpt" / place.relative_path, slice(place.offset, place.offset + place.length)


def flip_payload(model, key):
    """Changes the lowest bit of one number."""
    shard, span = place_of(model, key)
    content = shard.read_bytes()
    payload = torch.load(io.BytesIO(content[span])).flatten().view(torch.uint8).numpy().tobytes()
    shard.write_bytes(flipped(content, 8 * content.index(payload, span.start, span.stop)))
    return shard


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(outcome, *words):
    assert outcome.code and "Traceback" not in outcome.err, outcome
    assert all(str(word) in outcome.err for word in words), outcome.err


@pytest.fixture(scope="module")
def saved(tmp_path_factory, llama):
    """A run that has saved steps 1 and 2 of 3."""
    folder = tmp_path_factory.mktemp("damage")
    settings = replayed(folder, llama, 3) | {"trainer.save_every": 1, "trainer.keep_checkpoints": 2}
    outcome = command(*overrides(folder / "run", settings | {"trainer.steps": 2}))
    assert outcome.code == 0, outcome.err
    return folder / "run", settings


def test_a_damaged_moment_stops_the_resume_and_the_checkpoint_before_it_resumes(tmp_path, saved):
    run = copy_without(saved[0], tmp_path / "run")
    settings = saved[1]
    shard = flip_payload(run / "global_step_2/actor", f"optimizer.state.exp_avg.{NORM}")
    before = contents(run / "global_step_1")
    outcome = command(*overrides(run, settings), ranks=2)
    assert_refused(outcome, shard, f"move {run / 'global_step_2'} away to resume from step 1")
    assert contents(run / "global_step_1") == before and not (run / "global_step_3").exists()
    (run / "global_step_2").rename(tmp_path / "damaged")
    outcome = command(*overrides(run, settings))
    assert outcome.code == 0 and (run / "global_step_3").exists(), outcome.err


def test_a_damaged_weight_neither_merges_nor_starts_a_run(tmp_path, saved, llama):
    actor = shutil.copytree(saved[0] / "global_step_2/actor", tmp_path / "actor")
    shard = flip_payload(actor, NORM)
    assert_refused(command("merger", "merge", "--local_dir", actor, "--target_dir", tmp_path / "merged"), shard)
    assert os.listdir(tmp_path) == ["actor"]
    assert_refused(command("merger", "test", "--local_dir", actor, "--test_hf_dir", llama), shard)
    assert_refused(command(*overrides(tmp_path / "run", saved[1] | {"model.path": actor})), shard)


def test_earlier_checkpoints_are_verified_too(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    actor = Path("lora/global_step_2/actor")
    shard = flip_payload(actor, min(saved_tensors(actor)))
    assert_refused(command("merger", "merge", "--local_dir", "lora", "--target_dir", "peft", "--lora_adapter"), shard)

    index = Path("sft/global_step_2/actor/dist_ckpt/.metadata")
    content = index.read_bytes()  # with its key misspelt, a master weight would pass for one that was not saved
    index.write_bytes(flipped(content, 8 * content.index(f"param.{NORM}".encode())))
    assert_refused(command("sft", "--config", "sft/config.yaml"), index)


def read_or_refusal(model, keys):
    try:
        reader = checkpoint.Reader(model / "dist_ckpt")
        return {key: reader.read(key) for key in keys or reader.shapes}
    except InputError as error:
        return str(error)


def assert_flips_are_refused_or_harmless(model, file, bits, keys=None):
    whole = saved_tensors(model)
    content = file.read_bytes()
    for bit in bits:
        file.write_bytes(flipped(content, bit))
        found = read_or_refusal(model, keys)
        if isinstance(found, str):
            assert file.name in found, bit
        else:
            torch.testing.assert_close(found, {key: whole[key] for key in keys or whole}, rtol=0, atol=0)


def test_any_bit_of_an_archive(tmp_path):
    model = shutil.copytree(RELEASED / "lora/global_step_2/actor", tmp_path / "actor")
    tensor = torch.arange(6.0).view(2, 3).bfloat16()
    records = checkpoint.write_shard(model / "dist_ckpt", 0, [checkpoint.Piece.whole("key", (2, 3), (), tensor)])
    checkpoint.write_index(model / "dist_ckpt", records)
    shard, span = place_of(model, "key")
    assert_flips_are_refused_or_harmless(model, shard, range(8 * span.stop))


@pytest.mark.parametrize("origin", ["grpo", "lora", "sft", "today"])
def test_any_bit_of_an_index(tmp_path, saved, origin):
    run = saved[0] if origin == "today" else RELEASED / origin
    model = shutil.copytree(run / "global_step_2/actor", tmp_path / "actor")
    index = model / "dist_ckpt/.metadata"
    bits = random.Random(0).sample(range(8 * index.stat().st_size), 600)
    assert_flips_are_refused_or_harmless(model, index, bits)


def log_reads(log):
    read_archive = checkpoint.read_archive

    def logged(path, offset, length):
        with log.open("a") as file:
            print(os.getpid(), path, offset, file=file)
        return read_archive(path, offset, length)

    patch(checkpoint, "read_archive", logged)


def test_no_piece_is_read_twice(tmp_path, saved):
    """Three ranks cut the optimizer's state in the middle of rows, and LoRA takes its base a projection at a time."""
    run = copy_without(saved[0], tmp_path / "run")
    settings = saved[1]
    lora = settings | {"model.path": run, "actor.lora.rank": 2, "trainer.steps": 1}
    merge = "merger", "merge", "--local_dir", tmp_path / "lora", "--target_dir", tmp_path / "merged"
    for arguments, ranks in ((overrides(run, settings), 3), (overrides(tmp_path / "lora", lora), 1), (merge, 1)):
        outcome = command(*arguments, ranks=ranks, before=partial(log_reads, tmp_path / "reads"))
        assert outcome.code == 0, outcome.err
    reads = (tmp_path / "reads").read_text().splitlines()
    assert len(reads) == len(set(reads)) > 100


def test_a_flipped_bit_in_the_manifests_state_is_refused(tmp_path, saved):
    run = copy_without(saved[0], tmp_path / "run")
    manifest = run / "global_step_2/manifest.json"
    content = manifest.read_bytes()
    count = content.index(b'"actor": 2') + len('"actor": ')  # Adam's steps
    manifest.write_bytes(flipped(content, 8 * count))
    assert_refused(command(*overrides(run, saved[1])), manifest, "resume from step 1")
