"""Tries a user's advantage and loss on a small batch, before any weights load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlmega.algorithms.advantages import Episodes
from rlmega.algorithms.custom import LossByName, find_advantage
from rlmega.batch.batch import Batch
from rlmega.batch.outputs import Outputs, Span
from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.rl import ADVANTAGE_NAMES, LOSS_NAMES
from rlmega.errors import InputError, did_you_mean, first_line

_TAKEN = {"loss", "pg_loss", "kl_loss", "entropy", "grad_norm", "lr", "skipped_updates"}  # by the trainer's metrics
_LOGPROBS = [-1.0, -0.2, -3.0, -2.0]
_COLUMNS = {
    "old_logprobs": [-1.1, -0.9, -2.0, -2.0],
    "rollout_logprobs": [-1.2, -0.8, -2.1, -2.0],
    "staleness": [1.0, 0.0, 0.0, 0.0],
    "ref": [-0.9, -0.4, -2.5, -2.2],
    "rewards": [0.0, 1.0, 0.0, 0.5],
    "advantages": [1.0, -0.5, 0.0, 2.0],
    "sequence_log_ratio": [0.1, 0.1, 0.1, 0.0],
}
_CRITICS_COLUMNS = {"values": [0.2, 0.4, 0.1, 0.3], "returns": [1.0, 1.0, 0.5, 0.5]}


def try_plugins(config: Config, ranks: int) -> None:
    """Raises InputError."""
    columns = {name: torch.tensor(values) for name, values in _COLUMNS.items()}
    if config.has_critic:
        columns |= {name: torch.tensor(values) for name, values in _CRITICS_COLUMNS.items()}
    if config.algorithm.advantage not in ADVANTAGE_NAMES:
        columns = _try_advantage(config, ranks) | columns
    if config.algorithm.loss not in LOSS_NAMES:
        _try_loss(config, ranks, columns)


def _try_advantage(config: Config, ranks: int) -> dict[str, Tensor]:
    """Returns the start of each column that it makes."""
    function = find_advantage(config.algorithm)
    name = f"algorithm.advantage {config.algorithm.advantage}"
    rewards = torch.tensor([1, 0, 0, 0.5, 0, -1, 0, 2], dtype=torch.float64)
    lengths = torch.tensor([1, 3, 2, 2])
    groups = torch.tensor([4, 4, 9, 9])
    for samples in (0, 4) if ranks > 1 else (4,):  # a replica may be left with no sample
        tokens = int(lengths[:samples].sum())
        episodes = Episodes(rewards[:tokens].clone(), lengths[:samples], groups[:samples])
        result = _try(name, tokens, function, episodes, config.algorithm)
        columns = result if isinstance(result, dict) and "advantages" in result else {"advantages": result}
        for column in columns.values():
            _check_vector(column, tokens, name)
    return {label: column[: len(_LOGPROBS)] for label, column in columns.items()}


def _try_loss(config: Config, ranks: int, columns: dict[str, Tensor]) -> None:
    loss = LossByName(config)
    name = f"algorithm.loss {config.algorithm.loss}"
    if not config.loop.built_in:  # a user's loop may assign any column
        columns = dict.fromkeys(loss.required_columns, torch.ones(len(_LOGPROBS))) | columns
    for column in loss.required_columns:
        known = ["logprobs", "full_logprobs", "entropy", "ref_logprobs", "config", "custom", *columns]
        require(
            column in columns,
            f"{name} has the argument {column}, which this run cannot give.{did_you_mean(column, known)} "
            f"It has: {', '.join(known)}.",
        )

    def values_and_gradient(tokens: int) -> Tensor:
        logprobs = torch.tensor(_LOGPROBS[:tokens], requires_grad=True)
        batch = Batch([], [], replica=0)
        batch.columns = columns
        outputs = Outputs({"logprobs": logprobs, "full_logprobs": logprobs, "entropy": -logprobs / 2})
        span = Span(outputs, batch, torch.arange(tokens))
        result = _try(name, tokens, loss, span)
        require(len(result) == 2 and isinstance(result[1], dict), f"{name} must return losses, or losses and a dict.")
        losses, statistics = result
        _check_vector(losses, tokens, name)
        for label, statistic in statistics.items():
            require(label not in _TAKEN, f"{name} logs {label!r}, which the trainer logs too. Rename it.")
            _check_vector(statistic, tokens, f"{name}, in its statistic {label!r},")
        require(losses.requires_grad, f"{name} has no gradient. Compute it from `logprobs`, with torch.")
        return torch.stack([losses, *torch.autograd.grad(losses.sum(), logprobs)])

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
