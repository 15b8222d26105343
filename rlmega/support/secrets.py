"""Keys and passwords among the settings. Their owner's code gets them; no file, tracker or message does."""

import os
import re
from collections.abc import Callable
from typing import Any

HOLDERS = ("reward.kwargs", "rollout.sglang.args", "custom")  # the keys under which users name their own settings
WITHHELD = "???"  # OmegaConf's mark of a value that must be given
_SHORTEST_HIDDEN = 5  # characters; a shorter value is part of too many words

_SURE_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|(api|access|private|auth|hf)_?(key|token)"
    r"|(^|_)(auth|pwd|pass|pat|dsn|bearer)$|^(key|token)s?$"
)
# `answer_key: gold` names a column and `stop_token: </a>` a tag, so under these names the value decides.
_DOUBTFUL_NAME = re.compile(r"_(key|token)s?$")
_ORDINARY_VALUE = re.compile(r"[a-z_.]{0,24}|\W.*|.{0,4}|.*\s.*", re.DOTALL)
_SURE_VALUE = re.compile(
    r"^(sk-|hf_|ghp_|github_pat_|xox[a-z]-|AKIA|AIza)[\w-]{12}|^(Bearer|Basic) \S{8,}$"
    r"|://[^/\s]+@|[?&][\w-]*(?i:key|token|secret|sig|signature|password)="
)
_PARTS = re.compile(
    r"(?:^Bearer |^Basic |://[^/\s:@]*:|[?&][\w-]*(?i:key|token|secret|sig|signature|password)=)([^\s@&]+)"
)

_known: set[str] = set()


class Secret(str):
    """Making one, also by unpickling it in another process, teaches `hide` its text there."""

    shown: str  # what a file holds in its place

    def __new__(cls, text: str, shown: str = WITHHELD) -> "Secret":
        secret = super().__new__(cls, text)
        secret.shown = shown
        spellings = {str(text), repr(str(text))[1:-1], *_PARTS.findall(text)}
        _known.update(spelling for spelling in spellings if len(spelling) >= _SHORTEST_HIDDEN)
        return secret


def hide(text: str) -> str:
    """A message, with stars for every secret that this process knows."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def is_secret(name: str, value: Any) -> bool:
    """By the setting's own name, such as `api_key`, or by the look of its value."""
    if value is None or isinstance(value, bool) or value == "":
        return False
    words = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if isinstance(value, Secret) or _SURE_NAME.search(words):
        return True
    if not isinstance(value, str):
        return False
    if hide(value) != value:  # built from another one, as with ${reward.kwargs.api_key}
        return True
    return bool(_SURE_VALUE.search(value) or (_DOUBTFUL_NAME.search(words) and not _ORDINARY_VALUE.fullmatch(value)))


def marked(settings: Any, written: Any = None, name: str = "") -> Any:
    """With each secret text as a Secret. `written` is the same tree before its `${...}` were resolved: whatever came
    from the environment is a secret too, but for a plain word, a short number or a path."""
    if isinstance(settings, dict):
        parts = written if isinstance(written, dict) else {}
        return {key: marked(value, parts.get(key), _inherit(name, key)) for key, value in settings.items()}
    if isinstance(settings, list):
        items = written if isinstance(written, list) else [None] * len(settings)
        return [marked(value, item, name) for value, item in zip(settings, items, strict=True)]
    if isinstance(settings, str) and isinstance(written, str) and _from_secret_variable(settings, written, name):
        # A default, or text around the variable, could itself be the secret.
        return Secret(settings, written if re.fullmatch(r"(\w+ )?\$\{oc\.env:\w+\}", written) else WITHHELD)
    return Secret(settings) if isinstance(settings, str) and is_secret(name, settings) else settings


def _from_secret_variable(value: str, written: str, name: str) -> bool:
    variables = re.findall(r"\$\{\s*oc\.env:\s*(\w+)", written)
    if not variables or not value:
        return False
    ordinary = re.fullmatch(r"[a-z_]{1,12}|[-+.\d]{1,8}", value) or (value.startswith("/") and os.path.exists(value))
    return not ordinary or any(is_secret(label, value) for label in (name, *variables))


def masked(settings: Any) -> Any:
    """What a file may hold of the value of one of HOLDERS: `${oc.env:NAME}` or `???` in the place of each secret."""
    return _replace(settings, "", lambda secret: getattr(secret, "shown", WITHHELD))


def comparable(settings: Any) -> Any:
    """Like `masked`, but all secrets are alike, so that a new key is no other setting."""
    return _replace(settings, "", lambda _: WITHHELD)


def revealed(settings: Any) -> Any:
    """With plain strings, for the user's own code."""
    return _replace(settings, "", lambda secret: str(secret) if isinstance(secret, Secret) else secret)


def _replace(settings: Any, name: str, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(settings, dict):
        return {key: _replace(value, _inherit(name, key), replacement) for key, value in settings.items()}
    if isinstance(settings, list):
        return [_replace(value, name, replacement) for value in settings]
    return replacement(settings) if is_secret(name, settings) else settings


def _inherit(parent: str, key: Any) -> str:
    """Everything under `credentials` is one."""
    return parent if is_secret(parent, 0) else str(key)
