"""What only a GPU can show of the kernels."""

import importlib.util

import exact_kl
import pytest
import torch
import triton
from exact import assert_close, exact, in_one_pass, problem, through_autograd

from rlmega.kernels import KL_SCRATCH_BYTES
from rlmega.kernels.attention import Runs, packed_attention
from rlmega.kernels.delta import Heads, delta_rule
from rlmega.kernels.segments import Depths

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
kl_paths = pytest.mark.parametrize("path", [exact_kl.through_autograd, exact_kl.in_one_pass])


@pytest.mark.parametrize("path", [through_autograd, in_one_pass])
def test_the_last_rows_of_more_than_2_to_the_31_logits(path):
    hidden, weight, labels, upstream = problem(16384 + 77, 896, 151936, torch.bfloat16)
    for gradient in upstream:
        gradient[:-256] = 0  # so that the weight's gradient comes from the last rows alone
    *per_token, d_weight = path(hidden, weight, labels, upstream)
    expected = exact(hidden[-256:], weight, labels[-256:], [gradient[-256:] for gradient in upstream])
    assert_close([*(tensor[-256:] for tensor in per_token), d_weight], expected, values=1e-3, gradients=1e-2)


@pytest.mark.parametrize("entropy", [0, 1])
def test_every_block_of_the_one_pass_path_reaches_both_gradients(entropy):
    """Its two products run on two streams, and the next block reuses their memory."""
    hidden, weight, labels, (of_logprobs, of_entropy) = problem(5000, 896, 151936, torch.bfloat16)
    inputs = hidden, weight, labels, (of_logprobs, of_entropy * entropy)
    assert_close(in_one_pass(*inputs), exact(*inputs), values=1e-3, gradients=1e-2)


@pytest.mark.parametrize(("width", "words"), [(3584, 152064), (4096, 32000), (8192, 19008)])
@pytest.mark.parametrize("path", [through_autograd, in_one_pass])
def test_scratch_stays_under_768_mib(path, width, words):
    inputs = problem(40000, width, words, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    results = path(*inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 768 * 2**20
    assert results[2].isfinite().all()


def test_a_new_token_count_compiles_nothing(monkeypatch):
    def path(*inputs):
        through_autograd(*inputs), in_one_pass(*inputs)

    path(*problem(300, 64, 151936, torch.bfloat16))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in (1, 16, 129, 5001, 16384 + 3):
        path(*problem(tokens, 64, 151936, torch.bfloat16))
    assert not compiled
    path(*problem(300, 64, 151936, torch.float16))
    assert compiled  # the hook does see a new kernel


@kl_paths
@pytest.mark.parametrize("direction", ["reverse", "forward"])
@pytest.mark.parametrize(("words", "temperature"), [(151936, 1.0), (50257, 1.0), (50257, 0.7)])
def test_every_block_of_the_kl_reaches_both_gradients(path, direction, words, temperature):
    """Each overwrites its teacher's logits twice, and its two last products run on two streams."""
    inputs = exact_kl.problem(3300, 1536, 3584, words, torch.bfloat16)
    expected = exact_kl.exact(inputs, direction, temperature)
    exact_kl.assert_close(path(*inputs, direction, temperature), expected, values=1e-3, gradients=1e-2)


@kl_paths
def test_the_kl_of_the_last_rows_of_more_than_2_to_the_31_logits(path):
    inputs = exact_kl.problem(16384 + 77, 896, 1536, 151936, torch.bfloat16)
    hidden, weight, teacher_hidden, teacher_weight, scales = inputs
    scales[:-256] = 0  # so that the weight's gradient comes from the last rows alone
    kl, d_hidden, d_weight = path(*inputs)
    expected = exact_kl.exact([hidden[-256:], weight, teacher_hidden[-256:], teacher_weight, scales[-256:]], "reverse")
    exact_kl.assert_close([kl[-256:], d_hidden[-256:], d_weight], expected, values=1e-3, gradients=1e-2)


@kl_paths
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("width", "words"), [(1536, 151936), (1152, 262144), (8192, 19008)])
def test_the_kls_scratch_stays_under_its_bound(path, backend, width, words):
    inputs = exact_kl.problem(20000, width, 3584, words, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    results = path(*inputs, backend=backend)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < KL_SCRATCH_BYTES < 2**30
    assert results[1].isfinite().all()


def test_a_new_token_count_compiles_nothing_for_the_kl(monkeypatch):
    def both_paths(tokens, dtype):
        inputs = exact_kl.problem(tokens, 64, 32, 151936, dtype)
        exact_kl.through_autograd(*inputs)
        exact_kl.in_one_pass(*inputs)

    both_paths(300, torch.bfloat16)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in (1, 16, 129, 5001, 16384 + 3):
        both_paths(tokens, torch.bfloat16)
    assert not compiled


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (128, False), (128, True)])
def test_attention_with_a_shared_prompt_equals_a_dense_mask(dtype, tolerance, window, has_sinks):
    torch.manual_seed(0)
    prompt = range(150)
    first = range(150, 151)
    second = range(151, 400)
    index = torch.tensor([*prompt, *prompt, *first, *prompt, *second])
    runs = Runs.on(torch.device("cuda"), [150, 1, 249], [150, 151, 399], index)
    allowed = torch.ones(400, 400, dtype=torch.bool, device="cuda").tril()
    allowed[151:, 150] = False
    positions = torch.tensor([*range(151), *range(150, 399)], device="cuda")
    allowed &= positions[:, None] - positions < (window or 400)
    inputs = [torch.randn(400, heads, 64, device="cuda", dtype=dtype, requires_grad=True) for heads in (6, 2, 2)]
    sinks = (torch.randn(6, device="cuda", dtype=dtype) + 5).requires_grad_()  # which then take half of the weight
    upstream = torch.randn_like(inputs[0])

    query, key, value = (tensor.double().repeat_interleave(6 // tensor.shape[1], 1) for tensor in inputs)
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~allowed, -torch.inf) / 8
    if has_sinks:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(6, 400, 1)], dim=-1)
    outputs = (
        packed_attention(*inputs, runs, window=window, sinks=sinks if has_sinks else None),
        torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :400], value),
    )
    inputs += [sinks] * has_sinks
    found, expected = ([output, *torch.autograd.grad(output, inputs, upstream.to(output))] for output in outputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")
def test_the_delta_rule_with_fla_equals_the_torch_path():
    """With Qwen3.5-9B's heads, on two prompts, their responses and a further turn. fp32 takes the torch path."""
    torch.manual_seed(0)
    device = torch.device("cuda")
    depths = Depths.on(device, [[130, 64], [1, 100, 65], [70, 30]], [None, [0, 0, 1], [1, 0]])
    query, key, value = (torch.randn(460, heads, 128, device=device).bfloat16() for heads in (16, 16, 32))
    decay = -0.05 * torch.rand(460, 32, device=device)  # so slow that a prompt's state reaches its responses
    heads = Heads(query, key, value, decay, torch.rand(460, 32, device=device).bfloat16())
    upstream = torch.randn_like(value)

    def with_gradients(inputs):
        output = delta_rule(Heads(*(each.requires_grad_() for each in inputs)), depths)
        return output, *torch.autograd.grad(output, inputs, upstream.to(output))

    found, expected = with_gradients(heads), with_gradients([each.detach().float() for each in heads])
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 2e-2 * theirs.norm()
