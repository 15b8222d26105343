"""Reads the value in an answer or a ground truth: one spelling of its mathematics, and the words around it."""

import re
import string
from dataclasses import dataclass, replace
from decimal import Decimal

from rlmega.rewards.wording import Wording, is_measure, wording_of

LONGEST = 1000  # characters of a value

_SYMBOLS = str.maketrans(
    {
        "\u2212": "-",
        "\u2013": "-",
        "\u00d7": r"\times ",
        "\u2217": "*",
        "\u2044": "/",
        "\uff0c": ",",
        "\u222a": r"\cup ",
        "\u2019": "'",
        "\u2014": "; ",
        "·": r"\cdot ",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "√": " sqrt ",
        "½": r"\frac{1}{2}",
        "⅓": r"\frac{1}{3}",
        "⅔": r"\frac{2}{3}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
        "º": "°",
        **dict.fromkeys('«»`"“”€£¥₹✅✓✔。', " "),
    }
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# (pattern, replacement), applied in order.
_SPELLINGS = [
    (r"(?<=[\w)])\*\*(?=[\d(])", "^"),
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?|\\(?:displaystyle|[lL]arge|huge)|\\!|\\?\$|\*\*|__", ""),
    (r"\\[()\[\],;: ]|\\q?quad|\\(?:rm|bf)\b|~|&|\s", " "),
    (r"^[ *_]+|[*_]+(?=[ .]*$)", ""),
    (r"\\textcolor\{\w+\}|\\color\{\w+\}(?=\{)", r"\\mathbf"),
    (r"\{\\color\{\w+\}", r"\\mathbf{"),
    (r"\\color\{\w+\}|</?(?:[bu]|em|strong)>", ""),
    (r"(?<=\d) x (?=\d)", r" \\times "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\([lgn]e)q(?:slant)?(?![A-Za-z])", r"\\\1 "),
    (r"<=", r"\\le "),
    (r"[-=]+>|→|⇒|\\(?:implies|[rR]ightarrow)", " gives "),
    (r">=", r"\\ge "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing|\\\{ *\\\}", r"\\emptyset"),
    (r"\\mathbb ?\{?R\}?|\b[Aa]ll real numbers\b", r"(-\\infty,\\infty)"),
    (r" ?(?:\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\(?:text)?degree)", "°"),
    (r"° ?(?:C\b|\\(?:text|mathrm)\{ ?C\})", "° celsius "),
    (r"° ?(?:F\b|\\(?:text|mathrm)\{ ?F\})", "° fahrenheit "),
    (r"\\?%|\bper ?cent\b", "%"),
    (r"\^\{?(?:\\(?:text|mathrm)\{)?(?:st|nd|rd|th)\}+|_\{?\\(?:text|mathrm)\{[A-Za-z]+\}\}?", ""),
    (r"(:\d\d *(?:\\text\{ *)?)([apAP])\.?[mM]\b\.?", lambda time: f"{time[1]} {time[2].upper()}M"),
    (r"(?<![\\A-Za-z])sqrt *(?:\(([^()]*)\)|([\d.]*\d|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z])(sqrt|pi|sin|cos|tan|cot|csc|log|ln|exp)(?![A-Za-z])", r"\\\1"),
    (r"(?<![\\A-Za-z])inf(?:inity)?\b", r"\\infty"),
    (r"\b[Nn]egative +(?=[\d\\])", "-"),
    (r"\^\(([^()]*)\)", r"^{\1}"),
]
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*?)\\end\{\1\}", re.DOTALL)
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TEXT = re.compile(
    r"\\(?:text(?:rm|bf|it|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|boxed|fbox|underline|emph|boldsymbol|bm)"
    rf" *({_GROUP})"
)
_ANGLE = re.compile(
    r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)?) *"
    rf"(\((?:[^()]|\([^()]*\))*\)°?|{_GROUP}°?|\\frac{_GROUP}{_GROUP}°?|[\d.]*[a-z]?°|[\d.]+ degrees?\b)"
)
_LETTERS = re.compile(r"«[^»]*»|\\(?:begin|end|operatorname)\{\w+\}|\\[A-Za-z]+|([^\W\d_]+(?:'[a-z]+)?)")
_SHORT_WORDS = re.compile(r"a[nst]|b[ey]|do|go|he|i[fnst]|m[ey]|no|o[fhknr]|so|to|u[ps]|we|mr?s|mr|dr|sq|cu|rs")
_SUFFIXES = re.compile(r"pts|mln|bn|(?<=1)st|(?<=2)nd|(?<=3)rd|th")
_AFTER_A_NUMBER = r"(?<![^ =])(-?[\d.,/]*\d) "
_LETTER_UNIT = re.compile(rf"{_AFTER_A_NUMBER}([mgshLNJWVK])((?:\^\{{?\d\}}?)?)(?= *(?:$|[,.;(]|«))")
_RATE = re.compile(rf"{_AFTER_A_NUMBER}([mgLNJ])(?=/(?:[sh]\b|«))")
_BEFORE_A_TERM = re.compile(r"(?:[+=*{]|(?<![A-Za-z]{3})-|\\[a-z]+) ?$")
_ALGEBRA = re.compile(r"[-+] *\d*[A-Za-z](?![A-Za-z])|(?<![A-Za-z])[A-Za-z](?:\^\{?\d\}?)? *[-+]")
_CURRENCY = re.compile(r"[ $*]*(?:\\\$|€)")

