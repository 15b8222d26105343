"""Which groups are admitted and taken, for any order in which they finish."""

import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from rlmega.rollout.cursor import Cursor
from rlmega.rollout.ledger import Ledger, place_groups


@given(st.integers(1, 5), st.integers(0, 4), st.integers(1, 12), st.integers(0, 2**32), st.booleans())
def test_every_admitted_group_is_taken_once_and_within_the_bound(per_step, bound, steps, seed, replaces):
    rng = random.Random(seed)
    ledger = Ledger(per_step, bound, steps)
    admitted_in = []
    running = []
    finished = set()
    taken = []
    for step in range(1, steps + 1):
        counts = [per_step] + [rng.randint(1, per_step) for _ in range(replaces * rng.randrange(3))]
        for count in counts:
            while (chosen := ledger.take(step, count, finished)) is None:
                for _ in range(rng.choice(ledger.admissible(step, count))):
                    ledger.admit(len(admitted_in), step)
                    running.append(len(admitted_in))
                    admitted_in.append(step)
                assert running, "the step would wait for ever"
                finished.add(running.pop(rng.choice([-1, rng.randrange(len(running))])))  # the old ones are slow
            assert chosen == sorted(finished - set(taken))[:count]
            assert all(step - admitted_in[number] <= bound for number in chosen)
            taken += chosen
    assert sorted(taken) == list(range(len(admitted_in)))


@given(st.integers(1, 5), st.integers(0, 4), st.integers(1, 12), st.integers(0, 2**32), st.floats(0, 1))
def test_groups_that_fail_at_once_keep_the_bound_and_hang_no_step(per_step, bound, steps, seed, share):
    rng = random.Random(seed)
    ledger = Ledger(per_step, bound, steps)
    admitted_in = []
    running = []
    finished = set()
    failed = set()
    for step in range(1, steps + 1):
        while (chosen := ledger.take(step, per_step, finished, failed)) is None:
            for _ in range(rng.choice(ledger.admissible(step, per_step))):
                ledger.admit(len(admitted_in), step)
                failed |= {len(admitted_in)} if rng.random() < share else set()
                running.append(len(admitted_in))
                admitted_in.append(step)
            assert running, "the step would wait for ever"
            finished.add(running.pop(max(range(len(running)), key=lambda place: running[place] in failed)))
        assert all(step - admitted_in[number] <= bound for number in chosen)
        assert not failed.issuperset(chosen) or not running
    assert len(admitted_in) == per_step * steps and not len(ledger)


def test_a_step_waits_for_a_group_at_the_bound_and_for_no_other():
    ledger = Ledger(per_step=1, max_staleness=1, last_step=9)
    assert ledger.admissible(1, 1) == range(1, 3)
    ledger.admit(0, step=1)
    ledger.admit(1, step=1)
    assert ledger.take(1, 1, finished={1}) == [1]
    ledger.admit(2, step=2)
    assert ledger.take(2, 1, finished={2}) is None
    assert ledger.take(2, 1, finished={0, 2}) == [0]


@given(st.lists(st.integers(-20, 64), min_size=1, max_size=5), st.integers(1, 80), st.integers(0, 9), st.integers(0, 9))
def test_a_group_goes_to_the_engine_with_the_most_room(rooms, size, needed, optional):
    engines = place_groups(rooms, 64, size, range(needed, needed + optional + 1))
    assert needed <= len(engines) <= needed + optional
    left = list(rooms)
    for number, engine in enumerate(engines):
        assert left[engine] == max(left)
        assert number < needed or left[engine] >= min(size, 64)
        left[engine] -= size
    if max(rooms) == 64:  # an idle engine is always filled
        assert len(engines) == needed + optional or max(left) < min(size, 64)


def test_a_resumed_cursor_first_hands_out_what_was_open():
    cursor = Cursor({"cursor": 4, "open": []})
    assert list(itertools.islice(cursor.places(), 4)) == [4, 5, 6, 7]
    cursor.close(4)
    cursor.close(6)
    assert list(itertools.islice(Cursor(cursor.state()).places(), 4)) == [5, 7, 8, 9]
