"""How a secret that was typed in shows: by its setting's name, or by the look of its value.

A name that speaks of a key or a token counts against its value, unless something shows the value to be ordinary.
"""

import re
from collections.abc import Iterator

_SURE_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|authori[sz]ation|cookie|(api|access|private|auth|hf)_?(key|token)"
    r"|(^|_)(auth|pwd?|pass|pat|pin|dsn|bearer|creds?|jwt|sig)$|^(key|token)s?$"
)
_DOUBTFUL_NAME = re.compile(r"key(?!word|board)|token(?!i[sz])|(^|_)(auth|pwd|creds?|jwt|session)_")
# Beside `key` or `token`, these name a column, a tag or a count.
_ORDINARY_NAME = re.compile(
    r"(^|_)(answer|question|prompt|response|solution|truth|gold|label|target|input|output|text|column|field|sort|group"
    r"|score|reward|stop|eos|bos|pad|start|end|think(ing)?|special|max|min|num|n|count|per|id|limit|budget|len|length"
    r"|total|completion|buffer|threshold|metric|result"
    r"|penalty|weight|level|type|model|method|mode|file|path|env)s?(_|$)"
)
_DIGEST_NAME = re.compile(r"revision|commit|sha\d*$|hash|checksum|digest|(^|_)(uu)?id$")
_PLAINLY_ORDINARY = re.compile(r"<[^<>]*>|\[/?\w+\]|\\[a-z]+\W*|\W*|.{0,4}|-?\d*\.\d+|[a-z]+([_.][a-z]+)+", re.DOTALL)
# What no secret is: a tag, a switch, or a word that names a column or a metric.
_NO_SECRET = re.compile(
    r"<[|/]?[a-z_]+\|?>|[01]|answer|solution|response|output|label|text|score|accuracy|correct|value"
)
_VARIABLES_NAME = re.compile(r"[A-Z]+(_[A-Z]+)+")
_PATH = re.compile(r"(~|\.{0,2})/[^\s?=]*")

_CREDENTIAL = re.compile(
    r"(?<![\w-])((?:sk-|hf_|ghp_|github_pat_|xox[a-z]-|AKIA|AIza)[\w-]{12,})"
    r"|(?:^(?i:bearer)|\bBearer|^Basic(?! [A-Za-z][a-z]*$)|^Token(?! [a-z]+$)) (\S+)(?<![\"'])[\"'}\]]*$"
    r"|://(?:[^/\s:@]*:)?([^/\s]+)@|^[\w.-]+:([^\s@]+)@\S+$|[?&](?i:signature)=([^\s&]+)"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY)"
)
_VALUE = r"""(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?:(?i:bearer|basic) )?(?P<bare>[^\s"'&;,{}\[\]]+))"""
_PAIRS = [
    re.compile(rf"(?<![\w-])(?P<name>[\w-]+)(?: ?= ?|[\"']\s*[:,]\s*\[?)(?={_VALUE})"),  # a DSN, a query or JSON
    re.compile(rf"(?<![\w-])--(?P<name>[\w-]+) +(?={_VALUE})"),  # a command line
    re.compile(rf"(?<![\w-])(?P<name>[\w-]+): ?(?=[^\n]{{5}})(?={_VALUE}[\"',;}}]* *$)", re.MULTILINE),  # a header
]
_RUN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Za-z0-9]{12,}")
_CAMEL_CASE = re.compile(r"[a-z]*(?:[A-Z]{1,4}[a-z]{2,}\d?)+[A-Z]{0,4}")


def is_sure_name(name: str) -> bool:
    return bool(_SURE_NAME.search(_words(name)))


def is_ordinary_name(name: str) -> bool:
    return bool(_ORDINARY_NAME.search(_words(name))) and not is_sure_name(name)


def is_secret_name(name: str) -> bool:
    return is_sure_name(name) or (bool(_DOUBTFUL_NAME.search(_words(name))) and not is_ordinary_name(name))


def named_as_secret(name: str, text: str) -> bool:
    words = _words(name)
    is_count = words == "tokens" and text.isdigit() and len(text) <= 7
    names_a_variable = words.endswith(("_env", "_var")) and _VARIABLES_NAME.fullmatch(text)
    if is_count or names_a_variable or _NO_SECRET.fullmatch(text):
        return False
    return is_sure_name(name) or (is_secret_name(name) and not _PLAINLY_ORDINARY.fullmatch(text))


def secrets_within(text: str, name: str = "") -> Iterator[str]:
    """The parts of a text that are secrets. Under a name such as `revision`, to look random is not enough."""
    for credential in _CREDENTIAL.finditer(text):
        yield from filter(None, credential.groups())
    for pattern in _PAIRS:
        for pair in pattern.finditer(text):
            value = pair["double"] or pair["single"] or pair["bare"]
            if named_as_secret(pair["name"], value):
                yield value
                yield from re.findall(r"^\w+ (\S+)$", value)  # after a scheme, such as Bearer
    if not _PATH.fullmatch(text) and not _DIGEST_NAME.search(_words(name)):
        yield from filter(_looks_random, _RUN.findall(text))


def _looks_random(run: str) -> bool:
    if run.isdigit() or _CAMEL_CASE.fullmatch(run):
        return False
    return len(run) >= 24 or len(re.findall(r"\d+", run)) > 1


def _words(name: str) -> str:
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
