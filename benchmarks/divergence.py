"""The KL kernel against cuBLAS, Liger's two fused divergence losses and chunked, compiled torch, in one run on one GPU.

pip install --no-deps liger-kernel==0.8.7
python -m benchmarks.divergence [--profile]

The loss is the mean of the tokens' KLs. Every entry is timed until it has both of the student's gradients.
"""

import argparse
import functools
import importlib
import importlib.metadata
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import Timing, print_profile, time_in_turns
from rlmega.kernels import linear_kl, linear_kl_gradients
from rlmega.kernels.divergence_torch import Heads

ONE_PASS = "rlmega, one pass"
CUBLAS = "cuBLAS, four products"
CHUNK_TOKENS = 1024  # Liger's default
PROBED_TOKENS = 32  # whose own KLs are compared. Liger returns only a mean, so each takes a call.
LIGER_BETAS = {"forward": 0.0, "reverse": 1.0}


class Result(NamedTuple):
    loss: Tensor
    d_hidden: Tensor
    d_weight: Tensor


Method = Callable[[Heads], Result]


def whole_kl(logits: Tensor, teacher_logits: Tensor, direction: str) -> Tensor:
    student = logits.log_softmax(1)
    teacher = teacher_logits.log_softmax(1)
    if direction == "reverse":
        return (student.exp() * (student - teacher)).sum(1)
    return (teacher.exp() * (teacher - student)).sum(1)


def through_autograd(mean_kl: Callable[..., Tensor], heads: Heads) -> Result:
    hidden = heads.hidden.detach().requires_grad_()
    weight = heads.weight.detach().requires_grad_()
    loss = mean_kl(hidden, weight, heads.teacher_hidden, heads.teacher_weight)
    return Result(loss.detach(), *torch.autograd.grad(loss, (hidden, weight)))


def in_chunks(summed_kl: Callable[..., Tensor], dtype: torch.dtype, heads: Heads) -> Result:
    """Each chunk runs its backward pass at once, so no logits are computed twice. Sums over chunks are in `dtype`."""
    tokens = len(heads.hidden)
    loss = heads.hidden.new_zeros((), dtype=dtype)
    d_hidden = torch.empty_like(heads.hidden)
    d_weight = torch.zeros_like(heads.weight, dtype=dtype)
    for start in range(0, tokens, CHUNK_TOKENS):
        span = slice(start, start + CHUNK_TOKENS)
        chunk = through_autograd(lambda *factors: summed_kl(*factors) / tokens, heads.block(span, slice(None)))
        loss += chunk.loss
        d_hidden[span] = chunk.d_hidden
        d_weight += chunk.d_weight
    return Result(loss, d_hidden, d_weight)


