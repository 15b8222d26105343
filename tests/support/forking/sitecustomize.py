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
        multiprocessing.process.BaseProcess.run = run  # its own children inherit what follows
        runpy.run_path(MAIN, run_name="__mp_main__")
        if "--enable-dp-attention" in sys.argv:
            stand_in_for_gpu_kernels()
        run(process)

    multiprocessing.set_start_method = lambda _method, force=False: choose("fork", force)
    multiprocessing.process.BaseProcess.run = as_if_spawned


def stand_in_for_gpu_kernels():
    """What SGLang's CPU path lacks for data-parallel attention and expert parallelism."""
    import torch
    from sglang.srt.distributed import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native

    def copy_rows(target, source, _dim, offset, count, offset_in_source):
        shifted = slice(int(offset), int(offset + count))
        target[slice(int(count)) if offset_in_source else shifted] = source[
            shifted if offset_in_source else slice(int(count))
        ]

    def own_experts(layer, hidden, routing, _config):
        """Another rank's expert has the number -1."""
        weights, chosen, _ = routing
        total = torch.zeros_like(hidden)
        for expert, (first, second) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
            gate, up = (hidden @ first.T).chunk(2, -1)
            total += (weights * (chosen == expert)).sum(1, keepdim=True) * (
                torch.nn.functional.silu(gate) * up @ second.T
            )
        return total

    def sum_and_scatter(group, whole, output, sizes):
        output.copy_(group.all_reduce(whole).split(sizes)[group.rank_in_group])

    GroupCoordinator.reduce_scatterv = sum_and_scatter
    GroupCoordinator.reduce_scatter_tensor = lambda group, output, whole: sum_and_scatter(
        group, whole, output, len(output)
    )
    GroupCoordinator.all_gather_into_tensor = lambda group, output, own: torch.distributed.all_gather_into_tensor(
        output.view(-1), own.flatten().clone(), group.device_group
    )
    make = torch.tensor
    torch.tensor = lambda *given, pin_memory=False, **named: make(*given, **named)
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda self: 1
    dp_attention.memcpy_triton = copy_rows
    fused_moe_native.moe_forward_native = own_experts


def name_absent_kernels():
    """A call to one would fail."""
    import torch

    for name in ABSENT_KERNELS:
        setattr(torch.ops.sgl_kernel, name, None)


if os.path.basename(MAIN) == "sglang_main.py":
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or a decorator imports torch's compiler
    fork_children()
    name_absent_kernels()
