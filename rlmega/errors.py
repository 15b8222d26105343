"""The errors that reach the user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class RlmegaError(Exception):
    """The message names the cause and, where there is one, the fix."""


class InputError(RlmegaError):
    """A config, data file, model or layout that cannot work."""


class RunError(RlmegaError):
    """Something failed while the job ran."""


class UsageError(RunError):
    """A loop has used the API in a way that cannot work."""


class PluginError(Exception):
    """A user's function has raised its `__cause__`. The message is the key that names the function."""


class SharedError(RunError):
    """Every rank raises it at the same point, so they can still save a checkpoint together."""


class RolloutError(SharedError):
    """The rollout engine failed. The trainer's own state is whole."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
