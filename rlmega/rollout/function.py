"""Chooses what drives each conversation: one turn, the tool loop or the user's function."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.schema import DataConfig
from rlmega.data.prompts import Prompt
from rlmega.errors import InputError, first_line
from rlmega.rollout.conversation import RolloutFunction, one_turn
from rlmega.rollout.template import Template
from rlmega.rollout.tools import OPENING, Toolbox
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
        function = load_function(settings.function, "rollout.function")
        wanted = f"rollout.function {settings.function} must be an `async def` that takes the conversation alone."
        require(inspect.iscoroutinefunction(function), wanted)
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise InputError(wanted) from None
    return function, data


def check_tool_template(tokenizer: Any, data: DataConfig, prompts: Sequence[Prompt]) -> None:
    """A template that knows no tools, or teaches another syntax, would give a run in which none is ever called."""
    fix = "Set data.chat_template to a template for tools; see docs/tools.md."
    shown = (prompt for prompt in prompts if prompt.row.variables.get("tools", True))  # a row may have its own, or none
    first = next(shown, prompts[0])
    text = tokenizer.decode(first.ids)
    variables = first.row.variables
    tools = (data.chat_template_kwargs | variables)["tools"]
    require(
        OPENING in text and all(tool.get("function", tool)["name"] in text for tool in tools),
        f"{first.row.place}: the prompt does not show the model its tools and the {OPENING} syntax. {fix}",
    )
    try:
        result = {"role": "tool", "content": "31415"}
        ids = Template(tokenizer, data).between_turns(first.ids[-1], [result], variables)
    except Exception as error:  # a template can raise anything
        raise InputError(f"The chat template fails on a tool's message: {first_line(error)}. {fix}") from None
    require("31415" in tokenizer.decode(ids), f"The chat template leaves out messages with the role `tool`. {fix}")
