"""linear_kl against float64. Without a GPU, the Triton path runs in Triton's interpreter."""

import itertools

import pytest
import torch
import torch.distributed as dist
from exact import DEVICE
from exact_kl import assert_close, exact, in_one_pass, problem, through_autograd
from ranks import on_ranks

from rlmega.kernels import linear_kl, linear_kl_gradients

BACKENDS = ("torch", "triton")
DIRECTIONS = ("reverse", "forward")
PATHS = (through_autograd, in_one_pass)
backends = pytest.mark.parametrize("backend", BACKENDS)
directions = pytest.mark.parametrize("direction", DIRECTIONS)
paths = pytest.mark.parametrize("path", PATHS)
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="for CPU tensors")
# Triton's interpreter works out both sides of a `where`, and the columns past the vocabulary.
pytestmark = pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value", "ignore:All-NaN")


def half(backend):
    """The interpreter has no bf16 product."""
    return torch.float16 if DEVICE == "cpu" and backend == "triton" else torch.bfloat16


@paths
@backends
@directions
@pytest.mark.parametrize(("shape", "temperature"), [((1, 3, 5, 2), 2.0), ((6, 45, 13, 321), 0.3), ((5, 8, 8, 128), 1)])
def test_odd_shapes_and_any_temperature(path, backend, direction, shape, temperature):
    inputs = problem(*shape)
    assert_close(path(*inputs, direction, temperature, backend=backend), exact(inputs, direction, temperature))


@pytest.mark.parametrize(
    ("path", "backend", "direction", "tokens"),
    [
        *itertools.product(PATHS, ["torch"], DIRECTIONS, [131]),
        (in_one_pass, "triton", "reverse", 131),
        (through_autograd, "triton", "forward", 5),  # the interpreter is slow for each token in each block of words
    ],
)
def test_several_blocks_of_tokens_and_of_words(path, backend, direction, tokens, monkeypatch):
    monkeypatch.setattr("rlmega.kernels.divergence.KL_SCRATCH_BYTES", 1)
    monkeypatch.setattr("rlmega.kernels.divergence_torch._SLICE_LOGITS", 128 * 50)
    inputs = problem(tokens, 16, 24, 131)
    assert_close(path(*inputs, direction, backend=backend), exact(inputs, direction))


def test_more_tiles_than_are_merged_or_turned_into_gradients_at_once():
    inputs = problem(2, 8, 8, 257 * 64 + 3, half("triton"))
    assert_close(in_one_pass(*inputs, backend="triton"), exact(inputs, "reverse"), gradients=1e-2)


@backends
@directions
@pytest.mark.parametrize(("spread", "shift"), [(30, 0), (3, -200), (3, 200)])
def test_peaked_logits_and_heads_that_lie_far_apart(backend, direction, spread, shift):
    inputs = problem(6, 32, 16, 403, spread=spread)
    hidden, weight, teacher_hidden, teacher_weight, _ = inputs
    hidden[:, 0] = 1
    weight[:, 0] = shift
    teacher_hidden[:, 0] = 1
    teacher_weight[:, 0] = -shift
    found = in_one_pass(*inputs, direction, backend=backend)
    assert_close(found, exact(inputs, direction), values=5e-4, gradients=1e-3)  # fp32 near 200


@backends
@directions
@pytest.mark.parametrize("precision", ["full", "half"])
def test_a_tiny_kl_keeps_its_digits_and_its_gradient(backend, direction, precision):
    """A difference of two normalisers would be off by about 1e-6, and one of rounded probabilities by all it has."""
    dtype = torch.float32 if precision == "full" else half(backend)
    hidden, weight, nudge, offsets, scales = problem(6, 32, 1, 403, dtype)
    teacher_hidden = torch.cat([hidden, nudge.sign() / 2**10, torch.ones_like(nudge)], dim=1)
    teacher_weight = torch.cat([weight, offsets / 3, torch.full_like(offsets, 5)], dim=1)
    inputs = hidden, weight, teacher_hidden, teacher_weight, scales * 1000
    found = in_one_pass(*inputs, direction, backend=backend)
    expected = exact(inputs, direction)
    assert expected[0].max() < 1e-6
    torch.testing.assert_close(found[0].double(), expected[0], atol=0, rtol=1e-2)
    assert_close(found, expected, gradients=1e-2)


