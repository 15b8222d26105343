"""Follows a script's variables, branches, loops and functions, to list the commands that it would run."""

import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from rlmega.commands.from_verl.syntax import Node, parse
from rlmega.commands.from_verl.words import GAP, Scope, settled
from rlmega.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_HARMLESS = ("echo", "printf", "set", "shopt", "true", ":")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_MOST_ROUNDS = 200
_MOST_STEPS = 50_000

Status = bool | str  # success, failure, or what it depends on


class Command(NamedTuple):
    line: int
    words: tuple[str, ...]


class _Jump(Exception):
    def __init__(self, kind: str, line: int, status: Status = True) -> None:
        self.kind = kind
        self.line = line
        self.status = status


class Shell:
    def __init__(self, scope: Scope, wanted: Callable[[Command], bool]) -> None:
        self.scope = scope
        self._wanted = wanted
        self.commands: dict[Command, str] = {}  # each with the open condition that it stands under, if any
        self.exported: dict[str, None] = {}
        self.doubts: dict[str, None] = {}
        self._functions: dict[str, Node] = {}
        self._locals: list[dict[str, list[str] | None]] = []
        self._condition = ""
        self._steps = 0

    def read(self, text: str) -> None:
        for node in parse(text).parts:
            try:
                self._follow(node)
            except _Jump as jump:  # most often a usage check, and the rest is still worth reading
                if any(map(self._wanted, self.commands)):
                    return
                self.doubts[f"line {jump.line}: the script would exit here. The rest is read as if it had not."] = None

    def _follow(self, node: Node) -> Status:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise InputError(f"line {node.line}: the script is still going after {_MOST_STEPS:,} commands")
        parts = node.parts
        status = True
        match node.kind:
            case "command":
                return self._command(node)
            case "block":
                return [status, *map(self._follow, parts)][-1]
            case "subshell":
                return self._apart(parts[0])
            case "|":
                return [self._apart(part) for part in parts][-1]
            case "!":
                return _negate(self._follow(parts[0]))
            case "&&" | "||":
                first = self._follow(parts[0])
                decisive = node.kind == "||"
                if isinstance(first, bool):
                    return first if first == decisive else self._follow(parts[1])
                second = self._either(node.line, first, [parts[1], Node("block", node.line)])
                return second if second == decisive else first
            case "if":
                test = self._follow(parts[0])
                if isinstance(test, bool):
                    return self._follow(parts[1 if test else 2])
                self._either(node.line, test, parts[1:])
                return test
            case "case":
                return self._case(node)
            case "function":
                self._functions[node.words[0]] = parts[0]
            case _:
                self._loop(node)
        return status

    def _apart(self, node: Node) -> Status:
        """In a subshell, whose variables end with it."""
        before = dict(self.scope.variables)
        try:
            return self._follow(node)
        except _Jump as jump:
            return jump.status
        finally:
            self.scope.variables = before

    def _either(self, line: int, cause: str, arms: Sequence[Node]) -> Status:
        """Follows every arm. What they leave different becomes a gap. Gives the first arm's status."""
        scope = self.scope
        outer = self._condition
        before = scope.variables
        ends = []
        statuses = []
        self._condition = f"the branch at line {line}, which depends on {cause}"
        for arm in arms:
            scope.variables = dict(before)
            status = True
            try:
                statuses.append(self._follow(arm))
            except _Jump as jump:
                statuses.append(cause)
                status = jump.kind != "exit"
                if status:
                    self.doubts[f"line {jump.line}: `{jump.kind}` is ignored, as it is under {self._condition}."] = None
            if status:
                ends.append(scope.variables)
        gap = scope.gap(self._condition)
        self._condition = outer
        scope.variables = dict(before)
        for name in dict.fromkeys(name for end in ends for name in end):
            scope.variables[name] = _merge([end.get(name) for end in ends], gap)
        return statuses[0]

    def _case(self, node: Node) -> Status:
        subject = self.scope.text(node.words[0])
        patterns = [[self.scope.text(word) for word in arm.words] for arm in node.parts]
        everything = subject + "".join(map("".join, patterns))
        nothing = Node("block", node.line)
        arms = [arm.parts[0] for arm in node.parts]
        if settled(everything) is None:
            cause = self.scope.why(everything)
            self._either(node.line, cause, arms if ["*"] in patterns else [*arms, nothing])
            return cause
        fits = [any(fnmatchcase(GAP.sub("", subject), GAP.sub("", one)) for one in some) for some in patterns]
        return self._follow(arms[fits.index(True)] if any(fits) else nothing)

    def _loop(self, node: Node) -> None:
        items = self.scope.fields(node.words[1:])
        for number in range(_MOST_ROUNDS):
            test: Status = number < len(items)
            if node.kind != "for":
                test = self._follow(node.parts[0])
                test = _negate(test) if node.kind == "until" else test
            elif node.words[0].startswith("(("):
                test = node.words[0]
            elif test:
                self.scope.variables[node.words[0]] = [items[number]]
                test = self.scope.why(items[number]) or True
            if test is False:
                return
            try:
                if test is True:
                    self._follow(node.parts[-1])
                else:
                    self._either(node.line, test, [node.parts[-1], Node("block", node.line)])
                    if number + 1 >= len(items):
                        return
            except _Jump as jump:
                if jump.kind == "break":
                    return
                if jump.kind != "continue":
                    raise
        self.doubts[f"line {node.line}: only the first {_MOST_ROUNDS} rounds of this loop are read."] = None

    def _command(self, node: Node) -> Status:
        scope = self.scope
        raw = node.words
        if raw[0] == "[[":
            return self._test(raw[1:-1], [scope.text(word) for word in raw[1:-1]], node.line)
        if raw[0].startswith("(("):
            number = scope.number(raw[0][2:-2])
            if number is not None:
                return bool(number)
            self._forget(re.findall(r"(\w+) *(?:\+\+|--|[-+*/]?=(?!=))", raw[0]), raw[0])
            return raw[0]
        if raw[0] in _DECLARATIONS:
            for index, word in enumerate(raw[1:], 1):
                name = re.split(r"\+?=", word)[0]
                if raw[0] == "local" and self._locals:
                    self._locals[-1].setdefault(name, scope.variables.get(name))
                if raw[0] == "export" and name.isidentifier():
                    self.exported[name] = None
                self._assign(node, index)
            return True
        first = next((index for index, word in enumerate(raw) if not _ASSIGNMENT.match(word)), len(raw))
        if first == len(raw):
            for index in range(first):
                self._assign(node, index)
            return f"line {node.line}" if re.search(r"\$\((?!\()|`", " ".join(raw)) else True
        self.exported |= dict.fromkeys(word.partition("=")[0] for word in raw[:first])
        words = scope.fields(raw[first:])
        if words and words[0] in self._functions:
            return self._call(node, first, words)
        return self._run(node.line, words) if words else True

    def _run(self, line: int, words: list[str]) -> Status:
        scope = self.scope
        (name, *rest) = words
        if name in ("[", "test"):
            return self._test(None, rest[:-1] if name == "[" else rest, line)
        if name in ("exit", "return", "break", "continue"):
            raise _Jump(name, line, rest == ["0"] if rest and rest[0].isdecimal() else f"line {line}")
        if name == "shift":
            scope.variables["@"] = scope.variables["@"][scope.number(rest[0]) if rest else 1 :]
        elif name == "set" and "--" in rest:
            scope.variables["@"] = rest[rest.index("--") + 1 :]
        elif name == "unset":
            scope.variables |= {word: [] for word in rest if word.isidentifier()}
        elif name in ("read", "mapfile", "readarray", "getopts", "let") or words[:2] == ["printf", "-v"]:
            self._forget([re.split(r"\W", word)[0] for word in rest], f"`{name}` at line {line}")
            return f"`{name}`"
        elif name == "eval":
            return self._follow(parse(" ".join(rest), line))
        elif inner := re.search(r"(?:^|[ /])(?:ba|z)?sh (?:-\w+ )*-\w*c (.*)", " ".join(words), re.DOTALL):
            return self._apart(parse(inner[1], line))  # also behind srun, docker and the like
        elif name not in (*_HARMLESS, "false"):
            self.commands.setdefault(Command(line, tuple(words)), self._condition)
            return scope.why(name) or f"`{name}`"
        return name != "false"

    def _call(self, node: Node, first: int, words: list[str]) -> Status:
        names = ["@", *(word.partition("=")[0] for word in node.words[:first])]
        self._locals.append({name: self.scope.variables.get(name) for name in names})
        for index in range(first):
            self._assign(node, index)
        self.scope.variables["@"] = words[1:]
        try:
            return self._follow(self._functions[words[0]])
        except _Jump as jump:
            if jump.kind != "return":
                raise
            return jump.status
        finally:
            for name, value in self._locals.pop().items():
                self.scope.variables.pop(name, None)
                if value is not None:
                    self.scope.variables[name] = value

    def _assign(self, node: Node, index: int) -> None:
        parts = _ASSIGNMENT.match(node.words[index])
        if not parts:
            return
        scope = self.scope
        (name, place, adds, word) = parts.groups()
        old = scope.variables.get(name, [])  # never changed in place: the arms of a branch share it
        if place or any(item.startswith("[") and "]=" in item for item in node.arrays.get(index, [])):
            scope.variables[name] = [*old, scope.gap(f"the assignment by index at line {node.line}")]
        elif index in node.arrays:
            scope.variables[name] = (old if adds else []) + scope.fields(node.arrays[index])
        else:
            scope.variables[name] = [("".join(scope.items(name)[:1]) if adds else "") + scope.text(word), *old[1:]]

    def _forget(self, names: Sequence[str], cause: str) -> None:
        self.scope.variables |= {name: [self.scope.gap(cause)] for name in names if name.isidentifier()}

    def _test(self, raw: list[str] | None, words: list[str], line: int) -> Status:
        """`raw` is given for [[ ]], where an unquoted right side is a pattern."""
        for joint, decisive in (("||", True), ("&&", False)) if raw else (("-o", True), ("-a", False)):
            if joint in words[1:] and "(" not in words:
                cut = words.index(joint, 1)
                sides = [
                    self._test(raw and raw[side], words[side], line) for side in (slice(cut), slice(cut + 1, None))
                ]
                return decisive if decisive in sides else sides[isinstance(sides[0], bool)]
        if words[:1] == ["!"] and words[1:]:
            return _negate(self._test(raw and raw[1:], words[1:], line))
        if settled("".join(words)) is None:
            return self.scope.why("".join(words))
        match [GAP.sub("", word) for word in words]:
            case [text] | ["-n", text]:
                return bool(text)
            case ["-z", text]:
                return not text
            case [left, "=" | "==" | "!=" as sign, right]:
                is_pattern = raw and re.search(r"[*?[$]", re.sub(r"\".*?\"|'.*?'", "", raw[2]))
                return (fnmatchcase(left, right) if is_pattern else left == right) == (sign != "!=")
            case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"-?\d+ -?\d+", f"{left} {right}"):
                return bool(_COMPARISONS[sign](int(left), int(right)))
        return f"the test at line {line}"


def _negate(status: Status) -> Status:
    return not status if isinstance(status, bool) else status


def _merge(versions: list[list[str] | None], gap: str) -> list[str]:
    """One variable after a branch. An argument that only some arms give keeps its key, so that it can be named."""
    lists = [version or [] for version in versions]
    if all(version == lists[0] for version in lists):
        return lists[0]
    shared = [item for item in lists[0] if all(item in version for version in lists)]
    others = dict.fromkeys(item for version in lists for item in version if item not in shared)
    if max(map(len, lists)) == 1:  # text, which may hold many arguments
        keys = dict.fromkeys(key for item in others for key in re.findall(r"(?<!\S)\+*\w+\.[\w.]+=", item))
        words = [set(version[0].split() if version else ()) for version in lists]
        open_keys = [key for key in keys if len({frozenset(w for w in ws if w.startswith(key)) for ws in words}) > 1]
        kept = [word for word in "".join(lists[0]).split() if keys and all(word in ws for ws in words)]
        return [" ".join([*kept, *([key + gap for key in open_keys] or [gap])])]
    return shared + list(dict.fromkeys(item.partition("=")[0] + "=" + gap if "=" in item else gap for item in others))
