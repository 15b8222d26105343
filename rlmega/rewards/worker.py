"""One scoring process: `python -m rlmega.rewards.worker FD`. It answers one request at a time on that socket."""

import asyncio
import inspect
import logging
import math
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from rlmega.errors import InputError
from rlmega.plugins import load_function
from rlmega.rank import end_with_parent
from rlmega.rewards import scorers

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass
class Score:
    value: float | None  # None if scoring failed
    extras: dict[str, float] = field(default_factory=dict)
    error: str | None = None


def serve(connection: Connection) -> None:
    """Replies are plain tuples, since this module is __main__ here and its classes would not unpickle."""
    reference, kwargs = connection.recv()
    try:
        function = _load(reference, kwargs)
    except InputError as error:
        return connection.send(str(error))
    connection.send(None)
    with asyncio.Runner() as runner:  # one loop throughout, so that an async scorer may keep its clients
        while True:
            arguments = connection.recv()
            try:
                result = function(**arguments, **kwargs)
                reply: tuple[Any, ...] = _read(runner.run(result) if inspect.iscoroutine(result) else result)
            except Exception as error:
                traceback.print_exc()
                reply = None, {}, f"{type(error).__name__}: {error!s:.300}"
            connection.send(reply)


def _load(reference: str | None, kwargs: dict[str, Any]) -> Callable[..., Any]:
    if reference is None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that the time limit is ours, not its own
        return scorers.by_data_source
    function = load_function(reference, "reward.function")
    try:
        inspect.signature(function).bind(**dict.fromkeys(ARGUMENTS), **kwargs)
    except TypeError as error:
        raise InputError(
            f"reward.function {reference} must take the keywords {', '.join([*ARGUMENTS, *kwargs])}: {error}."
        ) from None
    return function


def _read(result: Any) -> tuple[float, dict[str, float]]:
    numbers = {str(k): _finite(v) for k, v in (result if isinstance(result, dict) else {"score": result}).items()}
    if (score := numbers.pop("score", None)) is None:
        raise ValueError(f"the scorer returned {result!r:.100}, not a finite number or a dict with one under 'score'")
    return score, {name: value for name, value in numbers.items() if value is not None}


def _finite(value: Any) -> float | None:
    try:
        return float(value) if not isinstance(value, str | bytes) and math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None


if __name__ == "__main__":
    end_with_parent(0, closing=int(sys.argv[1]))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a scorer that reads its input must not wait for ever
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()  # the trainer has gone
