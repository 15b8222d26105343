"""Keys and passwords among the settings. Their owner's code gets them; no file, tracker or message does.

Text from the environment is withheld whatever its name or look. For what was typed in, telltales.py decides.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from rlmega.support.telltales import is_ordinary_name, is_secret_name, is_sure_name, named_as_secret, secrets_within

# The keys under which users name their own settings.
HOLDERS = ("reward.kwargs", "rollout.sglang.args", "data.chat_template_kwargs", "custom")
WITHHELD = "???"  # OmegaConf's mark of a value that must be given
_SHORTEST_HIDDEN = 5  # characters; a shorter value is part of too many words
_DIGEST = "digest:"

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")
_WITH_DEFAULT = re.compile(r"\$\{\s*oc\.env:\s*(\w+)\s*,[^{}]*\}")
_REFERENCE = re.compile(r"\$\{(?:oc\.env:\w+|[\w.]+)\}")
_NUMBER_OR_FLAG = re.compile(r"[-+]?(\d{1,4}|\d{0,4}\.\d{1,6})(e-?\d{1,2})?|true|false|none|null", re.IGNORECASE)
_WORD = re.compile(r"[a-z_]{1,12}")

_known: dict[str, bool] = {}  # each text to hide, and whether it may be an ordinary setting


class _Withheld:
    """Making one, also by unpickling it in another process, teaches `hide` its text there."""

    shown = WITHHELD  # what a file holds in its place
    doubtful = False  # it may be an ordinary setting, so runs compare its digest

    def __reduce__(self) -> tuple[Any, ...]:
        return _withhold, (revealed(self), self.shown, self.doubtful)


class Secret(_Withheld, str):
    pass


class _SecretNumber(_Withheld, int):
    pass


def _withhold(value: str | int, shown: str = WITHHELD, doubtful: bool = False) -> _Withheld:
    secret = Secret(value) if isinstance(value, str) else _SecretNumber(value)
    secret.shown = shown
    secret.doubtful = doubtful
    text = str(value)
    after_scheme = re.findall(r"^[A-Z][\w-]* (\S+)$", text) if not doubtful else []  # as in `Bearer ...`
    for spelling in {text, repr(text)[1:-1], *after_scheme, *secrets_within(text)}:
        if len(spelling) >= _SHORTEST_HIDDEN:
            _known[spelling] = doubtful and _known.get(spelling, True)
    return secret


def hide(text: str) -> str:
    """A message, with stars for every secret that this process knows."""
    for secret in sorted(_known, key=len, reverse=True):
        text = (
            re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text) if _known[secret] else text.replace(secret, "***")
        )
    return text


def is_secret(name: str, value: Any) -> bool:
    """Whether a setting is a secret, or holds one."""
    if isinstance(value, dict | list):
        return any(is_secret(inner, item) for _, inner, item in _entries(value, name))
    if value is None or isinstance(value, bool) or value == "":
        return False
    if isinstance(value, _Withheld) or named_as_secret(name, str(value)):
        return True
    if not isinstance(value, str):
        return False
    holds_another = any(secret in value for secret, doubtful in _known.items() if not doubtful)
    return holds_another or any(secrets_within(value, name))


def marked(settings: Any, written: Any = None, name: str = "") -> Any:
    """With each secret as one. `written` is the same tree before its `${...}` were resolved."""
    if isinstance(settings, dict | list):
        tree = settings.copy()
        for key, inner, value in _entries(settings, name):
            is_whole = isinstance(written, str)  # one ${...} gave all of it, and cannot stand for a part
            own = f"{written}{WITHHELD}" if is_whole else written[key] if written else None
            tree[key] = marked(value, own, inner)
        return tree
    if type(settings) not in (str, int) or settings in ("", WITHHELD) or str(settings).startswith(_DIGEST):
        return settings
    return _marked_value(settings, written if isinstance(written, str) and "${" in written else "", name)


def _marked_value(value: str | int, written: str, name: str) -> Any:
    text = str(value)
    variables = _VARIABLE.findall(written)
    if any(is_secret_name(variable) for variable in variables) or (written and is_secret(name, value)):
        return _withhold(value, _reference(written, name))
    if is_secret(name, value):
        is_word = isinstance(value, str) and _WORD.fullmatch(text) and not is_secret("", value)
        return _withhold(value, doubtful=bool(is_word) and not is_sure_name(name))
    from_environment = any(variable in os.environ for variable in variables) or (written and hide(text) != text)
    is_harmless = isinstance(value, int) or _NUMBER_OR_FLAG.fullmatch(text) or ("/" in text and os.path.exists(text))
    if from_environment and not is_harmless:
        return _withhold(value, _reference(written, name), bool(_WORD.fullmatch(text)) or is_ordinary_name(name))
    return value


def _reference(written: str, name: str) -> str:
    """What gives the value again, unless a default or the text around a `${...}` could itself be the secret."""
    reference = _WITH_DEFAULT.sub(lambda use: f"${{oc.env:{use[1]}}}" if use[1] in os.environ else use[0], written)
    reference = re.sub(r"^\$\{oc\.decode:(\$\{oc\.env:\w+\})\}$", r"\1", reference)
    around = _REFERENCE.sub("", reference)
    is_scheme = re.fullmatch(r"(\w+ )?", around)
    if not is_scheme and ("${" in around or WITHHELD in around or is_secret(name, _REFERENCE.sub("{}", reference))):
        return WITHHELD
    return f"${{oc.decode:{reference}}}" if written.startswith("${oc.decode:") else reference


def _entries(settings: dict[Any, Any] | list[Any], name: str) -> Iterator[tuple[Any, str, Any]]:
    """Each entry's key or index, the name that it goes by, and its value."""
    if isinstance(settings, dict):
        label = settings.get("name")  # as in {name: Authorization, value: ...}
        for key, value in settings.items():
            own = label if key == "value" and isinstance(label, str) else str(key)
            # Everything under `credentials` is one, and the `properties` of a tool's schema are no settings.
            yield key, name if is_secret_name(name) else "" if name == "properties" else own, value
        return
    is_pair = len(settings) == 2 and name not in ("required", "enum")
    for index, value in enumerate(settings):
        label = str(settings[index - 1]) if index else ""
        is_name = re.fullmatch(r"[\w-]+:?", label) and (is_pair or "-" in label or label[0].isupper())
        yield index, label if is_name and is_secret_name(label) and not is_secret_name(name) else name, value