# From here on a word stands between « and », in lower case.
_WORDS = re.compile(r"«[^»]*»(?:\^\{?-?\d\}?)?(?:[ /.:-]*«[^»]*»(?:\^\{?-?\d\}?)?|/[a-z]\b(?:\^\{?\d\}?)?)*")
_OPERATORS = (*"+*/=)]}", "- ", r"\approx", r"\times")
_OPERATIONS = ("«of»", "«times»", "«plus»", "«minus»", "«by»")
_HEDGE = re.compile(r"«(?:or|maybe|perhaps|possibly|could|might|but|otherwise|else|alternatively|wait|actually)»")
_EXPLANATION = re.compile(
    r"[,;(] *«(?!and»)|«(?:because|since|which|where|when|as|for|with|in(?=» *[\d«])|per(?!» «)|after|at|on|from)»"
    r"|(?<=[\d}»%°]) \((?=[^()]*[«=])"
)
_CHANGES_THE_VALUE = re.compile(
    r"«(?:not|[a-z]+n't|than|least|most|over|under|above|below|except|minus|twice|half|(?:root|half)» «of)» *[-\d\\]"
    r"|[\d}] *«(?:squared|cubed|factorial|halves|(?:third|[a-z]+(?<!mon)(?<!leng)(?<!pa)th)s)»"
    r"|[\d}] *«(?:dozen|hundred|thousand|lakh|crore|[a-z]+illion)s?»"
    r"|(?:^|[-+]) *(?:«[^»]*» *)+[+^]|\+ *(?:«[^»]*» *)+(?:$|[-)}])"  # a whole term
    r"|«and» «a» «(?:half|third|quarter)»|«or»[^\d\\]*«[^»]*»\W*$|^(?: *«[^»]*»)+ *«or»"
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "mln": 10**6, "bn": 10**9}
_SCALED = re.compile(rf"(\d+(?:\.\d+)?) *«({'|'.join(_SCALES)})s?»")
_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d|,\d)")


@dataclass(frozen=True)
class Value:
    """LaTeX without words or units, in which commas part several values."""

    text: str
    literal: str  # the same, but the lone letter of `2 h` is a variable and no unit
    wording: Wording


