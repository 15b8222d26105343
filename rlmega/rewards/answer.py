"""The rule for a response's final answer: after the reasoning, the last one given, read whole, if the response ended.

The patterns that search a whole response repeat nothing without a bound, and all else reads one window of it, so the
time is linear in the response's length.
"""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from rlmega.rewards.values import last_value, value_of

_WINDOW = 2000  # characters around a mark that can belong to its answer

_REASONING_TAG = re.compile(r"<(/?)(?:seed:)?think(?:ing)?>|\[(/?)THINK\]|◁(/?)think▷")
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|</s>|<end_of_turn>")

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s{0,8}\{(?!\s{0,8}\})| (?=[-\w\\]))")
_LABEL = re.compile(
    r"(?<!check the )(?<!checking the )(?<!verify the )(?<!verifying the )(?<![a-z])"
    r"(?i:answer)[*_} ]{0,4}[:=\uff1a](?=[\s*_}]{0,40}[^\s*_}])"
    r"|^[#*_ ]{0,10}(?i:(?:final )?answer)[*_ \r]{0,4}$(?=\s{0,40}\S)"
    r"|<answer>",
    re.MULTILINE,
)
# "The answer is" gives an answer only where a value follows, and not in "I hope the answer is correct".
_PHRASE = re.compile(
    r"(?<![a-z])(?i:answer(?: to [a-z ]{1,30}?)?[*_]{0,2} (?:is|(?:should|must|would|will) be))\b"
    r"(?:[ ,]{1,2}(?:\w{2,12}ly|therefore|thus|then|indeed|just|about|still|now|equal to|option|choice)\b){0,3}"
    r"(?=[\s:,*_`\"]{0,40}(?:[^\w\s:,*`\".?!]|\.?\d|[A-Z\u03c0]|(?!a [a-z])[a-z]\b"
    r"|(?:yes|no|true|false|none|negative|either|sqrt|pi|infinity|undefined|(?:even|odd)(?=\.|$))\b))"
)
_HASHES = re.compile(r"(?<!#)####(?!#)(?=\s{0,40}[^\s#])")
_HEADING = re.compile(
    r"[\s*_]{0,40}(?:[^\w\s\\$]{0,2} ?[^\W\d_]{2}"  # words
    r"|(?:\d{1,3}(?:\.\d{1,3}){0,3}|[A-Za-z])[*_]{0,2}(?:[.):]| [-\u2013\u2014])[ *_]{1,4}(?:[^\W\d_]{2}|[$\\]))"
)
_TITLE = re.compile(r"[ *_]{0,8}\d{1,3}(?:\.\d{1,3}){0,3} [ *_]{0,4}[^\W\d_]{2}[^\n]{0,200}\n")

