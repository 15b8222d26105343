"""Advantages, losses and KL against verl's values (data/algorithm_values.json) and cases worked by hand."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from rlmega.algorithms.advantages import ADVANTAGES, Episodes, overlong_penalties, value_targets
from rlmega.algorithms.kl import kl_estimate, next_kl_coef
from rlmega.algorithms.losses import POLICY_LOSSES, token_weights, value_loss
from rlmega.algorithms.schedule import learning_rate
from rlmega.config.rl import ADVANTAGE_NAMES, AGGREGATIONS, KL_ESTIMATORS, LOSS_NAMES, AlgorithmConfig
from rlmega.config.schema import RoleConfig

VALUES = json.loads((Path(__file__).parents[1] / "data/algorithm_values.json").read_text())
INPUTS = VALUES["inputs"]
LENGTHS = torch.tensor([sum(mask) for mask in INPUTS["mask"]])


def flat(ragged):
    """The tokens that carry loss, back to back."""
    kept = itertools.compress(itertools.chain(*ragged), itertools.chain(*INPUTS["mask"]))
    return torch.tensor(list(kept), dtype=torch.float64)


def episodes(scores, lengths, groups, values=None):
    lengths = torch.as_tensor(lengths)
    rewards = torch.zeros(int(lengths.sum()), dtype=torch.float64)
    rewards[lengths.cumsum(0) - 1] = torch.tensor(scores, dtype=torch.float64)
    return Episodes(rewards, lengths, torch.tensor(groups), values)


def assert_equal(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype), atol=1e-7, rtol=1e-7)


def verl_episodes():
    return episodes(INPUTS["score"], LENGTHS, INPUTS["group"], flat(INPUTS["old_values"]))


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.99, 0.95)])
def test_gae(gamma, lam):
    config = AlgorithmConfig(gamma=gamma, lam=lam)
    expected = VALUES["advantages"][f"gae gamma={gamma} lambda={lam} (from old_values)"]
    assert_equal(ADVANTAGES["gae"](verl_episodes(), config), flat(expected["advantages"]))
    assert_equal(value_targets(verl_episodes(), config), flat(expected["returns"]))


@pytest.mark.parametrize(("name", "normalize"), [("grpo", True), ("grpo without std", False)])
def test_grpo(name, normalize):
    found = ADVANTAGES["grpo"](verl_episodes(), AlgorithmConfig(normalize_std=normalize))
    assert_equal(found, flat(VALUES["advantages"][name]))


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_ppo_loss(aggregation):
    expected = VALUES["policy_loss"][f"ppo {aggregation}"]
    logprobs = flat(INPUTS["logprobs"]).requires_grad_()
    inputs = flat(INPUTS["old_logprobs"]), flat(INPUTS["token_advantages"]), AlgorithmConfig(clip_high=0.28)
    terms, statistics = POLICY_LOSSES["ppo"](logprobs, *inputs)
    loss = terms @ token_weights(aggregation, LENGTHS, len(LENGTHS), len(terms), horizon=9)
    assert_equal(loss, expected["loss"])
    assert_equal(torch.autograd.grad(loss, logprobs)[0], flat(expected["d_logprobs"]))
    for name in ("pg_clipfrac", "pg_clipfrac_lower", "ppo_kl"):
        assert_equal(statistics[name].double().mean(), expected[f"actor/{name}"])


@pytest.mark.parametrize("name", ["rloo", "reinforce++ gamma=0.99", "remax"])
def test_other_advantages(name):
    batch = verl_episodes()
    batch.baselines = torch.tensor(INPUTS["greedy_score"], dtype=torch.float64)
    assert_equal(ADVANTAGES[name.split()[0]](batch, AlgorithmConfig(gamma=0.99)), flat(VALUES["advantages"][name]))


@pytest.mark.parametrize(("name", "aggregation"), [("gspo", "seq-mean-token-mean"), ("cispo", "token-mean")])
def test_other_losses(name, aggregation):
    expected = VALUES["policy_loss"][f"{name} {aggregation}"]
    logprobs = flat(INPUTS["logprobs"]).requires_grad_()
    old = flat(INPUTS["old_logprobs"])
    advantages = flat(INPUTS["token_advantages"])
    more = []
    if name == "gspo":
        advantages = torch.tensor(INPUTS["sequence_advantages"], dtype=torch.float64).repeat_interleave(LENGTHS)
        more = [torch.cat([part.mean().expand_as(part) for part in (logprobs.detach() - old).split(LENGTHS.tolist())])]
    terms, statistics = POLICY_LOSSES[name](logprobs, old, advantages, AlgorithmConfig(clip_high=0.28), *more)
    loss = terms @ token_weights(aggregation, LENGTHS, len(LENGTHS), len(terms), horizon=9)
    assert_equal(loss, expected["loss"])
    assert_equal(torch.autograd.grad(loss, logprobs)[0], flat(expected["d_logprobs"]))
    for label in ("pg_clipfrac", "ppo_kl"):
        assert_equal(statistics[label].double().mean(), expected[f"actor/{label}"])


def test_the_config_names_every_advantage_and_loss():
    assert (tuple(ADVANTAGES), tuple(POLICY_LOSSES)) == (ADVANTAGE_NAMES, LOSS_NAMES)


def test_the_overlong_penalty_worked_by_hand():
    config = AlgorithmConfig(overlong_buffer=4, overlong_penalty=2)
    assert overlong_penalties(torch.tensor([1, 16, 17, 19, 20, 30]), 20, config).tolist() == [0, 0, 0.5, 1.5, 2, 2]


def test_value_loss():
    expected = VALUES["value_loss token-mean"]
    values = flat(INPUTS["values"]).requires_grad_()
    terms, statistics = value_loss(values, flat(INPUTS["old_values"]), flat(INPUTS["returns"]), clip=0.5)
    assert_equal(terms.mean(), expected["loss"])
    assert_equal(statistics["vf_clipfrac"].double().mean(), expected["clipfrac"])
    assert_equal(torch.autograd.grad(terms.mean(), values)[0], flat(expected["d_values"]))


@pytest.mark.parametrize("estimator", KL_ESTIMATORS)
def test_kl(estimator):
    found = kl_estimate(estimator, flat(INPUTS["logprobs"]), flat(INPUTS["ref_logprobs"]))
    assert_equal(found, flat(VALUES["kl"][estimator]))


def test_returns_of_uneven_samples_worked_by_hand():
    values = torch.tensor([0.5, 0.2, 0.4, 0.6, -1.0, 0.0], dtype=torch.float64)
    batch = episodes([1.0, 2.0, 3.0], [1, 3, 2], [7, 2, 7], values)
    # Backwards, return = reward + gamma x ((1 - lambda) x next value + lambda x next return).
    assert_equal(value_targets(batch, AlgorithmConfig(gamma=0.5, lam=0.5)), [1, 0.2625, 0.65, 2, 0.75, 3])


def test_equal_rewards_give_exactly_zero_and_a_group_of_one_stays_finite():
    found = ADVANTAGES["grpo"](episodes([0.35] * 7 + [0.8], [1] * 8, [0] * 7 + [1]), AlgorithmConfig())
    assert found.tolist() == [0] * 7 + [0.8]


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_the_last_survivor_of_a_group_has_no_advantage(name):
    batch = episodes([10.0, 0.8], [1, 1], [0, 1])
    batch.thinned = torch.tensor([True, False])
    assert ADVANTAGES[name](batch, AlgorithmConfig()).tolist() == [0, 0.8]


@pytest.mark.parametrize(("kl", "factor"), [(0.1, 1.0), (0.11, 1.01), (5.0, 1.02), (0.0, 0.98)])
def test_the_kl_coefficient_moves_towards_its_target(kl, factor):
    config = AlgorithmConfig(kl_target=0.1, kl_horizon=1000)
    assert next_kl_coef(0.5, kl, 100, config) == pytest.approx(0.5 * factor)
    assert next_kl_coef(0.5, kl, 100, AlgorithmConfig()) == 0.5


def test_warm_up_then_constant_or_cosine():
    def rates(**settings):
        return [learning_rate(RoleConfig(lr=1.0, lr_warmup_steps=2, **settings), step, 5) for step in range(1, 6)]

    assert rates() == [0.5, 1, 1, 1, 1]
    assert rates(lr_schedule="cosine", min_lr=0.2) == pytest.approx([0.5, 1, 1, 0.8, 0.4])
