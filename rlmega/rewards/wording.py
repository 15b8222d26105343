"""The words around a value, such as its unit. One side may leave them out, but the two may not contradict each other.

It reads text in which values.py has put each word between « and », in lower case.
"""

import re
from dataclasses import dataclass

# Each measure's spellings, the first of which names it. All of them may also take a plural's s.
_SPELLINGS = (
    "nm nanometer nanometre, mm millimeter millimetre, cm centimeter centimetre, dm decimeter decimetre, "
    "m meter metre, km kilometer kilometre, in inch inches, ft foot feet, yd yard, mi mile, acre, ha hectare, "
    "mg milligram, g gram, kg kilogram kilo, oz ounce, lb pound, ton tonne, "
    "ml milliliter millilitre cc, l liter litre, gal gallon, quart, pint, cup, "
    "ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year, "
    "degree deg, rad radian, k kelvin, dollar usd, cent, euro, rupee, yuan, "
    "n newton, j joule, kj kilojoule, w watt, kw kilowatt, kwh, v volt, hz hertz, khz, mhz, rpm"
)
_GROUPS = [group.split() for group in _SPELLINGS.split(",")]
_MEASURES: dict[str, tuple[str, ...]] = {word: (group[0],) for group in _GROUPS for word in group}
_MEASURES |= {scale: ("degree", scale) for scale in ("celsius", "fahrenheit")}
_MEASURES |= {"mph": ("mi", "h")} | dict.fromkeys(("kph", "kmph", "kmh"), ("km", "h"))
_POWERS = {"square": "2", "sq": "2", "cubic": "3", "cu": "3"}
_FILLER = re.compile(
    r"a[nst]?|the|and|or|is|are|was|were|be|will|has|have|had|of|in|on|to|by|for|per|each|so|thus|then|therefore|hence"
    r"|it|he|she|they|we|i|there|that|this|all|total|left|altogether|exactly|only|answer|units?|square|sq|cubic|cu"
    r"|st|nd|rd|th"
)
_MONTHS = re.compile("january|february|march|april|may|june|july|august|september|october|november|december")
_WORD = re.compile(r"(?:«([^»]*)»|(?<=»/)([a-z])\b)(?: ?\^\{?(\d))?")
_AMOUNT = re.compile(r"(?<![\w./^])(\d+) ?«([^»]*)»")
_VALUE = re.compile(r"[^\s«».,:;(]")
_CONDITIONS = re.compile(r"[<>]|\\(?:[lgn]e|cup)(?![A-Za-z])|\b([a-z]) *=.*\b(?!\1)[a-z] *=|^\D*$")


@dataclass(frozen=True)
class Wording:
    measures: tuple[str, ...] = ()  # such as ("km", "h") or ("cm2",)
    before: frozenset[str] = frozenset()  # the other words that say something, before the value
    after: frozenset[str] = frozenset()
    needed: frozenset[str] = frozenset()  # those that are no unit, and without which the value means something else
    joint: str | None = None  # "and" or "or", between conditions or choices
    amounts: frozenset[tuple[str, str]] = frozenset()  # each plain number that has a measure, with it

    @property
    def words(self) -> frozenset[str]:
        return self.before | self.after


def is_measure(word: str) -> bool:
    return bool(_measure(word.lower()))


def wording_of(text: str) -> Wording:
    value = _VALUE.search(re.sub("«[^»]*»", lambda word: " " * len(word[0]), text))
    start = value.start() if value else 0
    measures: list[str] = []
    before: set[str] = set()
    after: set[str] = set()
    power = ""
    for found in _WORD.finditer(text):
        word = found[1] or found[2]
        is_preposition = word == "in" and text.startswith(" «", found.end())
        if found.start() > start and _measure(word) and not is_preposition:
            measures += [name + (found[3] or power) for name in _measure(word)]
        elif not _FILLER.fullmatch(word):
            (after if found.start() > start else before).add(_stem(word))
        power = _POWERS.get(word, "")
    if "°" in text:
        measures.insert(0, "degree")
    amounts = frozenset((number, _measure(word)[0]) for number, word in _AMOUNT.findall(text) if _measure(word))
    has_number = re.search(r"[\d\\]", text)
    needed = {word for word in before | after if not has_number or _MONTHS.fullmatch(word)}
    return Wording(
        tuple(dict.fromkeys(measures)), frozenset(before), frozenset(after), frozenset(needed), _joint(text), amounts
    )


def agree(truth: Wording, given: Wording) -> bool:
    if not truth.needed <= given.words or len({truth.joint, given.joint} - {None}) > 1:
        return False
    if len(truth.amounts) == len(given.amounts) > 1 and truth.amounts != given.amounts:
        return False
    # A sentence may lead up to its value with any words, unless the ground truth has some there too.
    offered = given.words if truth.before else given.after
    if truth.measures and given.measures:
        is_start = all(one == other for one, other in zip(truth.measures, given.measures, strict=False))
        return (is_start or set(truth.measures) == set(given.measures)) and _nested(truth.words, offered)
    return _nested(truth.words.union(truth.measures), offered.union(given.measures))


def _nested(one: frozenset[str], other: frozenset[str]) -> bool:
    return one <= other or other <= one


def _measure(word: str) -> tuple[str, ...]:
    return _MEASURES.get(word) or (_MEASURES.get(word.removesuffix("s"), ()) if len(word) > 2 else ())


def _stem(word: str) -> str:
    """The same for `increase`, `increases` and `increased`."""
    return word if _MONTHS.fullmatch(word) else re.sub(r"(?<=\w{3})(?:ies|ing|e?[sd]|[ey])$", "", word)


def _joint(text: str) -> str | None:
    """Between solutions of one unknown, `and` and `or` say the same."""
    joints = {word for word in ("and", "or") if f"«{word}»" in text} | ({"or"} if r"\cup" in text else set())
    return joints.pop() if len(joints) == 1 and _CONDITIONS.search(text) else None