def in_torch(direction: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    def summed_kl(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
        return whole_kl((hidden @ weight.T).to(dtype), (teacher_hidden @ teacher_weight.T).to(dtype), direction).sum()

    return summed_kl


def exact(heads: Heads, direction: str) -> Result:
    return in_chunks(in_torch(direction, torch.float64), torch.float64, Heads(*(each.double() for each in heads)))


def in_one_pass(direction: str, heads: Heads) -> Result:
    """Its time includes zeroing an fp32 buffer, which Megatron would hold already."""
    tokens = len(heads.hidden)
    scales = heads.hidden.new_full((tokens,), 1 / tokens, dtype=torch.float32)
    d_weight = torch.zeros_like(heads.weight, dtype=torch.float32)
    kl, d_hidden = linear_kl_gradients(*heads, scales, d_weight, direction)
    return Result(kl.mean(), d_hidden, d_weight)


def liger_triton(direction: str) -> Callable[..., Tensor]:
    module = importlib.import_module("liger_kernel.transformers.fused_linear_jsd")
    loss = module.LigerFusedLinearJSD(jsd_beta=LIGER_BETAS[direction], accum_dtype=torch.float32)
    return functools.partial(loss, shift_labels=None)


def liger_chunked(direction: str) -> Callable[..., Tensor]:
    module = importlib.import_module("liger_kernel.chunked_loss.jsd_loss")
    loss = module.LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=LIGER_BETAS[direction])
    return lambda hidden, *others: loss(hidden, *others, hidden.new_zeros(len(hidden), dtype=torch.long))


def methods(direction: str, on_gpu: bool) -> dict[str, Method]:
    kl = functools.partial(linear_kl, direction=direction)
    losses: dict[str, Callable[..., Tensor]] = {
        "rlmega, autograd": lambda *heads: kl(*heads).mean(),
        "Liger, chunked": liger_chunked(direction),
    }
    if on_gpu:
        losses["Liger, Triton"] = liger_triton(direction)
    compiled = torch.compile(in_torch(direction, torch.float32), dynamic=False)
    return {
        ONE_PASS: functools.partial(in_one_pass, direction),
        **{name: functools.partial(through_autograd, loss) for name, loss in losses.items()},
        "torch, chunked and compiled": functools.partial(in_chunks, compiled, torch.float32),
    }


def four_products(heads: Heads, logits: Tensor) -> None:
    """Whole, in bf16, and into memory that is there. The student's logits stand in for their gradient."""
    torch.mm(heads.teacher_hidden, heads.teacher_weight.T, out=logits)
    torch.mm(heads.hidden, heads.weight.T, out=logits)
    torch.mm(logits, heads.weight)
    torch.mm(logits.T, heads.hidden)


def make_heads(options: argparse.Namespace, distance: float | None) -> Heads:
    """Logits with a deviation of 3. With a distance, the teacher's are the student's plus noise of that deviation."""
    torch.manual_seed(0)
    width = options.hidden
    extra = options.teacher_hidden - width
    with torch.device(options.device):
        hidden = torch.randn(options.tokens, width)
        weight = torch.randn(options.words, width) * 3 / width**0.5
        teacher_hidden = torch.randn(options.tokens, options.teacher_hidden)
        teacher_weight = torch.randn(options.words, options.teacher_hidden) * 3 / options.teacher_hidden**0.5
        if distance is not None:
            teacher_hidden[:, :width] = hidden
            teacher_weight[:, :width] = weight
            teacher_weight[:, width:] = torch.randn(options.words, extra) * distance / extra**0.5
    return Heads(*(each.bfloat16() for each in (hidden, weight, teacher_hidden, teacher_weight)))


def copies_of(token: int, heads: Heads) -> Heads:
    """A chunk whose mean KL is that token's. A single row would take other kernels, which round otherwise."""
    rows = [token] * min(CHUNK_TOKENS, len(heads.hidden))
    return heads._replace(hidden=heads.hidden[rows], teacher_hidden=heads.teacher_hidden[rows])


def print_errors(title: str, entries: Mapping[str, Method], heads: Heads, direction: str) -> None:
    """Against float64: the largest in a token's KL, and the norm of each gradient's over its own.

    Liger returns the weight's gradient in bf16, so every entry's is rounded to that.
    """
    copies = [copies_of(token, heads) for token in range(PROBED_TOKENS)]
    own_kls = torch.stack([exact(each.block(slice(1), slice(None)), direction).loss for each in copies])
    expected = exact(heads, direction)
    print(f"\nErrors, {direction}, {title}: the mean KL is {expected.loss:.3g}\n")
    print("| | A token's KL | The mean KL | Gradient of hidden | Gradient of the weight |\n|---|---|---|---|---|")
    for name, method in entries.items():
        found = method(heads)
        errors = [
            (torch.stack([method(each).loss for each in copies]) - own_kls).abs().max(),
            (found.loss - expected.loss).abs(),
            (found.d_hidden - expected.d_hidden).norm() / expected.d_hidden.norm(),
            (found.d_weight.bfloat16() - expected.d_weight).norm() / expected.d_weight.norm(),
        ]
        print(f"| {name} | {' | '.join(f'{error:.2e}' for error in errors)} |", flush=True)


def time_on_cpu(calls: Mapping[str, Callable[[], Any]]) -> dict[str, Timing]:
    """One round, and no memory: enough to try the script."""
    timings = {}
    for name, call in calls.items():
        call()
        start = time.perf_counter()
        call()
        timings[name] = Timing((time.perf_counter() - start) * 1e3, float("nan"))
    return timings


def print_times(entries: Mapping[str, Method], heads: Heads, direction: str) -> None:
    logits = heads.hidden.new_empty(len(heads.hidden), len(heads.weight))
    calls: dict[str, Callable[[], Any]] = {name: functools.partial(method, heads) for name, method in entries.items()}
    calls[CUBLAS] = functools.partial(four_products, heads, logits)
    timings = time_in_turns(calls) if logits.is_cuda else time_on_cpu(calls)
    print(f"\nTime with gradients, {direction}\n")
    print("| | ms | Over cuBLAS | Scratch, MiB | With the results |\n|---|---|---|---|---|")
    for name, timing in timings.items():
        memory = " | "
        if name in entries:
            returned = sum(tensor.nbytes for tensor in entries[name](heads))
            memory = f"{timing.mib - returned / 2**20:,.0f} | {timing.mib:,.0f}"
        print(f"| {name} | {timing.ms:.2f} | {timing.ms / timings[CUBLAS].ms:.2f} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--hidden", type=int, default=1536)
    parser.add_argument("--teacher-hidden", type=int, default=3584)
    parser.add_argument("--words", type=int, default=151936)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script")
    parser.add_argument("--profile", action="store_true", help="also show the one-pass path's time by kernel")
    options = parser.parse_args()
    if options.tokens < PROBED_TOKENS or options.teacher_hidden <= options.hidden:
        parser.error(f"--tokens must be {PROBED_TOKENS} or more, and --teacher-hidden above --hidden")
    on_gpu = options.device == "cuda"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "liger-kernel")]
    print(torch.cuda.get_device_name() if on_gpu else "CPU", *versions, sep=", ")
    print(
        f"{options.tokens:,} tokens, hidden {options.hidden:,} and {options.teacher_hidden:,}, {options.words:,} words"
    )
    for direction in ("reverse", "forward"):
        torch.compiler.reset()  # or the two directions would share its limit on compiling again
        entries = methods(direction, on_gpu)
        heads = make_heads(options, None)
        print_times(entries, heads, direction)
        if options.profile:
            print_profile(ONE_PASS, functools.partial(entries[ONE_PASS], heads), rows=8)
        print_errors("unrelated heads", entries, heads, direction)
        print_errors("heads that nearly agree", entries, make_heads(options, 0.01), direction)


if __name__ == "__main__":
    main()