_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|\\begin\{.*?\\end\{\w+\}", re.DOTALL)
_LEADS_ON = re.compile(r"(:[*_]*|\bis|\bare)\s*\n\s*")
_SENTENCE_END = re.compile(
    r"(?:\n|(?<!\bMr)(?<!\bMs)(?<!\bMrs)(?<!\bDr)(?<!\bRs)(?<!approx)(?<!\.)[.?][*_]*\s|!\s(?=[A-Z]))"
    r"(?![\s(]{0,8}(?i:or|maybe|perhaps)\b)|(?<!\\)#|</answer>"
)
_PADDING = r"(?:[\s$*{}]|\\[()\[\],; ]|\\(?:text|mbox|q?quad))"
_OR = r"or(?: maybe| perhaps| possibly)?"
_BETWEEN_BOXES = re.compile(
    rf"{_PADDING}*(?:[,;/]|[,;(]?{_PADDING}*(?:and|{_OR})){_PADDING}*(?:[a-z](?:_\d)? ?={_PADDING}*)?"
)
_OTHER_BEFORE = re.compile(rf"(?<![^\s$])(-?[\d./]*\d)\$?,? {_OR} {_PADDING}{{0,4}}$")
_OTHER_AFTER = re.compile(rf"{_PADDING}{{0,6}}[,.(]?{_PADDING}{{0,6}}(?i:{_OR}){_PADDING}{{1,6}}(?=[-\d\\])")
_HAS_VALUE = re.compile(r"\d|\\[A-Za-z]|\u03c0")


@dataclass(frozen=True)
class Answer:
    """What a response finally says. A value is LaTeX without words or units; several are parted by commas."""

    value: str | None = None  # None if the response gives no answer
    after_hashes: str | None = None  # what its last #### mark gives, for GSM8K's format
    boxed: bool = False  # whether it has a closed box
    text: str = ""  # all that follows the reasoning


def final_answer(response: str, truncated: bool = False, reasoning_open: bool = False) -> Answer:
    """`reasoning_open` says that the prompt ended inside <think>."""
    if truncated:
        return Answer()
    text = _CONTROL_TOKEN.sub("\n", _after_reasoning(response, reasoning_open))
    box = _last(_BOX.finditer(text))
    box_end = _box_end(text, box, box.end() + _WINDOW) if box else None
    hashes = _last_hashes(text)
    after_hashes = _stated(text, hashes) if hashes else None

    marks = [mark for mark in (hashes, _last(_LABEL.finditer(text)), _last(_PHRASE.finditer(text))) if mark]
    mark = max(marks, key=re.Match.end, default=None)
    if box and (mark is None or mark.start() < (box_end or box.end())):
        value = _boxed(text, box, box_end) if box_end else None
    elif mark:
        value = _stated(text, mark)
    else:
        value = _unmarked(text)
    return Answer(value, after_hashes, boxed=box_end is not None, text=text)


def _after_reasoning(response: str, reasoning_open: bool) -> str:
    """Nothing, if the reasoning was never closed."""
    tag = _last(_REASONING_TAG.finditer(response))
    if tag is None:
        return "" if reasoning_open else response
    return response[tag.end() :] if any(tag.groups()) else ""


def _last(matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
    return next(iter(deque(matches, maxlen=1)), None)


def _last_hashes(text: str) -> re.Match[str] | None:
    """The last #### that is no Markdown heading. `#### 2 Conclude` is one only if more work follows it."""
    digit = _last(re.finditer(r"\d", text))

    def is_heading(mark: re.Match[str]) -> bool:
        title = _TITLE.match(text, mark.end())
        return bool(_HEADING.match(text, mark.end()) or (title and digit and digit.start() >= title.end()))

    return _last(mark for mark in _HASHES.finditer(text) if not is_heading(mark))


def _box_end(text: str, box: re.Match[str], limit: int) -> int | None:
    """The place after the box's closing brace, or None if there is none before `limit`."""
    if not box[0].endswith("{"):  # \boxed 5
        return box.end() + len(re.split(r"[$\s]|\\[)\]]", text[box.end() : limit])[0])
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, box.end(), limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return None


def _contents(text: str, box: re.Match[str], end: int) -> str:
    return text[box.end() : end - box[0].endswith("{")]


def _boxed(text: str, box: re.Match[str], end: int) -> str | None:
    """The box, with whatever its line lists beside it, as in `\\boxed{1} or \\boxed{2}`."""
    listed = [_contents(text, box, end)]
    start = box.start()
    line_start = max(text.rfind("\n", 0, start), start - _WINDOW, 0)
    for earlier in reversed(list(_BOX.finditer(text, line_start, start))):
        earlier_end = _box_end(text, earlier, start)
        if earlier_end is None or not _BETWEEN_BOXES.fullmatch(text, earlier_end, start):
            break
        listed.insert(0, _contents(text, earlier, earlier_end))
        start = earlier.start()
    before = _OTHER_BEFORE.search(text, max(line_start, start - 80), start)
    if before:
        listed.insert(0, before[1])
    after = _OTHER_AFTER.match(text, end)
    if after:
        listed.append(_sentence(text, after.end()))
    return value_of(", ".join(listed))


def _stated(text: str, mark: re.Match[str]) -> str | None:
    sentence = _sentence(text, mark.end())
    if mark.re is not _LABEL:  # after `Answer:` it is a factorial, and in prose an exclamation
        sentence = sentence.rstrip("!* ")
    return value_of(sentence)


def _sentence(text: str, start: int) -> str:
    """From `start` to the end of the sentence or line. Displayed mathematics is one piece, however many its lines."""
    window = text[start : start + _WINDOW].lstrip(" \t\r\n*_:,}")
    window = _DISPLAY.sub(lambda display: display[0].replace("\n", " "), window)
    window = _LEADS_ON.sub(r"\1 ", window)
    end = _SENTENCE_END.search(window)
    if end is None:
        return window.strip() if len(text) <= start + _WINDOW else ""
    return window[: end.start()].strip()


def _unmarked(text: str) -> str | None:
    """The last value in the text, or its last line if it holds no mathematics."""
    found = _last(_HAS_VALUE.finditer(text))
    if found is None:
        return value_of(text.strip()[-_WINDOW:].rpartition("\n")[2].rstrip("!"))
    before = _SENTENCE_END.split(text[max(found.start() - _WINDOW, 0) : found.start()])[-1]
    return last_value(before + _sentence(text, found.start()).rstrip("!* "))
