"""`rlmega verify` in bf16, on NCCL ranks that share one card. Run with -rP to see its lines."""

import functools
import os

import planted
import pytest
import torch
from faults import patch
from recipes import layout, tiny
from verifying import failed, live_settings, run_verify

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TIMEOUT = 200  # seconds for one job: ranks that disagree on a collective wait for ever
FAULTS = planted.skip_the_tp_reduction, planted.swap_two_tensors, planted.lose_a_moment_in_the_save
AFFECTED = {"gradient", "critic gradient", "sync", "engine", "resume"}


def share_one_card(faults):
    """NCCL refuses two ranks of one host on one GPU, so each rank poses as a host of its own, over loopback."""
    from rlmega.plan import launch
    from rlmega.trainer import job

    os.environ.update(NCCL_HOSTID=f"rank{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_NVLS_ENABLE="0")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    patch(job, "pick_device", lambda _: torch.device("cuda", 0))
    memory = launch.gpu_memory
    patch(launch, "gpu_memory", lambda _: memory(0))
    for fault in faults:
        fault()


@pytest.mark.parametrize(("faults", "lines"), [((), set()), (FAULTS, AFFECTED)])
def test_verify_fails_just_the_lines_of_the_planted_faults(tmp_path, faults, lines):
    settings = live_settings(tmp_path, tiny(tmp_path, "qwen3_moe")) | layout(tp=2, pp=2, ep=2, etp=1)
    settings |= {"model.dtype": "bf16", "algorithm.advantage": "gae"}
    checks = run_verify(tmp_path, settings, 4, functools.partial(share_one_card, faults), timeout=TIMEOUT)
    print((tmp_path / "report.json.terminal").read_text())
    assert failed(checks) == lines
    assert "skipped" not in {check["status"] for check in checks.values()}
