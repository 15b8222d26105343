"""Makes SGLang fork its processes, each of which would otherwise take ten seconds to import what its parent has."""

import multiprocessing
import multiprocessing.process
import os
import runpy
import sys

# SGLang's Qwen processor imports Qwen3.5, which looks up compiled kernels that the tests' environment lacks.
ABSENT_KERNELS = ["fused_sigmoid_mul_cpu", "fused_qk_gemma_rmsnorm_cpu", "fused_qk_gemma_rmsnorm_with_gate_cpu"]
MAIN = sys.orig_argv[-1]


def fork_children():
    choose = multiprocessing.set_start_method
    run = multiprocessing.process.BaseProcess.run

    def as_if_spawned(process):
        runpy.run_path(MAIN, run_name="__mp_main__")
        run(process)

    multiprocessing.set_start_method = lambda _method, force=False: choose("fork", force)
    multiprocessing.process.BaseProcess.run = as_if_spawned


def name_absent_kernels():
    """A call to one would fail."""
    import torch

    for name in ABSENT_KERNELS:
        setattr(torch.ops.sgl_kernel, name, None)


if os.path.basename(MAIN) == "sglang_main.py":
    fork_children()
    name_absent_kernels()
