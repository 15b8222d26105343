"""How large a config may be. YAML's aliases and `${...}` can make gigabytes of a few lines, so both are counted out."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml
from omegaconf import Container, Node, OmegaConf

from rlmega.errors import InputError

MOST_CHARACTERS = 2**20
MOST_VALUES = 20_000
MOST_DEPTH = 32
MOST_REFERENCES = 2_000
_LONGEST_INTERPOLATION = 10_000  # characters; OmegaConf's parser takes seconds for more


@dataclass
class _Size:
    values: int = 0
    characters: int = 0
    depth: int = 0

    def add(self, other: "_Size") -> None:
        self.values += other.values
        self.characters += other.characters
        self.depth = max(self.depth, other.depth)

    def check(self, place: str) -> None:
        for found, most, unit in (
            (self.values, MOST_VALUES, "values"),
            (self.characters, MOST_CHARACTERS, "characters"),
            (self.depth, MOST_DEPTH, "levels of nesting"),
        ):
            if found > most:
                raise InputError(
                    f"{place}: the config passes its limit of {most:,} {unit}, with aliases and ${{...}} written out. "
                    "Keep large data in a file of its own."
                )


def check_yaml(path: Path) -> None:
    """Reads the parser's events, which expand no alias and need no recursion."""
    _Size(characters=path.stat().st_size).check(str(path))
    anchored: dict[str, _Size] = {}
    unclosed: list[tuple[str | None, _Size]] = []
    total = _Size()
    with path.open(encoding="utf-8") as file:
        for event in yaml.parse(file, yaml.SafeLoader):
            assert event.start_mark
            place = f"{path}, line {event.start_mark.line + 1}"
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, _Size(values=1)))
                anchored[event.anchor or ""] = _Size(depth=MOST_DEPTH + 1)  # an alias inside it would never end
                _Size(depth=len(unclosed)).check(place)
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                anchor, size = unclosed.pop()
                size.depth += 1
                total.values += 1
            elif isinstance(event, yaml.ScalarEvent):
                check_interpolation(event.value, place)
                anchor = event.anchor
                size = _Size(1, len(event.value))
                total.add(size)
            elif isinstance(event, yaml.AliasEvent):
                anchor = None
                size = anchored.get(event.anchor or "", _Size())
                total.add(_Size(size.values, size.characters, size.depth + len(unclosed)))
            else:
                continue
            total.check(place)
            anchored[anchor or ""] = size
            if unclosed:
                unclosed[-1][1].add(size)


def check_interpolation(text: str, place: str) -> None:
    if "${" not in text:
        return
    if len(text) > _LONGEST_INTERPOLATION:
        raise InputError(f"{place}: a value with ${{...}} has at most {_LONGEST_INTERPOLATION:,} characters.")
    check_brackets(text, place)


def check_brackets(text: str, place: str, depth: int = 0) -> None:
    """For a text that a recursive parser is about to read. `depth` is that of its key."""
    for bracket in re.findall(r"[][{}()]", text):
        depth = depth + 1 if bracket in "[{(" else max(depth - 1, 0)
        _Size(depth=depth).check(place)
    _Size(depth=depth).check(place)


@contextlib.contextmanager
def within_limits() -> Iterator[None]:
    """Checks each file that OmegaConf loads, Hydra's `defaults:` too, and counts each reference that it resolves.
    Neither library has a limit or a hook of its own."""
    references = 0
    total = _Size()
    refusals: list[InputError] = []

    def checked(load: Callable[..., Any]) -> Callable[..., Any]:
        def check_and_load(file: Path | IO[str]) -> Any:
            check_yaml(file if isinstance(file, Path) else Path(file.name))
            return load(file)

        return check_and_load

    def counted(resolve: Callable[..., Any]) -> Callable[..., Any]:
        def resolve_and_count(container: Container, **arguments: Any) -> Any:
            nonlocal references
            references += 1
            place = arguments.get("inter_key") or arguments["inter_type"]
            try:
                if references > MOST_REFERENCES:
                    raise InputError(
                        f"At ${{{place}}}, the config passes its limit of {MOST_REFERENCES:,} references, counting "
                        "those that each one leads to. Write the values out."
                    )
                value = resolve(container, **arguments)
                total.add(_size_of(value))
                total.check(f"At ${{{place}}}")
            except InputError as error:
                refusals.append(error)  # OmegaConf wraps it in an error of its own, or swallows it
                raise
            return value

        return resolve_and_count

    with (
        _wrapped(OmegaConf, "load", checked),
        _wrapped(Container, "_resolve_node_interpolation", counted),
        _wrapped(Container, "_evaluate_custom_resolver", counted),
    ):
        try:
            yield
        finally:
            if refusals:
                raise refusals[0] from None


def check_nesting(name: str, value: Any) -> None:
    """For a resolved value: references to lists or sections nest without any bracket."""
    _size_of(value).check(name)


def _size_of(value: Any) -> _Size:
    if isinstance(value, Container):
        value = OmegaConf.to_container(value)
    if not isinstance(value, dict | list):
        return _Size(1, len(str(value._value() if isinstance(value, Node) else value)))
    size = _Size(values=1)
    for item in value.values() if isinstance(value, dict) else value:
        size.add(_size_of(item))
    size.depth += 1
    return size


@contextlib.contextmanager
def _wrapped(owner: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)
