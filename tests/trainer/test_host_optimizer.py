"""actor.offload_optimizer changes where Adam's state lies, and nothing that is learned or saved."""

import time
from unittest import mock

import pytest
import torch
from faults import patch
from plain import assert_trains_like_transformers
from ranks import run_job
from recipes import PPO, layout, tiny
from saving import assert_identical, copy_without, offload_as_on_a_gpu, replayed, saved_tensors
from tiny import uneven_steps

OFFLOAD = {"actor.offload_optimizer": True}


def in_slices_with_a_slow_disk():
    """The next step would change the state before the last one's is written."""
    from rlmega.megatron import host_optimizer
    from rlmega.runs import writer

    write = writer.write_shard
    apply = host_optimizer.HostOptimizer._apply

    def checked(optimizer):
        apply(optimizer)
        masters = [share.master for weight, share in optimizer.shares.items() if weight.dtype != share.master.dtype]
        assert not any(master.untyped_storage().nbytes() for master in masters)
        assert not any(share.adam.state for share in optimizer.shares.values())

    patch(host_optimizer, "SLICE", 1024)
    patch(host_optimizer.HostOptimizer, "_apply", checked)
    patch(writer, "write_shard", lambda *arguments: time.sleep(1) or write(*arguments))
    offload_as_on_a_gpu()


def test_three_steps_equal_transformers(tmp_path):
    settings = PPO | OFFLOAD | layout(ep=2) | {"critic.offload_optimizer": True, "actor.weight_decay": 1.0}
    settings["model.path"] = tiny(tmp_path, "qwen3_moe")
    assert_trains_like_transformers(tmp_path, uneven_steps(groups=3), settings, 2, in_slices_with_a_slow_disk)


@pytest.fixture(scope="module")
def on_the_device(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("device")
    settings = replayed(folder, llama, 3) | {"model.dtype": "bf16", "trainer.save_every": 1}
    settings["trainer.keep_checkpoints"] = 3
    run_job(folder / "run", settings, ranks=2)
    return folder / "run", settings


@pytest.mark.parametrize("resumes", [False, True])
def test_in_bf16_every_checkpoint_is_the_same_bit_for_bit(tmp_path, on_the_device, resumes):
    usual, settings = on_the_device
    run = copy_without(usual, tmp_path / "run", 2, 3) if resumes else tmp_path / "run"
    run_job(run, settings | OFFLOAD, ranks=2, before=in_slices_with_a_slow_disk)
    for step in (1, 2, 3):
        assert_identical(*(saved_tensors(folder / f"global_step_{step}/actor") for folder in (run, usual)))


def test_memory_stays_pinned_for_as_long_as_a_view_of_it_lives(monkeypatch):
    from rlmega.megatron.pinned import host_buffer

    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda code: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    views = host_buffer(4096, pinned=True).view(torch.float32).chunk(2)
    address = views[0].data_ptr()
    runtime.cudaHostUnregister.assert_not_called()
    del views
    runtime.cudaHostUnregister.assert_called_once_with(address)
