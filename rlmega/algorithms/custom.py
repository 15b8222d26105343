"""Finds an advantage or a loss by name or as `file.py:name`, and gives a loss the arguments that it asks for."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from rlmega.algorithms.advantages import ADVANTAGES, Episodes
from rlmega.algorithms.losses import POLICY_LOSSES, Terms
from rlmega.batch.outputs import Span
from rlmega.config import Config
from rlmega.config.rl import AlgorithmConfig
from rlmega.errors import PluginError, RlmegaError, UsageError
from rlmega.support.plugins import load_function
from rlmega.support.secrets import revealed

_POSITIONAL = ("logprobs", "old_logprobs", "advantages", "config")
_NOT_COLUMNS = ("logprobs", "full_logprobs", "old_logprobs", "config", "entropy", "custom")
_ALIASES = {"ref_logprobs": "ref"}
_COLUMNS = ("ref", "rollout_logprobs", "staleness", "rewards", "values", "returns", "sequence_log_ratio")
_NAMED = {*_POSITIONAL, *_NOT_COLUMNS, *_ALIASES, *_COLUMNS}


def find_advantage(config: AlgorithmConfig) -> Callable[[Episodes, AlgorithmConfig], Tensor | dict[str, Tensor]]:
    return ADVANTAGES.get(config.advantage) or load_function(config.advantage, "algorithm.advantage")


@contextlib.contextmanager
def blaming(key: str) -> Iterator[None]:
    """Goes around a call of the function that `key` names."""
    try:
        yield
    except RlmegaError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(key) from error


class LossByName:
    """The function that algorithm.loss names, called on a span.

    Arguments go by name. Among the first four, a name that means nothing stands for the usual argument at its place,
    and so do all four if the first is such a name and none is `logprobs`.
    """

    def __init__(self, config: Config) -> None:
        algorithm = config.algorithm
        self._function = POLICY_LOSSES.get(algorithm.loss) or load_function(algorithm.loss, "algorithm.loss")
        self._settings = {"config": algorithm, "custom": revealed(config.custom)}

        parameters = list(inspect.signature(self._function).parameters.values())
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        leading = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)][:4]
        takes_any = any(each.kind == each.VAR_POSITIONAL for each in parameters)
        names = [each.name for each in leading]
        by_place = takes_any or (len(names) == 4 and names[0] not in _NAMED and "logprobs" not in names)
        in_order = len(names) == 4 and all(
            name == usual or name not in _NAMED for name, usual in zip(names, _POSITIONAL, strict=True)
        )
        self._leading = _POSITIONAL if by_place else names if in_order else ()
        by_name = [each for each in named if not (self._leading and each in leading)]
        self._required = [each.name for each in by_name if each.default is each.empty]
        self._optional = [each.name for each in by_name if each.default is not each.empty]

    @property
    def required_columns(self) -> list[str]:
        return [_ALIASES.get(name, name) for name in self._required if name not in _NOT_COLUMNS]

    def asks_for(self, column: str) -> bool:
        return column in (_ALIASES.get(name, name) for name in self._required + self._optional)

    def __call__(self, span: Span) -> Terms:
        present = [name for name in self._optional if name in _NOT_COLUMNS or _ALIASES.get(name, name) in span]
        keywords = {name: self._argument(name, span) for name in self._required + present}
        leading = [name if name in span else usual for name, usual in zip(self._leading, _POSITIONAL, strict=False)]
        result: Any = self._function(*(self._argument(name, span) for name in leading), **keywords)
        return result if isinstance(result, tuple) else (result, {})

    def _argument(self, name: str, span: Span) -> Any:
        if name in self._settings:
            return self._settings[name]
        if name in span.tensors:
            return span.tensors[name]
        if name == "old_logprobs":
            return old_logprobs(span)
        return span[_ALIASES.get(name, name)]


def old_logprobs(span: Span) -> Tensor:
    """A step's first update needs no such column, since the policy that it runs is still the old one."""
    if "old_logprobs" in span:
        return span["old_logprobs"]
    if not span.first_update:
        raise UsageError(
            "The weights have moved in this step, so the ratio needs the column old_logprobs. "
            'Before the first update, set batch["old_logprobs"] = run.actor.logprobs(batch).'
        )
    return span.logprobs.detach()
