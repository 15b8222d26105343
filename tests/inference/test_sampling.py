"""The embedded engine's draw, the buckets in which weights travel, and when the trainer need not leave."""

import base64
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlmega.config.rl import RolloutConfig
from rlmega.inference.buckets import in_buckets, share
from rlmega.inference.engine import Sampling
from rlmega.inference.sampling import draw
from rlmega.trainer import staying

PROBS = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 0, 2, 3]),
    ],
)
def test_evenly_spread_numbers_draw_the_distribution(settings, weights):
    sampling = Sampling(1, **settings, keeps_sets=True)
    uniform = (torch.arange(3000, dtype=torch.float64) + 0.5) / 3000
    tokens, logprobs, sets = draw(PROBS.log().expand(3000, 5), sampling, uniform)
    assert (tokens.bincount(minlength=5) / 3000).tolist() == pytest.approx(
        [w / sum(weights) for w in weights], abs=1e-3
    )
    tempered = PROBS ** (1 / (sampling.temperature or 1))
    if "top_k" in settings or "top_p" in settings:
        assert {tuple(sorted(ids)) for ids in sets} == {tuple(token for token, each in enumerate(weights) if each)}
        tempered = torch.tensor(weights).float()
    torch.testing.assert_close(logprobs.exp(), (tempered / tempered.sum())[tokens])


@given(st.lists(st.integers(1, 700), max_size=12), st.integers(1, 4000))
def test_buckets_keep_the_order_and_the_limit(sizes, limit):
    tensors = [(str(index), torch.empty(size)) for index, size in enumerate(sizes)]
    buckets = list(in_buckets(tensors, limit))
    assert [name for bucket in buckets for name, _ in bucket] == [name for name, _ in tensors]
    assert all(len(bucket) == 1 or sum(tensor.nbytes for _, tensor in bucket) <= limit for bucket in buckets)


def test_the_two_tensors_that_sglang_fuses_share_a_bucket():
    names = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    buckets = in_buckets(((f"self_attn.{name}.weight", torch.empty(1)) for name in names), limit=1)
    assert [len(bucket) for bucket in buckets] == [3, 1, 1, 1]


def test_a_bucket_of_mixed_dtypes_reads_back():
    tensors = {"odd": torch.randn(3).bfloat16(), "strided": torch.randn(4, 5).T}
    _flat, handle = share(list(tensors.items()), 0)
    payload = pickle.loads(base64.b64decode(handle))
    found = {
        entry.name: payload["flattened_tensor"][entry.start_idx : entry.end_idx].view(entry.dtype).view(entry.shape)
        for entry in payload["metadata"]
    }
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("used", "peaks", "fits"),
    [
        (30, {"gen": 30, "update_actor": 64}, True),
        (45, {"gen": 45, "update_actor": 64}, False),  # not beside the engine
        (10, {"gen": 45, "update_actor": 64}, False),  # nor beside a cache that has gone again
        (30, {"gen": 30, "update_actor": 66}, False),  # the reference would crowd the update
    ],
)
def test_the_trainer_stays_only_if_every_phase_has_room(used, peaks, fits):
    moved = {name: gib * 2**30 for name, gib in {"actor": 3, "optimizer": 24, "reference": 3}.items()}
    metrics = {f"memory/{phase}_gib": gib for phase, gib in peaks.items()}
    assert staying.fits_unmoved(moved, metrics, used * 2**30, 80 * 2**30) == fits


@pytest.mark.parametrize(
    ("engine", "bound", "pauses"), [(20, 2, True), (30, 2, False), (20, 0, False)], ids=["room", "none", "synchronous"]
)
def test_the_engine_pauses_in_place_only_while_an_update_fits_beside_it(monkeypatch, engine, bound, pauses):
    monkeypatch.setattr(staying, "card_memory", lambda _: (engine * 2**30, 80 * 2**30))
    world = SimpleNamespace(device=None, gather=lambda own: [own])
    decision = staying.Staying(RolloutConfig(max_staleness=bound), world, staged=True, can_pause=True)
    decision.moved = {"actor": 3 * 2**30, "optimizer": 24 * 2**30}
    decision.engine_bytes = engine * 2**30
    decision.leaves_for(1000)
    assert decision.offloads and not decision.pauses  # until a step has been measured
    decision.measure({"memory/gen_gib": engine, "memory/update_actor_gib": 40})
    assert (decision.offloads, decision.pauses) == (False, pauses)
    assert decision.leaves_for(2000) and not decision.pauses
