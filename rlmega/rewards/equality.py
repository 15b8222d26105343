"""Whether two values, as values.py reads them, are the same mathematics. Nothing is rounded."""

import re
from collections.abc import Sequence
from fractions import Fraction

from rlmega.rewards.values import Value
from rlmega.rewards.wording import agree

_DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)"
_SYMBOL = (
    r"(?!\\(?:sqrt|pi|infty)(?![A-Za-z]))(?:m? ?\\[A-Za-z]+ ?(?:\{\w+\}|\\?[A-Za-z]+)?|\\angle ?\d|[^\W\d_]+)"
    r"(?:_(?:\w|\{[^{}]+\}))?(?:'+|\^\{-1\})?(?: ?\((?:[^()]|\([^()]*\))+\)|\[\w+\])?"
)
# What a question may ask for by name: x, f(3), \angle ABC, |AB|, [ABC], dy/dx, (x, y), or the m + n of a contest.
_NAME = re.compile(
    rf"{_SYMBOL}|\|{_SYMBOL}\||\[[A-Z]+\]|\\frac\{{[A-Za-z]+\}}\{{[A-Za-z]+\}}|d[a-z]/d[a-z]"
    r"|\([a-z](?:, ?[a-z])+\)|([a-z])(?: ?\+ ?(?!\1)[a-z])+"
)
_CHOICE = re.compile(r"\(? ?([A-J])(?: ?\)|[:.]|(?= \())[ ,]*(?!.*\b[A-J]\b)(.*)")
_WORKED = re.compile(r"([\d.]+) \(([\d. ]+(?:(?:[-+*/]|\\times|\\cdot|\\div)[\d. ]+)+)\)")
_PERCENTAGE = re.compile(rf"({_DECIMAL}) ?%")
_CLOCK = re.compile(r"0?(\d{1,2}:\d\d) *([AP]M)?")
_IN_BASE = re.compile(r"(\w+)_\{?\(?(\d+)\)?\}?")
_INEQUALITY = re.compile(r"(<|>|\\[lg]e(?![A-Za-z]))")


def same_number(truth: Fraction, value: Value | None) -> bool:
    """Whether the value is that number, worked out: `3 + 4` is not yet 7, and `3 + 4 = 7` is."""
    if value is None:
        return False
    results = (re.sub(r"(?<=\d)[mgshL]$| *[%!]$", "", _result(item)) for item in _split(value.text, ","))
    return all(rational(result) == truth for result in results)


def same_value(truth: Value, value: Value | None) -> bool:
    """A lone letter after the ground truth's number is a variable, unless the answer has it as its unit."""
    if value is None or not agree(truth.wording, value.wording):
        return False
    wanted = truth.text if value.wording.measures else truth.literal
    readings = dict.fromkeys([(wanted, value.text), (truth.literal, value.literal)])
    return any(_same_choice(*reading) for reading in readings)


def _same_choice(truth: str, value: str) -> bool:
    """`(C) 42` is both the choice and its value."""
    truth_choice = _CHOICE.fullmatch(truth)
    choice = _CHOICE.fullmatch(value)
    if truth_choice and choice:
        return truth_choice[1] == choice[1]
    truths = truth_choice.groups() if truth_choice else [truth]
    values = choice.groups() if choice else [value]
    return any(_same_list(one, other) for one in truths for other in values if one and other)


def rational(text: str) -> Fraction | None:
    """The value of a decimal, a fraction or a mixed number, and None for anything else."""
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] *", "", text)
    if re.fullmatch(rf"{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?", text):
        return sign * Fraction(text)
    repeating = re.fullmatch(r"(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?", text)
    if repeating:
        whole, fixed, period = repeating.groups()
        tail = Fraction(int(period), 10 ** len(period) - 1)
        return sign * (int(f"0{whole}{fixed}") + tail) / Fraction(10 ** len(fixed))
    fraction = re.fullmatch(rf"(?:(\d+) +)?({_DECIMAL}) ?/ ?({_DECIMAL})", text)
    fraction = fraction or re.fullmatch(rf"(\d+)? *\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}", text)
    if fraction and Fraction(fraction[3]):
        return sign * (int(fraction[1] or 0) + Fraction(fraction[2]) / Fraction(fraction[3]))
    return None


