"""Log-probs over sampling sets, against whole logits in float64."""

import numpy as np
import torch
from exact import problem
from hypothesis import given
from hypothesis import strategies as st

from rlmega.batch.sets import SamplingSets
from rlmega.kernels import sets as kernel

WORDS = 37


@given(st.lists(st.sets(st.integers(0, WORDS - 1), min_size=1), min_size=1, max_size=9), st.sampled_from([0.3, 40]))
def test_values_and_gradients(sets, spread):
    hidden, weight, labels, (upstream, _) = problem(len(sets), 16, WORDS, spread=spread)
    sets = [sorted(ids | {label}) for ids, label in zip(sets, labels.tolist(), strict=True)]
    flat = SamplingSets.of(sets)
    arrays = (torch.from_numpy(each).to(hidden.device) for each in (flat.ids, flat.sizes))
    found = kernel.SetLogprobs(hidden, weight, labels, *arrays, temperature=0.7)
    d_weight = torch.zeros_like(weight)
    d_hidden = found.backward(upstream, d_weight)

    leaves = [each.double().requires_grad_() for each in (hidden, weight)]
    logits = leaves[0] @ leaves[1].T / 0.7
    exact = torch.stack(
        [row[label] - row[ids].logsumexp(0) for row, label, ids in zip(logits, labels, sets, strict=True)]
    )
    expected = exact, *torch.autograd.grad(exact, leaves, upstream.double())
    for ours, theirs in zip((found.logprobs, d_hidden, d_weight), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4 * max(1, theirs.abs().max().item()), rtol=0)


@given(st.lists(st.lists(st.integers(0, 99), max_size=4), min_size=1, max_size=8), st.data())
def test_any_tokens_sets_can_be_taken_out(sets, data):
    places = data.draw(st.lists(st.integers(0, len(sets) - 1)))
    assert SamplingSets.of(sets).at(np.array(places, int)).tolist() == [sets[place] for place in places]
