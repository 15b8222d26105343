"""The rule for a response's final answer: after the reasoning, the last one given, read whole, if the response ended.

The patterns that search a whole response repeat nothing without a bound, and all else reads one window of it, so the
time is linear in the response's length.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rlmega.rewards.values import Value, is_prose, last_value, value_of
from rlmega.rewards.wording import is_measure

_WINDOW = 2000  # characters around a mark that can belong to its answer

_REASONING_TAG = re.compile(
    r"<(/?)(?:seed:)?(?:think(?:ing)?|reason(?:ing)?|thoughts?|scratchpad)>|\[(/?)THINK\]|◁(/?)think▷"
    r"|<\|(?:begin|start|(end))_(?:of_thought|thinking)\|>",
    re.IGNORECASE,
)
_CHANNEL = re.compile(r"<\|channel\|>(?:(final)|analysis|commentary)(?:<\|message\|>)?")  # gpt-oss's
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|</s>|<end_of_turn>")

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s{0,8}\{(?!\s{0,8}\})| (?=[-\w\\]))")
_ANSWER = r"(?i:answer|(?:final|correct(?:ed)?) (?:result|value|solution|total|number))"
_LABEL = re.compile(
    rf"(?<![a-z]){_ANSWER}[*_}} ]{{0,4}}[:=\uff1a](?=[\s*_}}]{{0,40}}[^\s*_}}])"
    rf"|^[#*_ ]{{0,10}}(?i:final )?{_ANSWER}[*_ \r]{{0,4}}$(?=\s{{0,40}}\S)"
    r"|<answer>",
    re.MULTILINE,
)
_SECOND_THOUGHT = r"\b(?i:wait|actually|no|sorry|oops|correction|i mean)[,:.!]{0,3} "
# "The answer is" gives an answer only where a value follows, and not in "I hope the answer is correct".
_PHRASE = re.compile(
    rf"(?:(?<![a-z]){_ANSWER}(?i:(?: to [a-z ]{{1,30}}?)?[*_]{{0,2}} (?:is|(?:should|must|would|will) be))"
    rf"|\b(?:It|That) should be|{_SECOND_THOUGHT}(?i:(?:it|that)(?:['\u2019]s| is| should be| must be)))\b"
    r"(?:[ ,]{1,2}(?:\w{2,12}ly|therefore|thus|then|indeed|just|about|still|now|equal to|option|choice)\b){0,3}"
    r"(?=[\s:,*_`\"]{0,40}(?:[^\w\s:,*`\".?!]|\.?\d|[A-Z\u03c0]|(?!a [a-z])[a-z]\b"
    r"|(?:yes|no|true|false|none|negative|either|sqrt|pi|infinity|undefined|(?:even|odd)(?=\.|$))\b))"
)
_HASHES = re.compile(
    r"(?<!#)####(?!#)(?: {0,4}[*_]{0,2}(?i:(?:the )?(?:final )?answer[*_]{0,2}(?::| is:?))(?=[ *_]{0,8}[^\s*_]))?"
    r"(?=\s{0,40}[^\s#])"
)
_HEADING = re.compile(
    r"[\s*_]{0,40}(?:[^\w\s\\$]{0,2} ?[^\W\d_]{2}"  # words
    r"|(?:\d{1,3}(?:\.\d{1,3}){0,3}|[A-Za-z])[*_]{0,2}(?:[.):]| [-\u2013\u2014])[ *_]{1,4}(?:[^\W\d_]{2}|[$\\]))"
)
_TITLE = re.compile(r"[ *_]{0,8}\d(?:\.\d{1,3}){0,3} [ *_]{0,4}([A-Z][^\W\d_]{1,40})[^\n]{0,200}\n")
_HEADING_NUMBER = re.compile(r"(?<=#) {0,4}[*_]{0,2}(?:Step \d{1,3}\b|\d{1,3}[*_]{0,2}[.):](?= [ *_]{0,4}[^\W\d_]))")
_ITEM_NUMBER = re.compile(r"^[ *_]{0,8}(\d{1,2})[.)][*_]{0,2} (?= {0,4}\S)", re.MULTILINE)
_NUMBERED = re.compile(r"[ *_:\r]{0,8}(?:\n[\s*_]{0,40}1[.)][*_]{0,2} {1,4}\S|1[.)] [^\n]{1,400}\n\s{0,8}2[.)] )")
_BULLETS = re.compile(r"[ *_:\r]{0,8}\n\s{0,8}((?:[-+*\u2022] [^\n]{1,400}\n? {0,8}){1,20})")

# It ends where the word `answer` would start, if that is what is being checked.
_CHECK = re.compile(
    r"(?i:\b(?:verif|check|confirm|test|validat|plug|substitut)\w{0,8}(?: (?:of|in|back|that|whether|if))?"
    r" (?:(?:the|our|my|this|that|your) )?(?:final )?)(?=(?i:answer|result|solution)|$)"
)
_TAKEN_BACK = re.compile(
    r"(?i:(?<!if )\b(?:(?:that|this|it|which|(?:my|that|this|the) answer)(?:['\u2019]s| is| was| seems| looks)"
    r" (?:\w{2,12}ly )?(?:wrong|incorrect|not (?:quite )?(?:right|correct)|a mistake|an error)"
    r"|(?:that|this) (?:isn['\u2019]t|can['\u2019]t be|cannot be) (?:right|correct)"
    r"|(?:i|we)(?:['\u2019]ve| have)? (?:made (?:a|an) (?:\w{2,12} )?(?:mistake|error)|mis(?:calculated|counted|read))"
    r"|i was wrong|my mistake|scratch that|wait[,.!]{0,3} no(?=[,.!:])|no[,.!]{0,3} wait|oops|correction:))"
    rf"|{_SECOND_THOUGHT}(?=[$*]{{0,2}}-?\d[\d.,/]{{0,20}}[$*.!\s]{{0,8}}\Z)"
)
_DENIED = re.compile(r"(?:[\s$*.,?!]|\\[)\]]){0,12}(?i:(?:hm{1,3}|oh|but)[,. ]{1,4})?(?i:no|nope|wrong)(?=[,.!:]|\Z)")
_ASKED = re.compile(r"(?:[ $*]|\\[)\]]){0,4}\?")

_CALL = re.compile(r"= {0,2}[A-Za-z_][\w.]{3,40}[(\[]")  # as in `answer = solve(n)`
_CHOICE = re.compile(r"\(?[A-E]\)?")
_BOLD = re.compile(r"\*\*([^*]{1,80})\*\*")
_ASIDE = re.compile(r"\((or [^()]{1,200})\)")
_CONDITION = re.compile(r"\s*If\b")

_BLANK = re.compile(r"[\s*_:,}]{0,40}")
_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|\\begin\{.*?\\end\{\w+\}", re.DOTALL)
_LEADS_ON = re.compile(r"(:[*_]*|\bis|\bare)\s*\n\s*")
_SENTENCE_END = re.compile(
    r"(?:\n|(?<!\bMr)(?<!\bMs)(?<!\bMrs)(?<!\bDr)(?<!\bRs)(?<!approx)(?<!\.)(?!(?<=\b[A-J])\. [}\d])"
    r"[.?][*_]*\s|!\s(?=[A-Z]))"
    r"(?![\s(]{0,8}(?i:or|maybe|perhaps)\b)|(?<!\\)#|</answer>"
)
_PADDING = r"(?:[\s$*{}]|\\[()\[\],; ]|\\(?:text|mbox|q?quad))"
_OR = r"(?i:or(?:,? (?:maybe|perhaps|possibly|else|alternatively))?|alternatively),?"
_BETWEEN_BOXES = re.compile(
    rf"{_PADDING}*(?:[,;/]|[,;(]?{_PADDING}*and|[,;(.]?{_PADDING}*{_OR}){_PADDING}*(?:[a-z](?:_\d)? ?={_PADDING}*)?"
)
_OTHER_BEFORE = re.compile(rf"(?<![^\s$])(-?[\d./]*\d)\$?,?\s{{1,4}}{_OR}\s{_PADDING}{{0,4}}$")
_OTHER_AFTER = re.compile(rf"{_PADDING}{{0,6}}[,.(]?{_PADDING}{{0,6}}{_OR}{_PADDING}{{1,6}}(?=[-\d\\])")
_HAS_VALUE = re.compile(r"\d|\\[A-Za-z]|\u03c0")


@dataclass(frozen=True)
class Answer:
    """What a response finally says."""

    value: Value | None = None  # None if the response gives no answer
    after_hashes: Value | None = None  # what its last #### mark gives, for GSM8K's format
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

    labels = [_last(_given(text, pattern)) for pattern in (_LABEL, _PHRASE)]
    mark = max(filter(None, (hashes, *labels)), key=re.Match.end, default=None)
    if box and (mark is None or mark.start() < (box_end or box.end())):
        value = _unless_taken_back(_boxed(text, box, box_end), text, box_end) if box_end else None
    elif mark:
        value = _stated(text, mark)
        if box and box_end:
            value = _unless_restated(value, text, mark, _boxed(text, box, box_end))
        elif hashes and hashes is not mark:
            value = _unless_restated(value, text, mark, after_hashes)
        value = _unless_taken_back(value, text, _statement_end(text, mark))
    else:
        value = _unmarked(text)
    return Answer(value, after_hashes, boxed=box_end is not None, text=text)


def open_mark(prompt: str) -> str:
    """The mark or the tag that a prompt ends in, for the response to go on from."""
    tail = prompt[-40:]
    found = re.search(rf"(?:\\boxed\{{|####|<answer>|{_REASONING_TAG.pattern}|{_CHANNEL.pattern})\s*\Z", tail)
    return found[0] if found else ""


def _given(text: str, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """The marks that give an answer, which that of `Let's verify our answer:` does not."""
    for mark in pattern.finditer(text):
        checks = _CHECK.finditer(text, max(mark.start() - 60, 0), mark.start())
        is_code = _CALL.match(text, mark.end() - 1)
        if not is_code and not any(check.end() == mark.start() for check in checks):
            yield mark


def _unless_restated(value: Value | None, text: str, mark: re.Match[str], earlier: Value | None) -> Value | None:
    """A closing sentence gives no new answer if it only names the choice, or has the answer among other numbers."""
    if value is None or earlier is None:
        return value
    if _CHOICE.fullmatch(value.text) and earlier.text[0] not in "(ABCDE":
        return value_of(f"({value.text.strip('()')}) {earlier.text}")
    is_among_others = earlier.text in value.text.split(", ") and is_prose(_sentence(text, mark.end()))
    return earlier if is_among_others else value


def _statement_end(text: str, mark: re.Match[str]) -> int:
    start = _BLANK.match(text, mark.end()).end()  # type: ignore[union-attr]
    end = _SENTENCE_END.search(text, start, start + _WINDOW)
    stop = end.start() if end else len(text)
    retraction = _TAKEN_BACK.search(text, start, stop)
    return retraction.start() if retraction else stop


def _unless_taken_back(value: Value | None, text: str, end: int) -> Value | None:
    """The answer that ends at `end`. If the response goes on to reject it, the last value after that."""
    retraction = _last(_TAKEN_BACK.finditer(text, end))
    if retraction and _is_of_something_else(text, end, retraction):
        retraction = None
    retraction = retraction or _DENIED.match(text, end)
    doubt = retraction or _ASKED.match(text, end)
    if doubt and _HAS_VALUE.search(text, doubt.end()):
        return _unmarked(text[doubt.end() :])
    return None if retraction else value


def _is_of_something_else(text: str, end: int, retraction: re.Match[str]) -> bool:
    """As in `One might say 61, but that is wrong`, or in `If this is wrong, tell me`."""
    start = retraction.start()
    if text.endswith("but ", 0, start) and _HAS_VALUE.search(text, end, start):
        return True
    if _HAS_VALUE.search(text, retraction.end()):  # a new answer follows
        return False
    clause = _SENTENCE_END.split(text[max(end, start - _WINDOW) : start])[-1]
    return bool(_CONDITION.match(clause) or (retraction[0].startswith("which") and _HAS_VALUE.search(clause)))


def _after_reasoning(response: str, reasoning_open: bool) -> str:
    """Nothing, if the reasoning was never closed."""
    channel = _last(_CHANNEL.finditer(response))
    if channel:
        response = response[channel.end() :] if channel[1] else ""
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
        is_title = title and not is_measure(title[1]) and digit and digit.start() >= title.end()
        return not mark[0].strip("#") and bool(is_title or _HEADING.match(text, mark.end()))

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


def _boxed(text: str, box: re.Match[str], end: int) -> Value | None:
    """The box, with whatever is listed beside it, as in `\\boxed{1} or \\boxed{2}`."""
    listed = [_contents(text, box, end)]
    start = box.start()
    window_start = max(start - _WINDOW, 0)
    for earlier in reversed(list(_BOX.finditer(text, window_start, start))):
        earlier_end = _box_end(text, earlier, start)
        if earlier_end is None or not _BETWEEN_BOXES.fullmatch(text, earlier_end, start):
            break
        listed.insert(0, _contents(text, earlier, earlier_end))
        start = earlier.start()
    before = _OTHER_BEFORE.search(text, max(window_start, start - 80), start)
    if before:
        listed.insert(0, before[1])
    after = _OTHER_AFTER.match(text, end)
    if after:
        other = _sentence(text, after.end())
        listed.append(other.rstrip(" .").removesuffix(")") if "(" in after[0].replace("\\(", "") else other)
    return value_of(", ".join(listed))


def _stated(text: str, mark: re.Match[str]) -> Value | None:
    if _NUMBERED.match(text, mark.end()):  # steps, which lead up to it
        return _unmarked(text[mark.end() :].lstrip(" *_:"))
    bullets = _BULLETS.match(text, mark.end())
    if bullets:
        return value_of(", ".join(line.strip()[2:] for line in bullets[1].strip().splitlines()))
    sentence = _sentence(text, mark.end())
    if mark.re is not _LABEL:  # after `Answer:` it is a factorial, and in prose an exclamation
        sentence = sentence.rstrip("!* ")
    value = value_of(_ASIDE.sub(r"\1", sentence))
    stressed = [part for part in _BOLD.findall(sentence + "**") if _HAS_VALUE.search(part)]
    if value and ", " in value.text and len(stressed) == 1 and is_prose(sentence):
        return value_of(stressed[0])
    return value


def _sentence(text: str, start: int) -> str:
    """From `start` to the end of the sentence or line. Displayed mathematics is one piece, however many its lines."""
    window = text[start : start + _WINDOW].lstrip(" \t\r\n*_:,}")
    window = _DISPLAY.sub(lambda display: display[0].replace("\n", " "), window)
    window = _LEADS_ON.sub(r"\1 ", window)
    end = _SENTENCE_END.search(window)
    if end is None:
        return window.strip() if len(text) <= start + _WINDOW else ""
    return window[: end.start()].strip()


def _unmarked(text: str) -> Value | None:
    """The last value in the text, or its last line if it holds no mathematics."""
    text = _without_check(_HEADING_NUMBER.sub("", text))
    if any(item[1] == "1" for item in _ITEM_NUMBER.finditer(text)):
        text = _ITEM_NUMBER.sub("", text)
    found = _last(_HAS_VALUE.finditer(text))
    if found is None:
        return value_of(text.strip()[-_WINDOW:].rpartition("\n")[2].rstrip("!"))
    before = _SENTENCE_END.split(text[max(found.start() - _WINDOW, 0) : found.start()])[-1]
    value = last_value(before + _sentence(text, found.start()).rstrip("!* "))
    is_rejected = _TAKEN_BACK.search(text, found.end()) or _DENIED.match(text, found.end())
    return None if is_rejected else value


def _without_check(text: str) -> str:
    """Without a check of the answer, if one sentence of that holds the last values."""
    check = _last(_CHECK.finditer(text))
    if check is None or not _HAS_VALUE.search(text, 0, check.start()):
        return text
    sentences = _SENTENCE_END.split(_LEADS_ON.sub(r"\1 ", text[check.end() :][:_WINDOW]), maxsplit=1)
    goes_on = len(text) > check.end() + _WINDOW or any(map(_HAS_VALUE.search, sentences[1:]))
    return text if goes_on or _TAKEN_BACK.search(text, check.end()) else text[: check.start()]
