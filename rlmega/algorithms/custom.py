"""Finds an advantage or a loss by name or as `file.py:name`, and tries a user's own before training."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlmega.algorithms.advantages import ADVANTAGES, Episodes
from rlmega.algorithms.losses import POLICY_LOSSES, Terms
from rlmega.config.checks import require
from rlmega.config.rl import AlgorithmConfig
from rlmega.errors import InputError, first_line
from rlmega.support.plugins import load_function

_TAKEN = {"loss", "pg_loss", "kl_loss", "entropy", "grad_norm", "lr", "skipped_updates"}  # by the trainer's metrics


def find_advantage(config: AlgorithmConfig) -> Callable[[Episodes, AlgorithmConfig], Tensor]:
    return ADVANTAGES.get(config.advantage) or load_function(config.advantage, "algorithm.advantage")


class PolicyLoss:
    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._function = POLICY_LOSSES.get(config.loss) or load_function(config.loss, "algorithm.loss")
        self.by_sequence = "sequence_log_ratio" in inspect.signature(self._function).parameters

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sequence_log_ratio: Tensor) -> Terms:
        more = {"sequence_log_ratio": sequence_log_ratio} if self.by_sequence else {}
        result: Any = self._function(logprobs, old_logprobs, advantages, self._config, **more)
        return result if isinstance(result, tuple) else (result, {})


def check_advantage(config: AlgorithmConfig, ranks: int) -> None:
    function = find_advantage(config)
    name = f"algorithm.advantage {config.advantage}"
    rewards = torch.tensor([1, 0, 0, 0.5, 0, -1, 0, 2], dtype=torch.float64)
    lengths = torch.tensor([1, 3, 2, 2])
    groups = torch.tensor([4, 4, 9, 9])
    for samples in (4, 0) if ranks > 1 else (4,):  # a replica may be left with no sample
        tokens = int(lengths[:samples].sum())
        episodes = Episodes(rewards[:tokens].clone(), lengths[:samples], groups[:samples])
        _check_vector(_try(name, tokens, function, episodes, config), tokens, name)


def check_loss(config: AlgorithmConfig, ranks: int) -> None:
    loss = PolicyLoss(config)
    name = f"algorithm.loss {config.loss}"
    inputs = torch.tensor(
        [[-1.0, -0.2, -3.0, -2.0], [-1.1, -0.9, -2.0, -2.0], [1.0, -0.5, 0.0, 2.0], [0.1, 0.1, 0.1, 0]]
    )

    def values_and_gradient(tokens: int) -> Tensor:
        logprobs = inputs[0, :tokens].clone().requires_grad_()
        result = _try(name, tokens, loss, logprobs, *inputs[1:, :tokens].clone())
        require(len(result) == 2 and isinstance(result[1], dict), f"{name} must return losses, or losses and a dict.")
        _check_vector(result[0], tokens, name)
        for label, statistic in result[1].items():
            require(label not in _TAKEN, f"{name} logs {label!r}, which the trainer logs too. Rename it.")
            _check_vector(statistic, tokens, f"{name}, in its statistic {label!r},")
        require(result[0].requires_grad, f"{name} has no gradient. Compute it from `logprobs`, with torch.")
        return torch.stack([result[0], *torch.autograd.grad(result[0].sum(), logprobs)])

    whole = values_and_gradient(4)
    for tokens in (2, 0) if ranks > 1 else (2,):
        require(
            torch.allclose(values_and_gradient(tokens), whole[:, :tokens], atol=1e-5),
            f"{name} gives a token a loss that depends on other tokens, but it is called on arbitrary spans of them. "
            "Move sums and means into an advantage function, or take the argument `sequence_log_ratio`.",
        )


def _try(name: str, tokens: int, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(
            f"{name} fails on a trial batch of {tokens} tokens: {type(error).__name__}: {first_line(error)}. "
            "docs/algorithms.md shows what it is given."
        ) from None


def _check_vector(value: Any, tokens: int, name: str) -> None:
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    require(
        isinstance(value, Tensor) and value.shape == (tokens,),
        f"{name} returns {found} for {tokens} tokens. Return a tensor with one value a token.",
    )
    require(bool(value.isfinite().all()), f"{name} returns values that are not finite on a trial batch.")
