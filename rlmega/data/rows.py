"""A row for reinforcement learning, checked. This needs no model, so it runs first."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmega.config.checks import require
from rlmega.config.schema import DataConfig
from rlmega.data.cells import unpack, unpack_messages
from rlmega.data.columns import Columns
from rlmega.data.files import load
from rlmega.data.images import Source
from rlmega.data.messages import Message, check_asks, is_blank
from rlmega.data.spreadsheets import Expected
from rlmega.data.task import TaskReader
from rlmega.errors import InputError

_VERL_KEY = DataConfig().ground_truth_key


@dataclass
class Row:
    place: str
    prompt: str | list[Message]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    images: tuple[Source, ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)  # its own for the chat template, such as `tools`


def load_rows(files: Sequence[str], config: DataConfig) -> Sequence[Row]:
    expected = Expected([config.prompt_key], config.ground_truth_key)
    return load(files, lambda columns: _parse(columns, config), expected)


def _parse(columns: Columns, config: DataConfig) -> Row:
    place = columns.place
    key = config.prompt_key
    if columns.get(key) is None:
        raise columns.missing(key, "Add the column, or name another in data.prompt_key.")
    task = TaskReader(columns, [key, config.ground_truth_key]).read(text_or_messages(columns, key))
    check_asks(place, task.messages)
    require(
        not task.messages[-1].get("tool_calls"),
        f"{place}: the prompt ends in a call to a tool. Add the tool's answer after it.",
    )

    source = columns.filled("data_source")
    extra_info = unpack(place, "extra_info", columns.filled("extra_info"))
    if not isinstance(source, str | None):
        raise InputError(f"{place}: data_source must be text, not {source!r:.80}.")
    if not isinstance(extra_info, dict | None):
        raise InputError(f"{place}: extra_info must be an object, not {extra_info!r:.80}.")
    return Row(
        place,
        task.messages[0]["content"] if task.is_text else task.messages,
        (source or config.data_source or "unknown").strip(),
        _ground_truth(columns, config.ground_truth_key),
        extra_info or {},
        task.images,
        task.variables,
    )


def _ground_truth(columns: Columns, key: str) -> Any:
    if key != _VERL_KEY:
        if not columns.has(key):  # a column that was asked for must exist
            raise columns.missing(key, "Add the column, or name another in data.ground_truth_key.")
        return columns.get(key)
    reward_model = unpack(columns.place, "reward_model", columns.filled("reward_model"))
    if not isinstance(reward_model, dict | None):
        raise InputError(f'{columns.place}: reward_model must be {{"ground_truth": ...}}, not {reward_model!r:.80}.')
    return (reward_model or {}).get("ground_truth", columns.get(key))


def text_or_messages(columns: Columns, key: str, answer: bool = False) -> str | list[Any]:
    """A column that holds a prompt, or with `answer` a response."""
    value = unpack_messages(columns.place, key, columns.get(key), answer)
    if answer and type(value) is int:  # a float has many spellings
        return str(value)
    if (isinstance(value, list) and value) or (isinstance(value, str) and not is_blank(value)):
        return value
    hint = f" Name a key inside it, such as {key}.{next(iter(value))}." if value and isinstance(value, dict) else ""
    raise InputError(f"{columns.place}: {key!r} must be some text or a list of messages, not {value!r:.80}.{hint}")


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