def value_of(statement: str) -> Value | None:
    """The value that a statement gives: `She has $1,200 left` is `1200`. A statement that is all words, or whose
    words change its value, comes back as text."""
    value = _value(_marked(statement))
    currency = _CURRENCY.match(statement)
    if value and currency and not value.wording.measures:
        return replace(value, wording=replace(value.wording, measures=("euro" if "€" in currency[0] else "dollar",)))
    return value


def is_prose(statement: str) -> bool:
    """Whether its numbers are parts of a sentence, as in `He pays $64 for 16 glasses`, and no list or alternatives."""
    text = _marked(statement)
    is_listed = "«and»" in text or re.search(r"[\d}] *[,;] *[-\d\\]", _THOUSANDS.sub("0", text))
    return text.startswith("«") and not (is_listed or _HEDGE.search(text) or _CHANGES_THE_VALUE.search(text))


def last_value(sentence: str) -> Value | None:
    """The last of the values in a sentence, with any that are listed beside it."""
    text = _marked(sentence)
    start = 0
    for words in _WORDS.finditer(text):
        joins = words[0] == "«and»" or _HEDGE.search(words[0])
        rest = text[words.end() :]
        if words[0].endswith(_OPERATIONS) and "=" in rest:  # `half of 20 = 10` is no claim that 20 is 10
            start = text.rindex("=")
        elif not joins and re.search(r"[\d\\]", _WORDS.sub("", rest)) and not rest.lstrip().startswith(_OPERATORS):
            start = max(start, words.start())
    return _value(text[start:])


