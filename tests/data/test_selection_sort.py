"""The flagship's lists and their scorer."""

import random

import pyarrow.parquet
import pytest

from rlmega.commands.main import main
from rlmega.data.selection_sort import splits, worked_solution
from rlmega.errors import InputError
from rlmega.rewards.scorers import ascending, selection_sort

STEPS = "Take 12, leaving 47 30\nTake 30, leaving 47\nTake 47, leaving nothing\n"


def numbers_of(row):
    return [int(word) for word in row["prompt"][-1]["content"].split()]


def spell(numbers):
    return " ".join(map(str, numbers))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The lists are so short that those drawn freely would repeat."""
    folder = tmp_path_factory.mktemp("lists")
    with pytest.raises(SystemExit, match="0"):
        main(["data", "selection_sort", "--output-dir", str(folder), "--lengths", "4", "5"])
    return {path.stem: pyarrow.parquet.read_table(path).to_pylist() for path in folder.iterdir()}


def test_no_set_of_numbers_comes_twice(written):
    sets = [frozenset(numbers_of(row)) for rows in written.values() for row in rows]
    assert len(set(sets)) == len(sets)
    assert len(written["test"]) >= 500


def test_the_lists_have_the_lengths_asked_for(written):
    lengths = {split: {len(numbers_of(row)) for row in rows} for split, rows in written.items()}
    assert lengths == {"train": {4, 5}, "test": {4, 5}, "sft": {4, 5}}


def test_the_truth_is_the_sorted_list_and_never_the_question(written):
    for row in written["test"] + written["train"]:
        assert row["reward_model"]["ground_truth"] == spell(sorted(numbers_of(row))) != spell(numbers_of(row))


def test_the_rows_are_the_same_each_time(written):
    assert splits(4, 5) == written


def test_sft_shows_responses_with_full_marks(written):
    assert worked_solution([47, 12, 30]) == f"{STEPS}Answer: 12 30 47"
    for row in written["sft"][:60]:
        assert selection_sort(row["response"], row["reward_model"]["ground_truth"])["score"] == 1


@pytest.mark.parametrize("lengths", [(3, 6), (6, 41), (8, 6)])
def test_impossible_lengths_are_refused(lengths):
    with pytest.raises(InputError, match="--lengths"):
        splits(*lengths)


@pytest.mark.parametrize(
    ("response", "correct", "steps"),
    [
        ("Answer: 12 30 47", 1, 0),
        ("12 | 30, 47\n\n30 | 47\n47\nThe answer is 12, 30, 47.", 1, 1),
        (f"{STEPS}Answer: 12 47 30", 0, 1),
        (f"{STEPS}Answer: 12 30 47 or 12 47 30", 0, 1),
        (f"{STEPS}Answer: -12 30 47", 0, 1),
        (f"{STEPS}Answer: 12.30 47", 0, 1),
        (f"{STEPS}{STEPS}Answer: 12 30 47", 1, 0.5),
        ("Take 1, leaving 2 3\nTake 2, leaving 3\nTake 3, leaving nothing\nAnswer: 1 2 3", 0, 0),
        ("Take 12, leaving 12 12\nTake 12, leaving 12\nTake 12, leaving nothing\nAnswer: 12", 0, 1 / 3),
        ("Let me see.\nStill thinking.\nAnswer: 12 30 47", 1, 0),
        ("", 0, 0),
    ],
)
def test_half_is_for_the_answer_and_half_for_the_steps(response, correct, steps):
    assert selection_sort(response, "12 30 47") == {"score": (correct + steps) / 2, "correct": correct, "steps": steps}


def test_each_slip_costs_its_own_step():
    """A sorter slips at random and carries on. The expected score counts its slips, and does not read its text."""
    draw = random.Random(0)
    for _ in range(300):
        left = draw.sample(range(1, 100), draw.randint(2, 12))
        truth = sorted(left)
        taken = []
        lines = []
        slips = 0
        while left:
            slip = draw.choice([None] * 12 + ["larger", "lost", "invented"]) if len(left) > 1 else None
            slips += slip is not None
            taken.append(max(left) if slip == "larger" else min(left))
            left.remove(taken[-1])
            draw.shuffle(left)
            if slip == "lost":
                left.pop()
            lines.append(f"Take {taken[-1]}, leaving {spell([*left, 0] if slip == 'invented' else left)}")
        result = selection_sort("\n".join([*lines, f"Answer: {spell(taken)}"]), spell(truth))
        assert result["correct"] == (taken == truth)
        assert result["score"] == pytest.approx(((taken == truth) + (len(lines) - slips) / len(truth)) / 2)


@pytest.mark.parametrize("truth", ["30 12", "10 9", "12, 30", "1.5 2", ""])
def test_a_truth_that_is_no_rising_row_is_refused(truth):
    with pytest.raises(ValueError, match="rising order"):
        ascending(truth)
