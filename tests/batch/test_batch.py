"""The invariants at the top of rlmega/batch's modules, each against a brute-force account of the same thing."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlmega.batch.balance import Flops, partition, plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.forest import forest
from rlmega.batch.microbatch import Bundle, bundle, fit, spread
from rlmega.batch.pack import pack
from rlmega.batch.sample import Sample, Summary
from rlmega.errors import UsageError

FLOPS = Flops(per_token=1.3e10, per_pair=4e5, per_target=1.1e9)  # near Qwen2-7B's


@st.composite
def steps(draw, most_groups=8, forks=False):
    """An id names a token: samples hold the same one only in a prefix that they share, at any depth."""
    fresh = itertools.count(1)
    samples = []
    for group in draw(st.lists(st.integers(0, 99), min_size=1, max_size=most_groups, unique=True)):
        prompt = list(itertools.islice(fresh, draw(st.integers(1, 9))))
        earlier = [prompt]
        for new in draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 12, 31]), min_size=1, max_size=5)):
            other = draw(st.sampled_from(earlier))
            ids = other[: draw(st.integers(len(prompt), len(other)))] if forks else prompt
            ids = ids + list(itertools.islice(fresh, new if len(ids) > len(prompt) else max(new, 1)))
            earlier.append(ids)
            length = draw(st.integers(1, len(ids) - 1)) if forks else len(ids) - len(prompt)
            mask = draw(st.none() | st.lists(st.integers(0, 1), min_size=length, max_size=length))
            reward = draw(st.sampled_from([1.0, 0.0, 0.5, None]))
            samples.append(Sample(group, ids[:-length], ids[-length:], reward, mask))
    return samples


def mask_of(sample):
    return sample.loss_mask or [1] * len(sample.response_ids)


def trains(sample):
    return sample.reward is not None and any(mask_of(sample))


def contexts(sample):
    """For each token that is fed, the tokens up to and including it."""
    ids = sample.prompt_ids + sample.response_ids[:-1]
    return [tuple(ids[: end + 1]) for end in range(len(ids))]


def fed(samples, share):
    found = [context for sample in samples for context in contexts(sample)]
    return list(set(found)) if share else found


def plan_of(samples, updates, replicas, share=True):
    return plan_updates([sample.summary() for sample in samples], updates, replicas, FLOPS, share)


def smallest_capacity(samples):
    return max(len(contexts(sample)) for sample in samples)


@given(steps(), st.integers(1, 5), st.integers(1, 10), st.booleans(), st.randoms())
def test_updates_take_whole_groups_in_order_and_count_globally(samples, updates, replicas, share, rng):
    rng.shuffle(samples)
    kept = [sample for sample in samples if trains(sample)]
    shares = np.array_split(sorted({sample.group for sample in samples}), updates)
    expected = list(filter(None, ([sample for sample in kept if sample.group in groups] for groups in shares)))

    for update, members in zip(plan_of(samples, updates, replicas, share), expected, strict=True):
        assert len(update.groups) == replicas
        assert sorted(itertools.chain(*update.groups)) == sorted({sample.group for sample in members})
        assert (update.samples, update.loss_tokens) == (len(members), sum(sum(mask_of(sample)) for sample in members))
        for group in itertools.chain(*update.groups):
            mine = [sample for sample in members if sample.group == group]
            tokens = fed(mine, share)
            cost = FLOPS.of(len(tokens), sum(map(len, tokens)), sum(sum(mask_of(sample)) for sample in mine))
            assert FLOPS.of_group([sample.summary() for sample in mine], share) == pytest.approx(cost, rel=1e-12)


@given(st.lists(st.integers(0, 1000), max_size=7), st.integers(1, 3))
def test_a_partition_holds_every_item_once_and_is_near_the_best(costs, count):
    parts = partition(costs, count)
    assert len(parts) == count and sorted(itertools.chain(*parts)) == list(range(len(costs)))
    best = min(
        max(sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == part) for part in range(count))
        for owners in itertools.product(range(count), repeat=len(costs))
    )
    assert max(sum(costs[item] for item in part) for part in parts) <= best * 4 / 3  # Graham's bound


@pytest.mark.parametrize("sigma", [0.25, 0.5, 1.0])
@pytest.mark.parametrize("seed", range(5))
def test_the_busiest_replica_is_within_2_percent_of_the_best_possible(seed, sigma):
    rng = random.Random(seed)
    summaries = []
    costs = []
    for group in range(512):
        prompt = math.ceil(rng.lognormvariate(5.3, 0.5))
        typical = rng.gauss(6.9, sigma)
        lengths = [min(32768, math.ceil(rng.lognormvariate(typical, 0.5))) for _ in range(8)]
        summaries += [Summary(group, prompt, length, length, 0.0, False, {}, None) for length in lengths]
        seen = np.concatenate([np.arange(1, prompt + 1), *(prompt + np.arange(1, length) for length in lengths)])
        costs.append(FLOPS.of(len(seen), seen.sum(), sum(lengths)))
    for replicas in (8, 16, 24, 32, 48, 64):
        (update,) = plan_updates(summaries, 1, replicas, FLOPS, share_prompts=True)
        busiest = max(sum(costs[group] for group in groups) for groups in update.groups)
        assert busiest <= 1.02 * max(sum(costs) / replicas, *costs)

    busy = set(rng.sample(range(512), 256))
    (update,) = plan_updates(summaries, 1, 16, FLOPS, share_prompts=True, busy=busy)
    assert sorted(itertools.chain(*update.groups)) == list(range(512))
    for chosen in (busy, set(range(512)) - busy):
        loads = [sum(costs[group] for group in chosen.intersection(groups)) for groups in update.groups]
        assert max(loads) <= 1.02 * max(sum(loads) / 16, *(costs[group] for group in chosen))


@given(steps(forks=True), st.integers(0, 60), st.integers(0, 4), st.booleans())
def test_micro_batches_hold_every_sample_once_and_within_budget(samples, slack, extra, share):
    capacity = smallest_capacity(samples) + slack
    bundles = bundle(samples, range(len(samples)), capacity, share)
    for item in bundles:
        members = [samples[branch.sample] for branch in item.branches]
        assert len({sample.group for sample in members}) == 1 and (share or len(members) == 1)
        assert item.tokens == len(fed(members, share=True))
    fewest = fit(bundles, capacity)
    evened = spread(bundles, capacity, len(fewest) + extra)
    assert len(evened) == len(fewest) + extra
    for batches in (fewest, evened):
        assert sorted(b.sample for batch in batches for item in batch for b in item.branches) == [*range(len(samples))]
        assert all(sum(item.tokens for item in batch) <= capacity for batch in batches)
    sizes = [sum(item.tokens for item in batch) for batch in evened]
    peak = sizes.index(max(sizes))  # small at both ends, where a pipeline fills and drains
    assert sizes[:peak] == sorted(sizes[:peak]) and sizes[peak:] == sorted(sizes[peak:], reverse=True)


def test_micro_batches_that_are_all_full_stay_within_budget():
    rng = random.Random(0)
    for _ in range(200):
        edges = [[0, *sorted(rng.sample(range(1, 24), rng.randrange(1, 4))), 24] for _ in range(5)]
        bundles = [Bundle([], stop - start) for cuts in edges for start, stop in itertools.pairwise(cuts)]
        batches = spread(bundles, 24, len(fit(bundles, 24)))
        sizes = [sum(item.tokens for item in batch) for batch in batches]
        assert max(sizes) <= 24 and sum(sizes) == 5 * 24


def test_a_sample_over_the_budget_is_never_cut():
    with pytest.raises(ValueError, match="5 tokens exceeds the budget of 4"):
        bundle([Sample(0, [1, 2], [3, 4, 5, 6])], [0], 4, share=True)


def row_contexts(packs):
    """For each CP rank and row, the ids that it attends to, by the rule of kernels/attention.py. Padding has id 0."""
    ids = np.concatenate([item.ids for item in packs])
    found = []
    for rank, item in enumerate(packs):
        rows = []
        for queries, spans in zip(item.query_lengths, item.keys, strict=True):
            run = list(itertools.chain(*spans))
            for last in range(len(run) - queries, len(run)):
                assert last >= 0 and run[last] == rank * len(item.ids) + len(rows)  # itself
                rows.append(tuple(ids[run[: last + 1]].tolist()))
        assert len(rows) == len(item.ids)
        found.append(rows)
    return found


@given(steps(most_groups=3, forks=True), st.integers(1, 7), st.integers(1, 8), st.booleans())
def test_a_pack_attends_and_predicts_as_its_samples_would_alone(samples, cp, align, share):
    first_slots = [1000 * index for index in range(len(samples))]
    bundles = bundle(samples, range(len(samples)), 10**6, share)
    packs = [pack(samples, first_slots, bundles, cp, rank, align) for rank in range(cp)]
    (size,) = {len(item.ids) for item in packs}
    expected = fed(samples, share)
    assert size == math.ceil(len(expected) / cp / align) * align

    attended = []
    targets = []
    for item, rows in zip(packs, row_contexts(packs), strict=True):
        real = np.flatnonzero(item.ids)
        attended += [rows[row] for row in real]
        assert item.positions[real].tolist() == [len(rows[row]) - 1 for row in real]
        assert (item.tokens, item.pairs) == (len(expected), sum(map(len, expected)))
        targets += zip(item.slots.tolist(), item.labels.tolist(), (rows[row] for row in item.rows), strict=True)
    assert sorted(attended) == sorted(expected)

    wanted = []
    for sample, first in zip(samples, first_slots, strict=True):
        for slot, place in enumerate(np.flatnonzero(mask_of(sample)), first):
            wanted.append((slot, sample.response_ids[place], (*sample.prompt_ids, *sample.response_ids[:place])))
    assert sorted(targets) == wanted


@given(steps(), st.integers(1, 10), st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(0, 5))
def test_all_replicas_can_run_the_same_micro_batch_count(samples, replicas, cp, tp, pp, slack):
    """Also with more replicas than groups, and with the count rounded up for the interleaved schedule."""
    budget = (math.ceil(smallest_capacity(samples) / cp / tp) + slack) * tp
    plan = plan_of(samples, 2, replicas)
    shards = [Batch(samples, plan, replica) for replica in range(replicas)]
    labels = []
    for update in range(len(plan)):
        bundled = [bundle(shard.samples, shard.updates[update], budget * cp, True) for shard in shards]
        count = math.ceil(max(len(fit(bundles, budget * cp)) for bundles in bundled) / pp) * pp
        for shard, bundles in zip(shards, bundled, strict=True):
            batches = spread(bundles, budget * cp, count)
            packs = [pack(shard.samples, shard.first_slots, b, cp, rank, tp) for b in batches for rank in range(cp)]
            assert len(batches) == count
            assert all(0 < len(item.ids) == sum(item.query_lengths) <= budget for item in packs)
            assert sorted(slot for item in packs for slot in item.slots) == [*range(shard.size)][shard.slots(update)]
            assert all(item.slots.tolist() == sorted(item.slots) for item in packs)
            labels += [label for item in packs for label in item.labels]
    wanted = [itertools.compress(sample.response_ids, mask_of(sample)) for sample in samples if trains(sample)]
    assert sorted(labels) == sorted(itertools.chain(*wanted))


@given(steps(most_groups=2, forks=True), st.integers(1, 3))
def test_a_recurrence_reads_each_token_after_exactly_its_prefix(samples, cp):
    bundles = bundle(samples, range(len(samples)), 10**6, share=True)
    packs = [pack(samples, [0] * len(samples), bundles, cp, rank) for rank in range(cp)]
    ids = np.concatenate([item.ids for item in packs])
    found = forest(packs[0], 3, cp, 0)
    tokens = iter(ids[found.order].tolist())
    read = []
    states = []
    for lengths, parents in zip(found.lengths, found.parents, strict=True):
        starts = [states[parent] for parent in parents] if parents else [()] * len(lengths)
        states = [start + tuple(itertools.islice(tokens, n)) for start, n in zip(starts, lengths, strict=True)]
        read += [
            state[: end + 1]
            for start, state in zip(starts, states, strict=True)
            for end in range(len(start), len(state))
        ]
    assert sorted(context for context in read if context[0]) == sorted(fed(samples, share=True))


@given(steps(most_groups=1, forks=True), st.integers(0, 30))
def test_a_trie_is_cut_where_the_least_is_repeated(samples, slack):
    capacity = smallest_capacity(samples) + slack
    bundles = bundle(samples, range(len(samples)), capacity, share=True)
    order = [samples[branch.sample] for item in bundles for branch in item.branches]
    places = range(1, len(order))
    ways = (cuts for count in range(len(order)) for cuts in itertools.combinations(places, count))
    sizes = ([len(fed(order[a:b], True)) for a, b in itertools.pairwise([0, *cuts, len(order)])] for cuts in ways)
    assert sum(item.tokens for item in bundles) == min(sum(each) for each in sizes if max(each) <= capacity)


def three_samples():
    samples = [Sample(group, [1], [2] * length, 1.0) for group, length in ((0, 3), (0, 2), (1, 4))]
    return Batch(samples, plan_updates([each.summary() for each in samples], 1, 1, FLOPS, True), 0)


def test_booleans_are_counted_and_a_mean_of_integers_is_not_rounded():
    batch = three_samples()
    lengths = batch.lengths.tolist()
    assert batch.per_sample(torch.ones(9, dtype=torch.bool)).tolist() == lengths
    assert batch.per_group(batch.scores > 0).tolist() == [1 if length == 4 else 2 for length in lengths]
    assert batch.per_group(batch.lengths, "mean").tolist() == [4 if length == 4 else 2.5 for length in lengths]


@pytest.mark.parametrize(
    ("name", "given", "needed"),
    [("per_sample", 3, "9 tokens"), ("per_group", 9, "3 samples"), ("at_ends", 1, "3 samples")],
)
def test_a_vector_of_the_wrong_length_is_refused(name, given, needed):
    with pytest.raises(UsageError, match=rf"{name} is given the shape \[{given}\].* the batch's {needed}"):
        getattr(three_samples(), name)(torch.ones(given))