def _marked(text: str) -> str:
    """In one spelling, with its words marked."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _MATRIX.sub(_as_tuple, text.translate(_SYMBOLS))
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    text = _ANGLE.sub(_in_radians, text)
    text = _TEXT.sub(_unwrapped, _TEXT.sub(_unwrapped, text))
    text = _LETTERS.sub(_mark_if_word, re.sub(" +", " ", text))
    text = re.sub(r"(?<![\w\\«])([aI]|^A)(?= «(?!or»|and»|is»|because»))", lambda word: f"«{word[0].lower()}»", text)
    return _RATE.sub(lambda rate: f"{rate[1]} «{rate[2].lower()}»", text).strip()


def _in_radians(call: re.Match[str]) -> str:
    """Under a trigonometric function, a degree is no unit to leave out."""
    angle, degrees = re.subn(r"°| degrees?\b", r"\\cdot\\frac{\\pi}{180}", call[2])
    return f"{call[1]}({angle})" if degrees else call[0]


def _as_tuple(matrix: re.Match[str]) -> str:
    """A column as a tuple, and any other matrix as a tuple of rows."""
    rows = [row for row in matrix[2].split("\\\\") if row.strip()]
    return f"({', '.join('(' + row.replace('&', ', ') + ')' if '&' in row else row for row in rows)})"


def _unwrapped(command: re.Match[str]) -> str:
    """What \\text{} holds. Letters there are words, though one alone is so only as the unit after a value."""
    inner = command[1][1:-1]
    if not command[0].startswith((r"\text", r"\mathrm", r"\mbox")):
        return f" {inner} "
    follows_value = re.search(r"(?:[\d}]|\\pi) *$", command.string[: command.start()])
    if follows_value and re.fullmatch(r" *(?![ie])[A-Za-z](?:/\w+)?(?:\^\d)? *", inner):
        return f" «{inner.strip()[0].lower()}»{inner.strip()[1:]}"
    words = re.sub(r"(?<![\\«A-Za-z])(?![AP]M\b)[A-Za-z]{2,}", lambda word: f"«{word[0].lower()}»", inner)
    return f" {words.strip()}"


def _mark_if_word(letters: re.Match[str]) -> str:
    run = letters[1]
    if run is None or re.fullmatch(r"[A-Za-z\u03b1-\u03c9]", run):
        return letters[0]
    return f"«{run.lower()}»" if _is_word(letters) else run


def _is_word(letters: re.Match[str]) -> bool:
    """`cm` and `apples` are words. `ab`, `xyz`, the `abd` of `2abd` and the `by` of `ax + by` are products."""
    text = letters.string
    word = letters[0].lower()
    before = text[: letters.start()]
    after = text[letters.end() :]
    glued = bool(re.search(r"[\d}^_]$", before[-1:]))
    goes_on = bool(re.match(r"[\^_]| ?[-+*=](?![a-z]{3})", after))
    ends = bool(re.match(r" ?(?:$|[)}/])", after))
    opens_term = bool(_BEFORE_A_TERM.search(before[-12:]) if before else goes_on or after.startswith("/"))
    if not word.isascii():
        return True
    if is_measure(word) and not (opens_term and len(word) < 4 and not before.endswith("\\pi ")):
        return not (len(word) == 2 and (glued or goes_on) and _ALGEBRA.search(text))
    if opens_term and len(word) < 4 and (goes_on or ends):
        return False
    if _SUFFIXES.fullmatch(text, letters.start(), letters.end()):
        return not goes_on
    if _SHORT_WORDS.fullmatch(word):
        is_factor = ends and letters[0].islower() and bool(re.search(r"[\d}] $", before[-2:]))
        return not (glued or is_factor or re.match(r"[\^_]| ?[+*=]|-[a-z]", after))
    speakable = len(word) > 2 and re.search("[aeiouy]", word) and word not in string.ascii_lowercase
    return bool(speakable) and not glued


def _value(text: str) -> Value | None:
    if not re.search(r"[(\[]|\\\{", re.sub(r"\([^(),]*\)", "", text)):  # in brackets, commas part items
        text = _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    text = _SCALED.sub(lambda scaled: f"{Decimal(scaled[1]) * _SCALES[scaled[2]]:f}", text)
    text = re.sub(r"[,(]? *(?:«or» )?«(?:approximately|about|roughly)»", r" \\approx ", text)
    text = _without_explanation(text).strip()
    with_units = _LETTER_UNIT.sub(lambda unit: f"{unit[1]} «{unit[2].lower()}»{unit[3]}", text)
    value = _mathematics(with_units)
    wording = Wording() if "«" in value else wording_of(with_units)
    return Value(value, _mathematics(text), wording) if 0 < len(value) <= LONGEST else None


def _mathematics(text: str) -> str:
    text = text.replace("°", " ")
    value = _without_words(text)
    return text.strip(" .,:;") if not re.search(r"\w", value) or _CHANGES_THE_VALUE.search(text) else value


def _without_explanation(text: str) -> str:
    """`The sum of 3 and 4 is 7, since ...` is `7`. Nothing goes that offers another value."""
    verb = re.search(r"«(?:is|are|equals)»:? *(?=[^« :])", text)
    if verb and text.startswith("«") and not _HEDGE.search(text, 0, verb.start()):
        text = text[verb.end() :]
    explanation = _EXPLANATION.search(text)
    if explanation and not text.startswith("«") and not _HEDGE.search(text, explanation.start()):
        return text[: explanation.start()]
    return text


def _without_words(text: str) -> str:
    """Words between two values become a comma, and all others go."""

    def gap(words: re.Match[str]) -> str:
        before = text[: words.start()].rstrip()
        after = text[words.end() :].lstrip()
        in_a_formula = before.endswith(tuple("+-*/=([{")) or after.startswith(_OPERATORS)
        return " " if in_a_formula and "«and»" not in words[0] and not _HEDGE.search(words[0]) else ","

    value = re.sub(r"\( *\)", "", _WORDS.sub(gap, text))
    value = re.sub(r" *[,;](?:[ ,;]|: |\.(?!\d))*", ", ", value)
    value = re.sub(r"^(?:[ ,:=]|\\approx)+", "", value).rstrip(" .,:?")
    if value.endswith(")") and "," not in value and value.count(")") > value.count("("):
        return value[:-1].rstrip(" .")
    return value
