"""The delta rule over a forest equals its recurrence, token by token, along every path."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from exact import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmega.kernels.attention import Runs, packed_attention
from rlmega.kernels.conv_triton import CausalConv
from rlmega.kernels.delta import Heads, delta_rule
from rlmega.kernels.segments import Depths

CPU = torch.device("cpu")


def token_by_token(heads, state):
    outputs = []
    for query, key, value, decay, beta in zip(*(tensor.double() for tensor in heads), strict=True):
        query, key = (F.normalize(each, dim=-1).repeat_interleave(2, dim=0)[:, None] for each in (query, key))
        state = decay.exp()[:, None, None] * state
        state = state + beta[:, None, None] * key.mT @ (value[:, None] - key @ state)
        outputs.append((query @ state)[:, 0] / 8**0.5)
    return torch.stack(outputs), state


def assert_follows_the_recurrence(rule, lengths, parents):
    torch.manual_seed(0)
    tokens = sum(map(sum, lengths))
    heads = Heads(
        *(torch.randn(tokens, *shape) for shape in ((2, 8), (2, 8), (4, 5))),
        decay=-torch.rand(tokens, 4) * torch.tensor([0.01, 0.1, 1, 30]),
        beta=torch.rand(tokens, 4),
    )
    heads = Heads(*(tensor.requires_grad_() for tensor in heads))
    found = rule(heads, Depths.on(CPU, lengths, parents))

    segments = zip(*(tensor.split([*itertools.chain(*lengths)]) for tensor in heads), strict=True)
    expected = []
    states = []
    for own, above in zip(lengths, parents, strict=True):
        starts = [states[parent] for parent in above] if above else [torch.zeros(4, 8, 5).double()] * len(own)
        outputs, states = zip(*(token_by_token(next(segments), start) for start in starts), strict=True)
        expected += outputs
    expected = torch.cat(expected).float()
    upstream = torch.randn_like(found)
    ours, theirs = ([each, *torch.autograd.grad(each, heads, upstream)] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.sampled_from([1, 2, 5, 64, 70]), min_size=1, max_size=3), min_size=1, max_size=3), st.randoms()
)
def test_outputs_and_gradients_at_any_depth(lengths, rng):
    parents = [None, *([rng.randrange(len(above)) for _ in own] for above, own in itertools.pairwise(lengths))]
    assert_follows_the_recurrence(delta_rule, lengths, parents)


class Counter(int):
    """fla casts its loops' counters, which in Triton's interpreter are plain ints."""

    def to(self, dtype):
        return int(self)


@pytest.mark.skipif(DEVICE != "cpu", reason="tests/gpu runs the compiled kernels")
@pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore::RuntimeWarning")  # of masked places
@pytest.mark.parametrize(
    ("lengths", "parents"), [([[70, 3]], [None]), ([[5, 70], [1, 66, 5], [7, 2]], [None, [1, 1, 0], [1, 0]])]
)
def test_the_stages_of_fla_in_the_interpreter(lengths, parents, monkeypatch):
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    from rlmega.kernels.delta_fla import DeltaRule

    monkeypatch.setattr(chunk_delta_h, "range", lambda *bounds: map(Counter, range(*bounds)), raising=False)
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [1.0] * 3)
    assert_follows_the_recurrence(lambda heads, depths: DeltaRule.apply(depths, *heads), lengths, parents)


@settings(max_examples=10)
@given(
    st.sampled_from([1, 2, 40]),
    st.lists(st.sampled_from([1, 2, 35]), min_size=1, max_size=3),
    st.sampled_from([3, 128, 200]),
    st.sampled_from([2, 4]),
)
def test_the_convolutions_kernel_on_a_shared_prompt(prompt, responses, channels, taps):
    torch.manual_seed(0)
    tokens = prompt + sum(responses)
    rows = torch.randn(tokens, 2 * channels, device=DEVICE)[:, channels:].requires_grad_()
    weight = torch.randn(channels, 1, taps, device=DEVICE, requires_grad=True)
    shared, *own = (part.tolist() for part in torch.randperm(tokens).split([prompt, *responses]))
    sources = []
    kept = []
    expected = []
    for before, segment in [([], shared), *((shared, response) for response in own)]:
        kept += range(len(sources), len(sources) + len(segment))
        sources += ([tokens] * taps + before)[1 - taps :] + segment
        path = F.pad(rows[before + segment].T.double(), (taps - 1, 0))
        expected.append(F.silu(F.conv1d(path, weight.double(), groups=channels)).T[len(before) :])
    found = CausalConv.apply(rows, weight, *(torch.tensor(each, device=DEVICE) for each in (sources, kept)))

    upstream = torch.randn_like(found)
    outputs = found, torch.cat(expected).float()
    ours, theirs = ([each, *torch.autograd.grad(each, (rows, weight), upstream)] for each in outputs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=3), st.integers(1, 12))
def test_attention_with_a_window_and_sinks(sizes, window):
    torch.manual_seed(0)
    queries = [own for own, _ in sizes]
    keys = [own + before for own, before in sizes]
    inputs = [
        torch.randn(sum(queries), 4, 8),
        torch.randn(sum(keys), 2, 8),
        torch.randn(sum(keys), 2, 8),
        torch.randn(4),
    ]
    query, key, value, sinks = (tensor.requires_grad_() for tensor in inputs)
    found = packed_attention(query, key, value, Runs.on(CPU, queries, keys, None), 0.3, window, sinks)

    expected = []
    for own, run, values in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        for stop, row in enumerate(own, len(run) - len(own) + 1):
            seen = slice(max(stop - window, 0), stop)
            scores = 0.3 * (row * run[seen].repeat_interleave(2, dim=1)).sum(-1)
            weights = torch.cat([scores, sinks[None]]).softmax(0)[:-1]
            expected.append((weights[..., None] * values[seen].repeat_interleave(2, dim=1)).sum(0))
    upstream = torch.randn_like(found)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, upstream)] for each in (found, torch.stack(expected)))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
