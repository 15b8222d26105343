"""One scoring process, for one scorer: `python -m rlmega.rewards.worker FD`.

On that socket it gets the scorer's name and the settings, and answers with the reward.kwargs that the scorer takes, or
with an InputError. From then on it answers each `(number, arguments)` with `(number, Score)`. Once the scorer has
proved to be `async` it also sends ALIVE, and is then sent many requests at a time.
"""

import asyncio
import contextlib
import inspect
import os
import sys
import time
import types
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from rlmega.config.rl import RewardConfig
from rlmega.distributed.lifeline import end_with_parent
from rlmega.errors import InputError
from rlmega.rewards.score import Score, failure, read_score, read_scores
from rlmega.rewards.scorers import BUILT_IN
from rlmega.rewards.truth import for_function
from rlmega.support.plugins import ending_forks, load_function
from rlmega.support.secrets import revealed
from rlmega.support.threads import ThreadPerCall

ALIVE = "alive"
_ALWAYS = ("data_source", "solution_str", "ground_truth", "extra_info")
_IF_NAMED = ("truncated", "reasoning_open")
_OF_A_GROUP = ("data_source", "solution_strs", "ground_truth", "extra_info")
_IF_A_GROUP_NAMES = ("truncated", "scores")


def config_key(name: str, config: RewardConfig) -> str:
    """The key that names a user's scorer."""
    if name == config.group_function:
        return "reward.group_function"
    sources = [source for source, scorer in config.by_source.items() if scorer == name]
    return f"reward.by_source.{sources[0]}" if sources and name != config.function else "reward.function"


def too_slow(config: RewardConfig) -> str:
    return f"no answer in {config.timeout_s:g} s (reward.timeout_s)"


class _Scorer:
    """The function, with the arguments that it takes. Opening one raises InputError."""

    def __init__(self, name: str, config: RewardConfig) -> None:
        key = config_key(name, config)
        self._built_in = name in BUILT_IN
        self._function: Callable[..., Any] = BUILT_IN.get(name) or load_function(name, key, own_process=True)
        signature = inspect.signature(self._function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._of_a_group = name == config.group_function
        always, if_named = (_OF_A_GROUP, _IF_A_GROUP_NAMES) if self._of_a_group else (_ALWAYS, _IF_NAMED)
        self._names = [*always, *(word for word in if_named if word in signature.parameters)]
        self.kwargs = {
            word: value for word, value in revealed(config.kwargs).items() if takes_any or word in signature.parameters
        }
        for word in self._names:
            if word in self.kwargs:
                raise InputError(
                    f"reward.kwargs.{word}: a scorer is given its own {word} for each response. Remove it."
                )
        try:
            signature.bind(**dict.fromkeys(self._names), **self.kwargs)
        except TypeError as error:
            raise InputError(
                f"{key} {name} must take the keywords {', '.join(always)}, and get any others from reward.kwargs: "
                f"{error}."
            ) from None

    def start(self, arguments: dict[str, Any]) -> Score | Awaitable[Any]:
        """The score, or what an async scorer gives in its place."""
        if not self._built_in:
            arguments["ground_truth"] = for_function(arguments["ground_truth"])
        with ending_forks():
            try:
                result = self._function(**{name: arguments[name] for name in self._names}, **self.kwargs)
                return result if inspect.isawaitable(result) else self.read(result)
            except BaseException as error:
                return failure(error)

    def read(self, result: Any) -> Score:
        return read_scores(result, "the group function") if self._of_a_group else read_score(result, "the scorer")


@dataclass
class _Call:
    task: asyncio.Task[None]
    seconds: float = 0.0  # that count towards its time limit


class _AsyncServer:
    """Runs an async scorer's calls side by side, on one loop throughout, so that it may keep its clients."""

    def __init__(self, connection: Connection, scorer: _Scorer, config: RewardConfig) -> None:
        self._connection = connection
        self._scorer = scorer
        self._config = config
        self._calls: dict[int, _Call] = {}

    def run(self, number: int, first: Awaitable[Any]) -> None:
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        server = loop.create_task(self._serve(number, first))
        while not server.done():
            # These leave the loop from any task. Running it again hands them to the call that waits for that task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt), ending_forks():
                loop.run_until_complete(server)

    async def _serve(self, number: int, first: Awaitable[Any]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPerCall())
        loop.add_reader(self._connection.fileno(), self._receive)
        self._connection.send(ALIVE)
        self._begin(number, first)
        while True:
            await self._tick()

    def _receive(self) -> None:
        try:
            number, arguments = self._connection.recv()
        except (EOFError, ConnectionError):
            os._exit(0)  # the trainer has gone
        self._begin(number, self._scorer.start(arguments))

    def _begin(self, number: int, result: Score | Awaitable[Any]) -> None:
        if isinstance(result, Score):
            self._connection.send((number, result))
        else:
            self._calls[number] = _Call(asyncio.create_task(self._finish(number, result)))

    async def _finish(self, number: int, result: Awaitable[Any]) -> None:
        with ending_forks():
            try:
                score = self._scorer.read(await result)
            except BaseException as error:
                score = failure(error)
        if self._calls.pop(number, None):  # else it has been answered as too slow
            self._connection.send((number, score))

    async def _tick(self) -> None:
        """Keeps the time limits. Time in which the loop was blocked is shared out, since any call may have done it."""
        interval = min(0.1, self._config.timeout_s / 10)
        present = list(self._calls)
        start = time.monotonic()
        await asyncio.sleep(interval)
        blocked = time.monotonic() - start - interval
        crowd = len({*present, *self._calls})
        for number in self._calls.keys() & present:
            call = self._calls[number]
            call.seconds += interval + blocked / crowd
            if call.seconds > self._config.timeout_s:
                del self._calls[number]
                call.task.cancel()
                self._connection.send((number, Score(None, error=too_slow(self._config))))
        if self._calls:
            self._connection.send(ALIVE)


def serve(connection: Connection) -> None:
    name, config = connection.recv()
    try:
        scorer = _Scorer(name, config)
    except InputError as error:
        return connection.send(error)
    connection.send(list(scorer.kwargs))
    while True:  # outside any loop, since a sync scorer may run one of its own
        number, arguments = connection.recv()
        result = scorer.start(arguments)
        if not isinstance(result, Score):
            return _AsyncServer(connection, scorer, config).run(number, result)
        connection.send((number, result))


def _main(descriptor: int) -> None:
    end_with_parent(0, closing=descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a scorer that reads its input must not wait for ever
    connection = Connection(descriptor)
    # A process that the scorer starts must not answer, nor hide this one's end by holding the socket open.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    sys.modules["__main__"] = types.ModuleType("__main__")  # or each process that it spawns would import this file
    try:
        serve(connection)
    except (EOFError, ConnectionError):
        return  # the trainer has gone


if __name__ == "__main__":
    _main(int(sys.argv[1]))
