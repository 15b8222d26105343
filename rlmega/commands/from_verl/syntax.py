"""Bash source as a tree. Words keep their quotes and their `$`; words.py gives them a value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rlmega.errors import InputError

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"(?P<redirect>(?:\d*(?:<<<|<<-?|>>|[<>]&|>\||[<>])|&>>?)(?!\())|&&|\|[|&]?|;;&?|;&|[;&()\n]")
_CLOSERS = {"$(": ")", "<(": ")", ">(": ")", "${": "}", "$'": "'", "(": ")", '"': '"', "'": "'", "`": "`"}
_ENDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", ";;", ";&", ";;&", "")
_SEPARATORS = ("\n", ";", "&")


class Token(NamedTuple):
    text: str  # empty at the end of the script
    line: int
    is_word: bool = False


@dataclass
class Node:
    kind: str  # command, block, subshell, !, &&, ||, |, if, while, until, for, case, arm or function
    line: int
    words: list[str] = field(default_factory=list)
    parts: list["Node"] = field(default_factory=list)
    arrays: dict[int, list[str]] = field(default_factory=dict)  # the items of `name=(...)`, by the index of `name=`


def parse(text: str, line: int = 1) -> Node:
    parser = _Parser(list(_tokens(text, line)))
    return parser.block("")


def skip(text: str, start: int) -> int:
    """Where the quotation, substitution, escape or single character at `start` ends. IndexError if it never does."""
    if text[start] == "\\":
        return min(start + 2, len(text))
    opener = next((opener for opener in _CLOSERS if text.startswith(opener, start)), None)
    if opener is None:
        return start + 1
    special = {"'": (), "$'": ("\\",), "`": ("\\",), '"': ("\\", "$(", "${", "`"), "${": tuple("\\$`'\"")}
    nested = special.get(opener, ("",))
    at = start + len(opener)
    while text[at] != _CLOSERS[opener]:
        at = skip(text, at) if text.startswith(nested, at) else at + 1
    return at + 1


def _tokens(text: str, line: int) -> Iterator[Token]:
    """Without comments, redirections and here-documents."""
    at = 0
    redirect = ""
    documents: list[str] = []
    while True:
        blank = _BLANK.match(text, at)
        assert blank
        start = blank.end()
        line = line + blank[0].count("\n")
        if start == len(text):
            yield Token("", line)
            return
        operator = _OPERATOR.match(text, start)
        if operator and not text.startswith("((", start):
            at = operator.end()
            redirect = operator["redirect"] or ""
            if not redirect:
                yield Token(operator[0], line)
            while operator[0] == "\n" and documents:
                end = re.compile(rf"^\t*{re.escape(documents.pop(0))}$", re.MULTILINE).search(text, at)
                at = end.end() if end else len(text)
        else:
            try:
                at = skip(text, start)
                while at < len(text) and text[at] not in " \t\n;&|()<>":
                    at = skip(text, at)
            except IndexError:
                raise InputError(f"line {line}: a quote or bracket is never closed") from None
            if redirect.lstrip("0123456789") in ("<<", "<<-"):
                documents.append(re.sub(r"['\"\\]", "", text[start:at]))
            elif not redirect:
                yield Token(text[start:at], line, is_word=True)
            redirect = ""
        line += text.count("\n", start, at)


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self._left = tokens[::-1]

    @property
    def _next(self) -> Token:
        return self._left[-1]

    def _accept(self, *texts: str) -> bool:
        found = self._next.text in texts
        if found and self._next.text:
            self._left.pop()
        return found

    def _pass(self, *texts: str) -> None:
        while self._accept(*texts):
            pass

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise self._unexpected(f"`{text}`" if text else "a command")

    def _unexpected(self, wanted: str) -> InputError:
        found = repr(self._next.text) if self._next.text else "the end"
        return InputError(f"line {self._next.line}: expected {wanted}, and found {found}")

    def _word(self) -> str:
        if not self._next.is_word:
            raise self._unexpected("a word")
        return self._left.pop().text

    def _words(self) -> list[str]:
        words = []
        while self._next.is_word:
            words.append(self._word())
        return words

    def block(self, end: str | None = None) -> Node:
        node = Node("block", self._next.line)
        self._pass(*_SEPARATORS)
        while self._next.text not in _ENDS:
            node.parts.append(self._chain(("&&", "||")))
            self._pass(*_SEPARATORS)
        if end is not None:
            self._expect(end)
        return node

    def _chain(self, operators: tuple[str, ...]) -> Node:
        def operand() -> Node:
            self._pass("\n")
            return self._command() if "|" in operators else self._chain(("|", "|&"))

        node = operand()
        while self._next.text in operators:
            operator = self._next.text
            self._left.pop()
            node = Node("|" if operator == "|&" else operator, node.line, parts=[node, operand()])
        return node

    def _command(self) -> Node:
        text, line, _ = self._next
        if self._accept("!"):
            return Node("!", line, parts=[self._command()])
        if self._accept("{"):
            return self.block("}")
        if self._accept("("):
            return Node("subshell", line, parts=[self.block(")")])
        if self._accept("if"):
            return self._if(line)
        if self._accept("while", "until"):
            return Node(text, line, parts=[self.block("do"), self.block("done")])
        if self._accept("for"):
            words = [self._word(), *(self._words() if self._accept("in") else ['"$@"'])]
            self._pass(*_SEPARATORS)
            self._expect("do")
            return Node("for", line, words, [self.block("done")])
        if self._accept("case"):
            return self._case(line)
        if self._accept("[["):
            words = ["[["]
            while self._next.text not in ("]]", ""):
                words.append(self._left.pop().text)
            self._expect("]]")
            return Node("command", line, [*(word for word in words if word != "\n"), "]]"])

        declared = self._accept("function")
        node = Node("command", line, [self._word()])
        if not text.endswith("=") and self._accept("("):
            self._expect(")")
            declared = True
        if declared:
            self._pass("\n")
            return Node("function", line, node.words, [self._command()])
        node.words += self._words()
        while node.words[-1].endswith("=") and self._accept("("):
            items = node.arrays[len(node.words) - 1] = self._words()
            while self._accept("\n"):
                items += self._words()
            self._expect(")")
            node.words += self._words()
        return node

    def _if(self, line: int) -> Node:
        parts = [self.block("then"), self.block()]
        otherwise = self._next.line
        if self._accept("elif"):
            return Node("if", line, parts=[*parts, self._if(otherwise)])
        self._accept("else")
        return Node("if", line, parts=[*parts, self.block("fi")])

    def _case(self, line: int) -> Node:
        node = Node("case", line, [self._word()])
        self._pass("\n")
        self._expect("in")
        self._pass("\n")
        while not self._accept("esac"):
            self._accept("(")
            patterns = [self._word()]
            while self._accept("|"):
                patterns.append(self._word())
            self._expect(")")
            node.parts.append(Node("arm", self._next.line, patterns, [self.block()]))
            if self._next.text in (";&", ";;&"):
                raise InputError(f"line {self._next.line}: `case` arms that fall through are not supported")
            self._pass(";;", "\n")
        return node
