"""A row in verl's format, checked. This needs no model, so it runs first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlmega.data.files import read_rows
from rlmega.errors import InputError


@dataclass
class Row:
    place: str
    prompt: str | list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]


def load_rows(files: Sequence[str], prompt_key: str) -> list[Row]:
    rows = []
    for name in files:
        found = [_parse(place, raw, prompt_key) for place, raw in read_rows(name)]
        if not found:
            raise InputError(f"The data file {name} has no rows.")
        rows += found
    return rows


def _parse(place: str, raw: dict[str, Any], prompt_key: str) -> Row:
    prompt = raw.get(prompt_key)
    if prompt is None:
        raise InputError(
            f"{place} has no {prompt_key!r}. It has: {', '.join(k for k, v in raw.items() if v is not None)}. "
            "Add the column, or name another in data.prompt_key."
        )
    if not isinstance(prompt, str | list) or not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise InputError(f"{place}: {prompt_key!r} must be some text or a list of messages, not {prompt!r:.80}.")
    if isinstance(prompt, list):
        prompt = [parse_message(place, number, message) for number, message in enumerate(prompt, 1)]
    if raw.get("images"):
        raise InputError(f"{place} has images, and rlmega trains on text alone. Remove such rows.")

    # Parquet fills in null for whatever a row lacks.
    source, reward_model, extra_info = (raw.get(key) for key in ("data_source", "reward_model", "extra_info"))
    if not isinstance(source, str | None):
        raise InputError(f"{place}: data_source must be text, not {source!r:.80}.")
    if not isinstance(reward_model, dict | None):
        raise InputError(f'{place}: reward_model must be {{"ground_truth": ...}}, not {reward_model!r:.80}.')
    if not isinstance(extra_info, dict | None):
        raise InputError(f"{place}: extra_info must be an object, not {extra_info!r:.80}.")
    return Row(place, prompt, source or "unknown", (reward_model or {}).get("ground_truth"), extra_info or {})


def parse_message(place: str, number: int, message: Any) -> dict[str, Any]:
    if isinstance(message, dict):
        message = {key: value for key, value in message.items() if value is not None}
        if isinstance(message.get("role"), str) and (
            isinstance(message.get("content"), str) or "tool_calls" in message
        ):
            return message
    raise InputError(f'{place}: message {number} must be {{"role": text, "content": text}}, not {message!r:.80}.')