@backends
@directions
def test_a_head_against_itself_has_no_kl(backend, direction):
    hidden, weight, _, _, scales = problem(6, 32, 1, 203)
    kl, d_hidden, _ = in_one_pass(hidden, weight, hidden, weight, scales, direction, backend=backend)
    assert 0 <= kl.min() <= kl.max() < 1e-10
    assert d_hidden.abs().max() < 1e-4


@backends
def test_a_certain_student_gets_next_to_no_reverse_gradient_however_wrong_it_is(backend):
    _, weight, _, _, scales = problem(12, 64, 1, 130, half(backend))
    inputs = weight[:12] * 3.5, weight, weight[12:24] * 3.5, weight, scales
    found = in_one_pass(*inputs, backend=backend)
    expected = exact(inputs, "reverse")
    assert expected[0].min() > 10
    assert (found[1] - expected[1]).abs().median() < 1e-5


@paths
@backends
@directions
def test_half_precision_keeps_fp32_statistics(path, backend, direction):
    inputs = problem(6, 64, 40, 300, half(backend))
    assert_close(path(*inputs, direction, backend=backend), exact(inputs, direction), gradients=1e-2)


@backends
@pytest.mark.parametrize("sign", [1, -1])
def test_the_word_that_holds_a_tokens_gradient_is_not_rounded(backend, sign, monkeypatch):
    """The teacher is certain, and the student is not. Rounding that word's gradient would cost about eps / 5."""
    monkeypatch.setattr("rlmega.kernels.divergence_torch._SLICE_LOGITS", 6 * 1000)
    dtype = half(backend)
    hidden, weight, _, _, scales = problem(6, 16, 1, 4099, dtype, spread=0.3)
    answers = torch.nn.functional.one_hot(torch.tensor([0, 63, 1500, 2048, 3001, 4098])).to(hidden)
    inputs = hidden, weight, 30 * torch.eye(6).to(hidden), answers.T, sign * scales
    _, d_hidden, d_weight = in_one_pass(*inputs, "forward", backend=backend)
    _, exact_hidden, exact_weight = exact(inputs, "forward")
    assert (d_weight - exact_weight).norm() < torch.finfo(dtype).eps / 50 * exact_weight.norm()
    assert (d_hidden - exact_hidden).norm() < 1.05 * (exact_hidden.to(dtype) - exact_hidden).norm()


@paths
@backends
def test_strided_inputs_and_a_teacher_of_another_precision(path, backend):
    hidden, weight, teacher_hidden, teacher_weight, scales = problem(12, 48, 20, 101)
    teacher = teacher_hidden.bfloat16()[::2, ::2], teacher_weight.bfloat16()[:, 1::2]
    inputs = hidden[::2, ::2], weight[:, 1::2], *teacher, scales[0].expand(6)
    assert_close(path(*inputs, backend=backend), exact(inputs, "reverse"))


@paths
@backends
def test_padded_rows_get_no_probability_and_no_gradient(path, backend):
    inputs = problem(6, 16, 8, 103)
    padded = list(inputs)
    for index in (1, 3):
        padded[index] = torch.nn.functional.pad(inputs[index], (0, 0, 0, 89), value=torch.nan)
    kl, d_hidden, d_padded = path(*padded, vocab_size=103, backend=backend)
    assert_close([kl, d_hidden, d_padded[:103]], exact(inputs, "reverse"))
    assert not d_padded[103:].any()


@paths
@backends
def test_no_tokens(path, backend):
    kl, d_hidden, d_weight = path(*problem(0, 8, 16, 11), backend=backend)
    assert kl.shape == (0,) and d_hidden.shape == (0, 8)
    assert d_weight.shape == (11, 8) and not d_weight.any()


