"""data.weights."""

import math
from array import array
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranks import configure
from saving import generated

from rlmega.config.schema import DataConfig
from rlmega.data.mixing import Census, EarlierMix, Mixture
from rlmega.data.order import PromptStream
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.trainer.preflight import preflight

WEIGHTS = st.dictionaries(st.sampled_from("abcde"), st.sampled_from([0, 0.1, 0.25, 1, 2, 3, 7, 99]), min_size=1)


@given(WEIGHTS.filter(lambda weights: any(weights.values())), st.integers(1, 12), st.randoms())
def test_every_step_has_its_shares_and_the_roundings_even_out(weights, size, random):
    total = sum(Fraction(str(weight)) for weight in weights.values())
    shares = {source: Fraction(str(weight)) / total for source, weight in weights.items()}
    mixture = Mixture(weights, size)
    places = [mixture.at(place) for place in range(30 * size)]
    so_far = Counter()
    for step in range(30):
        counts = Counter(source for source, _ in places[step * size : (step + 1) * size])
        so_far += counts
        for source, share in shares.items():
            assert math.floor(share * size) <= counts[source] <= math.ceil(share * size)
            assert abs(so_far[source] - share * size * (step + 1)) < 1.5
    for source in so_far:
        assert [number for own, number in places if own == source] == list(range(so_far[source]))
    resumed = Mixture(dict(reversed(weights.items())), size)
    for place in random.sample(range(len(places)), 5):
        assert resumed.at(place) == places[place]


@given(
    st.lists(
        st.tuples(WEIGHTS.filter(lambda weights: any(weights.values())), st.integers(1, 6), st.integers(0, 25)),
        min_size=1,
        max_size=4,
    )
)
def test_under_new_weights_each_source_goes_on_where_it_was(phases):
    """Each phase is a start of the run, which may stop within a step, as a stream does."""
    rows = [(source, number) for source in "abcde" for number in range(100)]
    census = Census({source: array("I", range(100 * n, 100 * n + 100)) for n, source in enumerate("abcde")})
    earlier = []
    drawn = []
    for weights, size, count in phases:
        stream = PromptStream(
            rows, DataConfig(prompts_per_step=size, weights=weights, shuffle=False), 0, census, earlier
        )
        assert list(map(stream.at, range(len(drawn)))) == drawn  # for the places that were open
        new = [stream.at(len(drawn) + index) for index in range(count)]
        assert all(weights.get(source) for source, _ in new)
        drawn += new
        earlier = [*earlier, EarlierMix(weights, size, len(drawn))]
    for source, count in Counter(source for source, _ in drawn).items():
        assert [number for own, number in drawn if own == source] == list(range(count))


def test_weights_that_come_or_go_do_not_start_the_data_over():
    rows = [f"{source}{number}" for number in range(50) for source in "ab"]
    census = Census({"a": array("I", range(0, 100, 2)), "b": array("I", range(1, 100, 2))})
    weights = {"a": 1, "b": 1}
    for before, now in (({}, weights), (weights, {})):
        config = DataConfig(prompts_per_step=4, weights=now, shuffle=False)
        assert PromptStream(rows, config, 0, census, [EarlierMix(before, 4, 40)]).batch(11) == rows[40:44]


def test_each_source_has_passes_of_its_own_and_a_small_one_repeats():
    rows = [*"aAbBc", *range(40)]
    census = Census({"small": array("I", range(5)), "large": array("I", range(5, 45))})
    stream = PromptStream(rows, DataConfig(prompts_per_step=8, weights={"small": 3, "large": 1}), 0, census)
    drawn = [row for step in range(1, 21) for row in stream.batch(step)]
    small = [row for row in drawn if isinstance(row, str)]
    passes = [small[start : start + 5] for start in range(0, 120, 5)]
    assert all(sorted(each) == sorted(rows[:5]) for each in passes) and len(set(map(tuple, passes))) > 10
    assert sorted(row for row in drawn if isinstance(row, int)) == list(range(40))
    assert [sum(isinstance(row, int) for row in drawn[start : start + 4]) for start in (0, 4)] == [1, 1]
    refills = [row for step in range(200) for row in stream.refill(step, 1, 8)]
    assert sum(isinstance(row, str) for row in refills) / len(refills) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"sums": 1, "sum": 1}, "'sum', which no training row has. Did you mean sums?"),
        ({"sums": 0}, "Every weight in data.weights is 0"),
        ({"sums": "3"}, "must be a number of 0 or more"),
        ({"sums": -1}, "must be a number of 0 or more"),
        ({"sums": True}, "must be a number of 0 or more"),
        ({2024: 1}, "no weight for the data_source 'sums'"),
    ],
)
def test_weights_that_do_not_fit_the_data_are_refused(tmp_path, llama, weights, message):
    settings = generated(tmp_path, llama) | {"data.weights": weights}
    if 2024 in weights:
        with settings["data.train_files"].open("a") as file:
            file.write('{"prompt": "Hi", "data_source": "2024"}')
    with pytest.raises(InputError) as refusal:
        preflight(configure(tmp_path / "run", settings), Placement())
    assert message in str(refusal.value)