def masked(settings: Any) -> Any:
    """What a file may hold of the value of one of HOLDERS: `${oc.env:NAME}` or `???` in the place of each secret."""
    return _each_value(marked(settings), lambda value: value.shown if isinstance(value, _Withheld) else value)


def comparable(settings: Any) -> Any:
    """Like `masked`, but all secrets are alike, so that a new key is no other setting."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, _Withheld):
            return _digest(str(value)) if value.doubtful else WITHHELD
        # An old record holds in plain what came from the environment.
        return _digest(value) if isinstance(value, str) and _known.get(value) else value

    return _each_value(marked(settings), stand_in)


def revealed(settings: Any) -> Any:
    """With plain strings and numbers, for the user's own code."""

    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Secret) else int(value) if isinstance(value, _SecretNumber) else value

    return _each_value(settings, plain)


@functools.cache
def _digest(text: str) -> str:
    """Slow to compute, and so short that very many texts share it."""
    return _DIGEST + hashlib.scrypt(text.encode(errors="replace"), salt=b"rlmega", n=2**14, r=8, p=1, dklen=3).hex()


def _each_value(settings: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(settings, dict):
        return {key: _each_value(value, change) for key, value in settings.items()}
    if isinstance(settings, list):
        return [_each_value(value, change) for value in settings]
    return change(settings)
