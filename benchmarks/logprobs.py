"""linear_logprobs against verl's Triton kernel, in one run on one GPU.

pip install --no-deps verl==0.9.1
python -m benchmarks.logprobs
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

from benchmarks.timing import time_in_turns
from rlmega.kernels import linear_logprobs, linear_loss_gradients

TOKENS = 16384
SHAPES = ((3584, 152064), (896, 151936))  # hidden x vocabulary of Qwen2-7B and Qwen2.5-0.5B
PEER, ONE_PASS = "verl, Triton", "rlmega, one pass"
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
        labels, upstream = torch.randint(words, (TOKENS,)), (torch.randn(TOKENS), torch.randn(TOKENS) / 100)

    def both_ways(kernel: Kernel) -> None:
        torch.autograd.grad(kernel(hidden, weight, labels), (hidden, weight), upstream)

    def loss(logprobs: Tensor, entropy: Tensor, span: slice) -> Tensor:
        return logprobs @ upstream[0][span] + entropy @ upstream[1][span]

    buffer = torch.zeros_like(weight, dtype=torch.float32)  # as Megatron holds it
    one_pass = functools.partial(linear_loss_gradients, hidden, weight, labels, loss, buffer)
    with torch.no_grad():
        exact = exact_logprobs(hidden, weight, labels)
        errors = {name: (kernel(hidden, weight, labels)[0] - exact).abs().max() for name, kernel in kernels.items()}
        calls = {name: functools.partial(kernel, hidden, weight, labels) for name, kernel in kernels.items()}
        forward = time_in_turns({**calls, "cuBLAS": lambda: hidden @ weight.T})
        errors[ONE_PASS] = (one_pass()[0] - exact).abs().max()
    two_passes = {name: functools.partial(both_ways, kernel) for name, kernel in kernels.items()}
    both = time_in_turns({ONE_PASS: one_pass, **two_passes})

    print(f"\n{TOKENS:,} x {width:,} x {words:,}; one cuBLAS product takes {forward['cuBLAS'].ms:.1f} ms\n")
    print("| | Forward, ms | Speed-up | With gradients, ms | Speed-up | Peak MiB | Log-prob error |")
    print("|---|---|---|---|---|---|---|")
    for name in both:
        cells = [f"{t[name].ms:.1f} | {t[PEER].ms / t[name].ms:.2f}x" if name in t else "|" for t in (forward, both)]
        print(f"| {name} | {' | '.join(cells)} | {both[name].mib:,.0f} | {errors[name]:.0e} |")


def main() -> None:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "verl"))
    kernels: dict[str, Kernel] = {"rlmega": linear_logprobs, PEER: verl_kernel()}
    print(f"{torch.cuda.get_device_name()}, {versions}")
    for shape in SHAPES:
        compare(kernels, *shape)


if __name__ == "__main__":
    main()
