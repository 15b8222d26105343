"""Chooses what drives each conversation: one turn, the tool loop or the user's function."""

import asyncio
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.schema import DataConfig
from rlmega.data.prompts import Prompt
from rlmega.data.rows import as_messages
from rlmega.errors import InputError, first_line
from rlmega.rollout.conversation import Conversation, RolloutFunction, one_turn
from rlmega.rollout.endpoint.server import bypass_proxies, check_host
from rlmega.rollout.formats import KNOWN, Call, Reply
from rlmega.rollout.messages import as_message
from rlmega.rollout.template import Template
from rlmega.rollout.tools import Toolbox
from rlmega.support.plugins import load_function


def open_rollout_function(config: Config) -> tuple[RolloutFunction, DataConfig]:
    """The function, and the data settings with the tools added for the chat template. Raises InputError."""
    settings = config.rollout
    data = config.data
    function: RolloutFunction = one_turn
    if settings.tools.functions:
        tools = Toolbox(settings.tools)
        function = tools.converse
        data = replace(data, chat_template_kwargs=data.chat_template_kwargs | {"tools": tools.schemas})
    if settings.function:
        check_host(settings.endpoint)
        bypass_proxies(settings.endpoint)  # before the user's file makes any client
        function = _users_function(settings.function)
    return function, data


def _users_function(reference: str) -> RolloutFunction:
    """A plain `def` gets a thread of its own, and can reach the model only through the endpoint."""
    function = load_function(reference, "rollout.function")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise InputError(
            f"rollout.function {reference} must be a function that takes the conversation alone."
        ) from None

    async def on_a_thread(chat: Conversation) -> Any:
        result = await asyncio.to_thread(function, chat)
        return await result if inspect.isawaitable(result) else result

    return function if inspect.iscoroutinefunction(function) else on_a_thread


def check_tool_template(tokenizer: Any, data: DataConfig, stop_ids: tuple[int, ...], prompts: Sequence[Prompt]) -> None:
    """A template that knows no tools, or teaches another syntax, would give a run in which none is ever called."""
    fix = "Set data.chat_template to a template for tools; see docs/tools.md."
    shown = (prompt for prompt in prompts if prompt.row.variables.get("tools", True))  # a row may have its own, or none
    first = next(shown, prompts[0])
    text = tokenizer.decode(first.ids)
    variables = first.row.variables
    tools = (data.chat_template_kwargs | variables)["tools"]
    template = Template(tokenizer, data, stop_ids)
    names = [tool.get("function", tool)["name"] for tool in tools]
    require(
        all(name in text for name in names), f"{first.row.place}: the prompt does not show the model its tools. {fix}"
    )
    require(bool(template.format.example), f"The chat template teaches no syntax that rlmega reads: {KNOWN}. {fix}")
    try:
        turn = as_message(Reply(calls=[Call(name, {}) for name in names[:1]]), 0)
        result = {"role": "tool", "content": "31415"}
        ids = template.between_turns(first.ids[-1], [result], variables, [*as_messages(first.row.prompt), turn])
    except Exception as error:  # a template can raise anything
        raise InputError(f"The chat template fails on a tool's message: {first_line(error)}. {fix}") from None
    require("31415" in tokenizer.decode(ids), f"The chat template leaves out messages with the role `tool`. {fix}")
