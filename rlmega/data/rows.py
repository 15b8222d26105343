"""A row in verl's format, checked. This needs no model, so it runs first."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmega.data.cells import unpack, unpack_messages
from rlmega.data.files import load
from rlmega.data.images import Source, parse_images
from rlmega.errors import InputError


@dataclass
class Row:
    place: str
    prompt: str | list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    images: tuple[Source, ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)  # its own for the chat template, such as `tools`


def load_rows(files: Sequence[str], prompt_key: str) -> Sequence[Row]:
    return load(files, lambda place, raw: _parse(place, raw, prompt_key))


def _parse(place: str, raw: dict[str, Any], prompt_key: str) -> Row:
    prompt = unpack_messages(place, prompt_key, raw.get(prompt_key))
    if prompt is None:
        raise InputError(
            f"{place} has no {prompt_key!r}. It has: {', '.join(k for k, v in raw.items() if v is not None)}. "
            "Add the column, or name another in data.prompt_key."
        )
    if not isinstance(prompt, str | list) or not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise InputError(f"{place}: {prompt_key!r} must be some text or a list of messages, not {prompt!r:.80}.")
    if isinstance(prompt, list):
        prompt = [parse_message(place, number, message) for number, message in enumerate(prompt, 1)]
    images = parse_images(place, raw.get("images"), as_messages(prompt))

    # Parquet fills in null for whatever a row lacks.
    source = raw.get("data_source")
    reward_model, extra_info = (unpack(place, key, raw.get(key)) for key in ("reward_model", "extra_info"))
    if not isinstance(source, str | None):
        raise InputError(f"{place}: data_source must be text, not {source!r:.80}.")
    if not isinstance(reward_model, dict | None):
        raise InputError(f'{place}: reward_model must be {{"ground_truth": ...}}, not {reward_model!r:.80}.')
    if not isinstance(extra_info, dict | None):
        raise InputError(f"{place}: extra_info must be an object, not {extra_info!r:.80}.")
    return Row(place, prompt, source or "unknown", (reward_model or {}).get("ground_truth"), extra_info or {}, images)


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def parse_message(place: str, number: int, message: Any) -> dict[str, Any]:
    message = unpack(place, f"message {number}", message)
    if isinstance(message, dict):
        message = {key: value for key, value in message.items() if value is not None}
        if isinstance(message.get("role"), str) and (
            isinstance(message.get("content"), str) or "tool_calls" in message
        ):
            return message
    parts = isinstance(message, dict) and isinstance(message.get("content"), list)
    hint = ' Join its parts, with <image> for each entry of the column "images".' * parts
    raise InputError(f'{place}: message {number} must be {{"role": text, "content": text}}, not {message!r:.80}.{hint}')
