"""Python functions as tools, and the loop in which the model calls them."""

import asyncio
import inspect
import json
from collections.abc import Callable
from typing import Any

from rlmega.config.checks import require
from rlmega.config.rl import ToolsConfig
from rlmega.errors import InputError, first_line
from rlmega.rewards.score import describe
from rlmega.rollout.conversation import Conversation
from rlmega.rollout.formats import Call
from rlmega.rollout.guard import Limit, OutOfTime, run_guarded, unwrapped
from rlmega.support.plugins import load_function

_KEY = "rollout.tools.functions"
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
}


class _BadCall(Exception):
    """The message is for the model."""


class Toolbox:
    def __init__(self, config: ToolsConfig) -> None:
        """Raises InputError."""
        from transformers.utils import get_json_schema  # slow to import, and most runs have no tools

        self._config = config
        self._tools: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {}
        self.schemas: list[dict[str, Any]] = []  # for the chat template
        for reference in config.functions:
            function = load_function(reference, _KEY)
            try:
                self.schemas.append(get_json_schema(function))
            except Exception as error:  # its own have no common base
                raise InputError(
                    f"{_KEY}: {reference} needs type hints, and a docstring that describes each argument under "
                    f"`Args:`. {first_line(error)}"
                ) from None
            schema = self.schemas[-1]["function"]
            require(schema["name"] not in self._tools, f"{_KEY} has two tools named {schema['name']}. Rename one.")
            self._tools[schema["name"]] = function, schema["parameters"]["properties"]

    async def converse(self, chat: Conversation) -> None:
        """The model speaks, and its calls are answered, until it makes none or meets a limit."""
        calls = errors = 0
        while True:
            await chat.generate()
            found = chat.reply.calls
            if not found or chat.turns >= self._config.max_turns:
                break
            if not chat.truncated:
                results = await asyncio.gather(*(self._call(call, chat) for call in found))
                calls = calls + len(results)
                errors = errors + sum(failed for _, failed in results)
                chat.add(*({"role": "tool", "content": text} for text, _ in results))
            if chat.truncated:
                break
        chat.extras |= {"turns": chat.turns, "tool_calls": calls, "tool_errors": errors}

    async def _call(self, call: Call | None, chat: Conversation) -> tuple[str, bool]:
        """What goes back to the model, and whether it is an error."""
        failed = True
        try:
            function, arguments = self._checked(call, chat)
            result = await run_guarded(_run(function, arguments), Limit(self._config.timeout_s))
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
            failed = False
        except (_BadCall, OutOfTime) as error:
            text = f"Error: {error}"
        except Exception as error:
            text = f"Error: {describe(unwrapped(error))}"
        most = self._config.max_output_chars
        return text if len(text) <= most else f"{text[:most]}... (cut)", failed

    def _checked(self, call: Call | None, chat: Conversation) -> tuple[Callable[..., Any], dict[str, Any]]:
        if not call:
            raise _BadCall(f"write a call as {chat.call_example}")
        name, arguments = call
        offered = [tool["function"]["name"] for tool in chat.tools]  # a row may have only some of the run's
        if name not in offered:
            raise _BadCall(f"there is no tool {name}. The tools are: {', '.join(offered)}")
        function, parameters = self._tools[name]
        for key, value in arguments.items():
            wanted = parameters.get(key, {})
            kinds = _TYPES.get(str(wanted.get("type")), (type(value),))
            if type(value) not in kinds and not (value is None and wanted.get("nullable")):
                raise _BadCall(f"{key} must be of type {wanted['type']}")
        return function, arguments


async def _run(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A sync tool gets a thread of its own."""
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    return await asyncio.to_thread(function, **arguments)