def _same_list(truth: str, value: str) -> bool:
    """Solutions may come in any order, and coordinates may not. Where one value is wanted, all given must be it."""
    if _same_text(truth, value):
        return True
    truths = _items(truth)
    values = _items(value)
    if len(truths) == 1:
        as_point = len(values) > 1 and _same_item(truths[0], _point(values))
        return as_point or all(_same_item(truths[0], item) for item in values)
    if len(values) == 1:
        return _same_item(_point(truths), values[0])
    if len({_variable(item) for item in truths} - {None}) > 1 and not any(map(_variable, values)):
        return _in_order(truths, values)
    for wanted in truths:
        match = next((item for item in values if _same_item(wanted, item)), None)
        if match is None:
            return False
        values.remove(match)
    return not values


def _in_order(truths: Sequence[str], values: Sequence[str]) -> bool:
    return len(truths) == len(values) and all(map(_same_list, truths, values))


def _point(items: list[str]) -> str:
    """`y = 2, x = 1` as `(1, 2)`."""
    ordered = sorted(items, key=lambda item: _variable(item) or "")
    return f"({', '.join(map(_result, ordered))})"


def _items(text: str) -> list[str]:
    """The members of a list, a set or a union, with both signs of a ±."""
    text = re.sub(r"^[a-z] *(?:\\in|=) *(?=\\\{|[(\[].*\\cup)", "", text)
    items = []
    for part in _split(text, r",|\\cup"):
        for item in _split(_inside(part, r"\{", r"\}") or part, ","):
            if re.search(r"\\pm|\\mp", item):
                items.append(item.replace(r"\pm", "+").replace(r"\mp", "-").removeprefix("+").strip())
                items.append(item.replace(r"\pm", "-").replace(r"\mp", "+"))
            else:
                items.append(_as_interval(item))
    return items


def _as_interval(text: str) -> str:
    """`1 < x \\le 2` as `(1, 2]`. Anything but numeric bounds on one variable stays as it is."""
    parts = [part.strip() for part in _INEQUALITY.split(text)]
    terms = parts[::2]
    signs = parts[1::2]
    if signs and set(signs) <= {">", r"\ge"}:
        terms.reverse()
        signs = [{">": "<", r"\ge": r"\le"}[sign] for sign in reversed(signs)]
    unknowns = [term for term in terms if re.search("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", term))]
    if not signs or not set(signs) <= {"<", r"\le"} or len(unknowns) != 1 or len(unknowns[0]) != 1:
        return text
    if terms[0] == unknowns[0]:
        terms.insert(0, r"-\infty")
        signs.insert(0, "<")
    if terms[-1] == unknowns[0]:
        terms.append(r"\infty")
        signs.append("<")
    if len(terms) != 3:
        return text
    return f"{'(' if signs[0] == '<' else '['}{terms[0]}, {terms[2]}{')' if signs[1] == '<' else ']'}"


def _same_item(truth: str, value: str) -> bool:
    """A leading `x =` counts only where both have one, or where the ground truth is an equation such as a line's."""
    truth_sides = _sides(truth)
    sides = _sides(value)
    truth_is_value = len(truth_sides) == 1 or bool(_NAME.fullmatch(truth_sides[0]))
    if len(truth_sides) == 1 or len(sides) == 1:
        return truth_is_value and _same_term(truth_sides[-1], _result(value))
    if truth_is_value and _NAME.fullmatch(sides[0]):
        variables = {_variable(truth), _variable(value)} - {None}
        if len(variables) < 2 and _same_term(truth_sides[-1], _result(value)):
            return True
    from rlmega.rewards import symbolic  # sympy takes a second to import

    return symbolic.same_relation(f"{truth_sides[0]} = {truth_sides[-1]}", f"{sides[0]} = {sides[-1]}")


