"""Advantage estimators. Each is one function from `Episodes` to one advantage a token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlmega.batch.grouped import Grouped
from rlmega.config.rl import AlgorithmConfig


@dataclass
class Episodes(Grouped):
    """One replica's samples. A group is never split between replicas."""

    rewards: Tensor  # [tokens], the samples back to back; a sample's score is on its last token
    lengths: Tensor  # [samples], each at least 1
    groups: Tensor  # [samples]
    values: Tensor | None = None  # [tokens], the critic's estimate before each token is chosen
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor  # sums a tensor over all replicas
    baselines: Tensor | None = None  # [samples], the score of the greedy response to the same prompt
    thinned: Tensor | None = None  # [samples], whether the sample's group has lost one to a failure


def grpo(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    """Each sample against its group. A group of one has no baseline, so its advantage is its reward."""
    scores, centred, size = _against_group(episodes)
    if config.normalize_std:
        centred /= (episodes.per_group(centred**2) / (size - 1).clamp(min=1)).sqrt() + 1e-6
    return torch.where(size > 1, centred, _alone(episodes, scores))[episodes.sample]


def rloo(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    """Each sample against the mean of the others in its group, if there are any."""
    scores, centred, size = _against_group(episodes)
    return torch.where(size > 1, centred * size / (size - 1), _alone(episodes, scores))[episodes.sample]


def _alone(episodes: Episodes, scores: Tensor) -> Tensor:
    """The advantage in a group of one. The last survivor of a larger group gets none, or failures would add reward."""
    return scores if episodes.thinned is None else scores * ~episodes.thinned


def _against_group(episodes: Episodes) -> tuple[Tensor, Tensor, Tensor]:
    """[samples] each: the score, the score less its group's mean, and the size of the group."""
    scores = episodes.per_sample(episodes.rewards)
    size = episodes.per_group(torch.ones_like(scores))
    # Counting from the group's best makes equal scores cancel exactly; their mean would round.
    centred = scores - episodes.per_group(scores, "amax")
    return scores, centred - episodes.per_group(centred) / size, size


def reinforce_plus_plus(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    """The discounted reward still to come, whitened over the whole step."""
    return whiten(discounted_sums(episodes.rewards, episodes.sample, config.gamma), episodes.total)


def remax(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    """The reward still to come, against the score of the greedy response."""
    assert episodes.baselines is not None
    return discounted_sums(episodes.rewards, episodes.sample, 1.0) - episodes.baselines[episodes.sample]


def gae(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    """Generalised advantage estimation, whitened over the whole step."""
    return whiten(_raw_gae(episodes, config), episodes.total)


def value_targets(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    """The lambda-returns that the critic learns."""
    assert episodes.values is not None
    return _raw_gae(episodes, config) + episodes.values


def _raw_gae(episodes: Episodes, config: AlgorithmConfig) -> Tensor:
    assert episodes.values is not None
    following = episodes.values.roll(-1)
    following[episodes.lengths.cumsum(0) - 1] = 0
    surprise = episodes.rewards + config.gamma * following - episodes.values
    return discounted_sums(surprise, episodes.sample, config.gamma * config.lam)


def overlong_penalties(lengths: Tensor, budget: int, config: AlgorithmConfig) -> Tensor:
    """DAPO's soft limit on the length: 0 until the budget's last `overlong_buffer` tokens, then rising evenly."""
    return config.overlong_penalty * (1 - (budget - lengths) / config.overlong_buffer).clamp(0, 1)


def discounted_sums(terms: Tensor, sample: Tensor, discount: float) -> Tensor:
    """out[t] = terms[t] + discount * out[t + 1] within each sample. Every pass doubles the terms covered."""
    sums = terms.clone()
    reach = 1
    while True:
        same = sample[:-reach] == sample[reach:]
        if not same.any():
            return sums
        sums[:-reach] += torch.where(same, discount**reach * sums[reach:], 0)
        reach *= 2


def moments(tokens: Tensor, total: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased variance over all replicas."""
    count, amount = total(torch.stack([tokens.new_tensor(len(tokens)), tokens.sum()]))
    mean = amount / count.clamp(min=1)
    return mean, total(((tokens - mean) ** 2).sum()) / (count - 1).clamp(min=1)


def whiten(tokens: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    mean, variance = moments(tokens, total)
    return (tokens - mean) * (variance + 1e-8).rsqrt()


ADVANTAGES: dict[str, Callable[[Episodes, AlgorithmConfig], Tensor]] = {
    "grpo": grpo,
    "gae": gae,
    "rloo": rloo,
    "reinforce++": reinforce_plus_plus,
    "remax": remax,
}
