"""linear_logprobs against verl's Triton kernel and Liger's Hopper kernel, in one run on one GPU.

pip install --no-deps verl==0.9.1 liger-kernel==0.8.7
pip install 'nvidia-cutlass-dsl[cu13]==4.8.0' apache-tvm-ffi
python -m benchmarks.logprobs [--profile]
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import types
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.timing import print_profile, time_in_turns
from rlmega.kernels import linear_logprobs, linear_loss_gradients

TOKENS = 16384
SHAPES = ((3584, 152064), (896, 151936))  # hidden x vocabulary of Qwen2-7B and Qwen2.5-0.5B
ONE_PASS = "rlmega, one pass"
Kernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def verl_kernel() -> Kernel:
    """verl's own kernel files, unchanged. Its package imports Ray and more, so empty packages stand above them."""
    spec = importlib.util.find_spec("verl")
    if spec is None or not spec.submodule_search_locations:
        sys.exit("verl is not installed. Run: pip install --no-deps verl==0.9.1")
    root = spec.submodule_search_locations[0]
    device = {
        "is_cuda_available": True,
        "get_device_name": lambda: "cuda",
        "get_device_capability": torch.cuda.get_device_capability,
        "get_torch_device": lambda: torch.cuda,
    }
    stand_ins: dict[str, dict[str, object]] = {
        "verl": {"__path__": [root]},
        "verl.utils": {"__path__": [f"{root}/utils"]},
        "verl.utils.device": device,
    }
    for name, contents in stand_ins.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(contents)
    kernel = importlib.import_module("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy
    return lambda hidden, weight, labels: kernel(hidden, weight, labels, 1.0, "none")


def liger_kernel() -> Kernel:
    module = importlib.import_module("liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90")

    def kernel(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        function = module.LigerFusedScaledCrossEntropySM90Function
        losses, entropy = function.apply(hidden, weight, labels, 1.0, -100, 1, True)
        return -losses, entropy

    return kernel


def exact_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Of every token, in float64."""
    weight = weight.double()
    blocks = zip(hidden.split(1024), labels.split(1024), strict=True)
    return torch.cat([(h.double() @ weight.T).log_softmax(1).gather(1, y[:, None])[:, 0] for h, y in blocks])


def compare(kernels: dict[str, Kernel], width: int, words: int) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        hidden = torch.randn(TOKENS, width).bfloat16().requires_grad_()
        weight = (torch.randn(words, width) * 3 / width**0.5).bfloat16().requires_grad_()
        labels = torch.randint(words, (TOKENS,))
        upstream = (torch.randn(TOKENS), torch.randn(TOKENS) / 100)

    buffer = torch.zeros_like(weight, dtype=torch.float32)  # as Megatron holds it

    def through_autograd(kernel: Kernel, terms: int) -> None:
        torch.autograd.grad(kernel(hidden, weight, labels)[:terms], (hidden, weight), upstream[:terms])

    def one_pass(terms: int) -> Tensor:
        def loss(logprobs: Tensor, entropy: Tensor, span: slice) -> Tensor:
            return logprobs @ upstream[0][span] + (entropy @ upstream[1][span] if terms == 2 else 0)

        return linear_loss_gradients(hidden, weight, labels, loss, buffer)[0]

    with torch.no_grad():
        exact = exact_logprobs(hidden, weight, labels)
        errors = {name: (kernel(hidden, weight, labels)[0] - exact).abs().max() for name, kernel in kernels.items()}
        errors[ONE_PASS] = (one_pass(1) - exact).abs().max()
        calls = {name: functools.partial(kernel, hidden, weight, labels) for name, kernel in kernels.items()}
        columns = [time_in_turns({**calls, "cuBLAS": lambda: hidden @ weight.T})]
    for terms in (1, 2):
        both = {name: functools.partial(through_autograd, kernel, terms) for name, kernel in kernels.items()}
        columns.append(time_in_turns({ONE_PASS: functools.partial(one_pass, terms), **both}))

    print(f"\n{TOKENS:,} x {width:,} x {words:,}; one cuBLAS product takes {columns[0]['cuBLAS'].ms:.2f} ms\n")
    print("| | Forward, ms | With gradients, ms | With an entropy term too, ms | Scratch, MiB | Log-prob error |")
    print("|---|---|---|---|---|---|")
    for name, timing in columns[-1].items():
        cells = [f"{column[name].ms:.2f}" if name in column else "" for column in columns]
        returned = (hidden.nbytes + weight.nbytes * (name != ONE_PASS)) / 2**20
        print(f"| {name} | {' | '.join(cells)} | {timing.mib - returned:,.0f} | {errors[name]:.0e} |", flush=True)
    if "--profile" in sys.argv:
        print_profile(ONE_PASS, functools.partial(one_pass, 1), rows=5)


def main() -> None:
    packages = "torch", "triton", "verl", "liger-kernel"
    print(torch.cuda.get_device_name(), *(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ")
    kernels: dict[str, Kernel] = {"rlmega": linear_logprobs, "Liger": liger_kernel(), "verl": verl_kernel()}
    for shape in SHAPES:
        compare(kernels, *shape)


if __name__ == "__main__":
    main()