def _result(item: str) -> str:
    """The 5 of `x = 5`, `2 + 3 = 5` or `5 (2 + 3)`. An equation that is false or not yet solved stays as it is."""
    worked = _WORKED.fullmatch(item)
    if worked and _same_term(worked[1], worked[2]):
        return worked[1]
    *earlier, last = _sides(item)
    if earlier and _NAME.fullmatch(earlier[0]):  # a formula for it may follow, whose variables only the question knows
        earlier = [side for side in earlier if not re.search(r"[^\W\d_]", re.sub(r"\\[A-Za-z]+", "", side))]
        earlier = [side for side in earlier if not _NAME.fullmatch(side)]
    return last if all(_same_term(side, last) for side in earlier) else item


def _sides(item: str) -> list[str]:
    """The sides of an equation, or the item alone. An approximation that follows an exact value is left out."""
    parts = _split(item, r"\\approx")
    exact = "=".join(parts[:2]) if _NAME.fullmatch(parts[0]) and parts[0] != r"\pi" else parts[0]
    return _split(exact, r"=|\\in(?![A-Za-z])")


def _variable(item: str) -> str | None:
    """The x of `x = 1` or `x_2 = 1`."""
    named = re.match(r"([A-Za-z])(?:_\{?\w+\}?)? *=", item)
    return named[1] if named else None


def _same_term(truth: str, value: str) -> bool:
    if _same_text(truth, value):
        return True
    truth_members = _members(truth)
    members = _members(value)
    if truth_members or members:
        return truth[:1] + truth[-1:] == value[:1] + value[-1:] and _in_order(truth_members, members)
    if truth.endswith("%") != value.endswith("%"):  # a unit, or a hundredth
        as_unit = _same_term(truth.rstrip("% "), value.rstrip("% "))
        return as_unit or _same_term(_hundredths(truth), _hundredths(value))
    return _same_scalar(truth.rstrip("% "), value.rstrip("% "))


def _hundredths(text: str) -> str:
    return rf"\frac{{{text.rstrip('% ')}}}{{100}}" if text.endswith("%") else text


def _same_scalar(truth: str, value: str) -> bool:
    numbers = [rational(truth), rational(value)]
    if None not in numbers:
        return numbers[0] == numbers[1]
    for pattern in (_CLOCK, _IN_BASE):  # the p.m. or the base may be left out, and may not differ
        wanted = pattern.fullmatch(truth)
        given = pattern.fullmatch(value)
        if wanted and given:
            return wanted[1] == given[1] and (wanted[2] == given[2] or None in (wanted[2], given[2]))
    if "«" in truth + value or len(_sides(value)) > 1:
        return False
    from rlmega.rewards import symbolic

    if numbers[0] is not None:
        truth = rf"\frac{{{numbers[0].numerator}}}{{{numbers[0].denominator}}}"
    if numbers[1] is not None:
        value = rf"\frac{{{numbers[1].numerator}}}{{{numbers[1].denominator}}}"
    return symbolic.same_expression(*(_PERCENTAGE.sub(r"(\\frac{\1}{100})", text) for text in (truth, value)))


def _same_text(truth: str, value: str) -> bool:
    """But for spaces, unless they part two numbers."""
    texts = [re.sub(r"[«»]|(?<!\d) | (?!\d)", "", text) for text in (truth, value)]
    if "«" in truth + value or re.fullmatch("[A-J]", texts[0]):
        return texts[0].lower() == texts[1].lower().strip("()")
    return texts[0] == texts[1]


def _members(text: str) -> list[str]:
    """Those of a tuple or an interval. Anything else has none."""
    inner = _inside(text, text[0], text[-1]) if text.startswith(("(", "[")) and text.endswith((")", "]")) else None
    members = _split(inner, ",") if inner else []
    return members if len(members) > 1 else []


def _inside(text: str, opening: str, closing: str) -> str | None:
    """What one pair of brackets around the whole text holds."""
    if not (text.startswith(opening) and text.endswith(closing)):
        return None
    inner = text[len(opening) : -len(closing)]
    depth = 0
    for character in inner:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return None
    return inner


def _split(text: str, separator: str) -> list[str]:
    """At each separator that is in no brackets."""
    parts = []
    depth = 0
    start = 0
    for token in re.finditer(rf"({separator})|[(\[{{)\]}}]", text):
        if token[1] is None:
            depth += 1 if token[0] in "([{" else -1
        elif depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]
