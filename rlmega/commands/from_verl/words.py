"""The value of a shell word. Where only running something could tell, the value holds a gap that says why."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rlmega.commands.from_verl.syntax import skip
from rlmega.errors import InputError

# No script or variable can hold a NUL. The letter is u for an unset variable, which bash takes as empty, else x.
GAP = re.compile("\0([ux])(\\d+)\0")
_PARAMETER = re.compile(r"(#(?=[\w@*]))?(\w+|[@*#])(?:\[([^]]*)\])?(:?[-=?+]|##?|%%?|//?|,,|\^\^|:|$)(.*)", re.DOTALL)
_BARE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])")
_PATTERN = re.compile(r"\*|\{\w+(\.\.|,)\w")  # for files, or in braces
_NO_PATTERN = re.compile(r"""\$\{.*?}|\$\(.*\)|\$\*|".*?"|'.*?'""", re.DOTALL)
_LONGEST = 100_000  # characters of one word: a loop can double a variable
_MOST_TEXT = 2**23  # characters of all words together: a loop can also copy one
_LONGEST_CAUSE = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),  # towards zero
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    ast.Pow: lambda a, b: a ** range(64).index(b),
    ast.LShift: lambda a, b: a << range(64).index(b),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

Piece = tuple[str, bool] | None  # text and whether it is safe from splitting; None parts the items of an array


def settled(text: str) -> str | None:
    """The text as bash would have it, or None if that depends on running something."""
    return None if "\0x" in text else GAP.sub("", text)


class Scope:
    """A variable is a list, as in bash: of one item unless it is an array. `@` holds the arguments."""

    def __init__(self, script: str, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.variables: dict[str, list[str]] = {"0": [script], "@": list(arguments)}
        self.environment = dict(environment)
        self.inherited: dict[str, None] = {}  # the names that were read from the environment
        self.missing: dict[str, None] = {}  # and those that were looked for there in vain
        self.causes: list[str] = []
        self._expanded = 0

    def gap(self, cause: str, unset: bool = False) -> str:
        self.causes.append(cause[:_LONGEST_CAUSE])
        self._spend(len(self.causes[-1]))
        return f"\0{'u' if unset else 'x'}{len(self.causes) - 1}\0"

    def why(self, text: str) -> str:
        return " and ".join(dict.fromkeys(self.causes[int(number)] for _, number in GAP.findall(text)))

    def items(self, name: str) -> list[str]:
        if name.isdecimal() and name != "0":
            return self.variables["@"][int(name) - 1 : int(name)]
        if name in self.variables:
            return self.variables[name]
        (self.inherited if name in self.environment else self.missing)[name] = None
        return [self.environment[name]] if name in self.environment else []

    def text(self, word: str) -> str:
        """As on the right of an assignment, where nothing is split."""
        return "".join(piece[0] if piece else " " for piece in self._bounded(word))

    def fields(self, words: Sequence[str]) -> list[str]:
        fields: list[str] = []
        for word in words:
            if "=" not in word and _PATTERN.search(_NO_PATTERN.sub("", word)):
                fields.append(self.gap(f"the pattern {word}"))
                continue
            is_open = False
            for piece in self._bounded(word):
                parts = [piece[0]] if piece and piece[1] else re.split("[ \t\n]+", piece[0] if piece else " ")
                for index, part in enumerate(parts):
                    is_open = is_open and not index
                    if part or (piece and piece[1]):
                        fields.append(fields.pop() + part if is_open else part)
                        is_open = True
        return fields

    def number(self, expression: str) -> int | None:
        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(constant)):
                    return constant
                case ast.Name(name):
                    return int(self.items(name)[0])
                case ast.UnaryOp(op, operand):
                    return int(_OPERATORS[type(op)](value(operand)))
                case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                    result = int(_OPERATORS[type(op)](value(left), value(right)))
                    if abs(result) < 2**63:
                        return result
            raise ValueError

        try:
            return value(ast.parse(" ".join(self.text(expression).split()), mode="eval").body)
        except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
            return None

    def _bounded(self, word: str) -> list[Piece]:
        return self._collect(self._pieces(word, quoted=False))

    def _collect(self, pieces: Iterator[Piece]) -> list[Piece]:
        collected = []
        size = 0
        for piece in pieces:
            collected.append(piece)
            size += len(piece[0]) if piece else 1
            _check_length(size)
        self._spend(size)
        return collected

    def _spend(self, characters: int) -> None:
        self._expanded += characters
        if self._expanded > _MOST_TEXT:
            raise InputError(f"the script's words grow past {_MOST_TEXT:,} characters in all")

    def _pieces(self, word: str, quoted: bool, literal: bool = True) -> Iterator[Piece]:
        """Without `literal`, plain text may be split, as it is in an unquoted `${name:-a b}`."""
        at = 0
        while at < len(word):
            bare = _BARE.match(word, at)
            if bare:
                yield from self._parameter(bare[1], quoted)
                at = bare.end()
                continue
            special = ("\\", "$(", "${", "`", '"') + (() if quoted else ("'", "$'", "<(", ">("))
            end = skip(word, at) if word.startswith(special, at) else at + 1
            part = word[at:end]
            at = end
            if len(part) == 1:
                yield part, literal or quoted
            elif part[0] == "\\":
                if part != "\\\n":
                    yield part if quoted and part[1] not in '$`"\\' else part[1], True
            elif part[0] == "'":
                yield part[1:-1], True
            elif part[0] == '"':
                yield from self._pieces(part[1:-1], quoted=True) if part != '""' else [("", True)]
            elif part.startswith("$'"):
                escapes = {"n": "\n", "t": "\t", "r": "\r", "'": "'", '"': '"', "\\": "\\"}
                runs = re.findall(r"\\?.", part[2:-1], re.DOTALL)
                yield "".join(escapes.get(run[1:]) or self.gap(part) if run[1:] else run for run in runs), True
            elif part.startswith("${"):
                yield from self._parameter(part[2:-1], quoted)
            else:
                number = self.number(part[3:-2]) if part.startswith("$((") else None
                yield self.gap(part) if number is None else str(number), True

    def _parameter(self, body: str, quoted: bool) -> Iterator[Piece]:
        parts = _PARAMETER.fullmatch(body)
        if not parts:
            yield self.gap(f"${{{body}}}"), True
            return
        count, name, index, action, word = parts.groups()
        if name in ("@", "*", "#"):
            count = count or name == "#"
            index = name.replace("#", "@")
            name = "@"
        items = self.items(name)
        whole = index in ("@", "*")
        if not whole:
            place = self.number(index) if index else 0
            items = [self.gap(f"${{{body}}}")] if place is None else items[place:][:1]
        known = settled("".join(items))

        if action.endswith(("-", "=", "+")):
            if known is not None or not action.startswith(":"):
                is_set = bool(known if action.startswith(":") else items)
                if is_set == action.endswith("+"):
                    yield from self._default(name, word, quoted, assign=action.endswith("="))
                    return
            if action.endswith("+"):
                items = [self.gap(self.why("".join(items))) if known is None else ""]
        elif count or (action and not action.endswith("?")):
            edited = None if known is None else self._edit(name, items, whole, "length" if count else action, word)
            items = [self.gap(self.why("".join(items)) or f"${{{body}}}")] if edited is None else edited
        if not items and not whole:
            hint = "give it after the script's name" if name.isdecimal() else "set it in the environment"
            items = [self.gap(f"${name}, which is not set ({hint})", unset=True)]
        for place, item in enumerate(items):
            if place:
                yield (" ", True) if quoted and index == "*" else None
            yield item, quoted

    def _default(self, name: str, word: str, quoted: bool, assign: bool) -> Iterator[Piece]:
        first_new = len(self.causes)
        pieces = self._collect(self._pieces(word, quoted, literal=False)) or [("", quoted)]
        if name not in self.variables and not name.isdecimal():
            self.causes[first_new:] = [f"{cause} (or set {name})" for cause in self.causes[first_new:]]
        if assign:
            self.variables[name] = ["".join(piece[0] if piece else " " for piece in pieces)]
        return iter(pieces)

    def _edit(self, name: str, items: list[str], whole: bool, action: str, word: str) -> list[str] | None:
        """None for a form that is not understood."""
        if action == "length":
            return [str(len(items) if whole else len(GAP.sub("", "".join(items))))]
        if action == ":":
            start, length = (self.number(part) for part in [*word.split(":"), str(_LONGEST)][:2])
            if start is None or length is None:
                return None
            if whole:
                return (self.variables["0"] + items if name == "@" else items)[start:][:length]
        if any("\0" in item for item in items):
            return None
        if action == ":":
            return [item[start:][:length] for item in items]
        if action in (",,", "^^"):
            return [item.lower() if action == ",," else item.upper() for item in items]
        old, new = [*re.split(r"(?<!\\)/", word, maxsplit=1), ""][:2] if action[0] == "/" else (word, "")
        old = self.text(old)
        new = self.text(new)
        if "\0" in old + new or (action[0] == "/" and re.search(r"^[#%]|[*?[]|^$", old)):
            return None
        if action[0] == "/":
            repeats = sum(item.count(old) for item in items) if action == "//" else len(items)
            _check_length(repeats * len(new))
            return [item.replace(old, new, -1 if action == "//" else 1) for item in items]
        return [_trim(item, action, old) for item in items]


def _check_length(characters: int) -> None:
    if characters > _LONGEST:
        raise InputError(f"a word grows past {_LONGEST:,} characters")


def _trim(text: str, action: str, pattern: str) -> str:
    """${text#pattern}, and likewise ##, % and %%."""
    for size in range(len(text) + 1)[:: -1 if len(action) == 2 else 1]:
        cut = size if action[0] == "#" else len(text) - size
        gone, kept = (text[:cut], text[cut:]) if action[0] == "#" else (text[cut:], text[:cut])
        if fnmatchcase(gone, pattern):
            return kept
    return text