@backends
@directions
def test_a_logit_that_is_not_a_number_shows_in_its_tokens_kl_alone(backend, direction):
    *heads, _ = problem(3, 8, 8, 70)
    heads[0][0, 0] = torch.nan
    heads[2][1, 0] = torch.nan
    assert linear_kl(*heads, direction, backend=backend).isnan().tolist() == [True, True, False]


def test_one_pass_adds_to_the_buffer_or_leaves_the_weight_out():
    inputs = problem(6, 16, 8, 103)
    buffer = torch.ones_like(inputs[1])
    for target in (buffer, None):
        found = linear_kl_gradients(*inputs, target)
        assert_close([*found, buffer - 1], exact(inputs, "reverse"))


@pytest.mark.parametrize("trained", [0, 1])
def test_gradients_reach_only_what_the_student_trains(trained):
    inputs = problem(6, 16, 8, 103)
    *heads, scales = (tensor.clone() for tensor in inputs)
    for index in (trained, 2, 3):
        heads[index].requires_grad_()
    kl = linear_kl(*heads)
    kl.backward(scales)
    expected = exact(inputs, "reverse")
    assert_close([kl.detach(), heads[trained].grad], [expected[0], expected[1 + trained]])
    assert heads[2].grad is None and heads[3].grad is None


SHARDED = list(itertools.product(PATHS, BACKENDS, DIRECTIONS, (201, 99)))  # rank 1 has some padding, or nothing else


def sharded(placement):
    dist.init_process_group("gloo", placement.rendezvous, rank=placement.rank, world_size=placement.ranks)
    results = []
    for path, backend, direction, words in SHARDED:
        inputs = list(problem(3, 16, 24, words))
        for index in (1, 3):
            padded = torch.nn.functional.pad(inputs[index], (0, 0, 0, 256 - words), value=9.0)
            inputs[index] = padded.chunk(2)[placement.rank]
        results.append(path(*inputs, direction, 0.7, dist.group.WORLD, words, backend))
    return results


@on_cpu
def test_a_vocabulary_sharded_over_two_ranks():
    for (*_, direction, words), *ranks in zip(SHARDED, *on_ranks(2, sharded), strict=True):
        d_weight = torch.cat([result[2] for result in ranks])
        assert_close([*ranks[0][:2], d_weight[:words]], exact(problem(3, 16, 24, words), direction, 0.7))
        assert torch.equal(ranks[0][0], ranks[1][0]) and torch.equal(ranks[0][1], ranks[1][1])
        assert not d_weight[words:].any()


@on_cpu
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.ones(1, 2, 4)}, "student's hidden and weight must be shaped"),
        ({"teacher_weight": torch.ones(10, 4)}, "teacher's hidden and weight must be shaped"),
        ({"teacher_hidden": torch.ones(3, 6)}, "has 2 tokens, and the teacher 3"),
        ({"teacher_weight": torch.ones(12, 6)}, "has 10 rows, and the teacher's 12"),
        ({"teacher_weight": torch.ones(10, 6).bfloat16()}, "teacher's hidden and weight must both be"),
        ({"teacher_weight": torch.ones(10, 6, device="meta")}, "on one device"),
        ({"scales": torch.ones(3)}, "each of 2 tokens"),
        ({"scales": 0.5}, "scales must be a tensor"),
        ({"weight_grad": torch.ones(10, 6)}, "shaped like the weight"),
        ({"direction": "backward"}, "reverse or forward"),
        ({"temperature": 0}, "temperature"),
        ({"vocab_size": 11}, "have 10 rows"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = "hidden", "weight", "teacher_hidden", "teacher_weight", "scales"
    arguments = dict(zip(names, problem(2, 4, 6, 10), strict=True), weight_grad=None)
    with pytest.raises(ValueError, match=message):
        linear_kl_gradients(**arguments | change)
