"""Reads the value in an answer or a ground truth: one spelling of its mathematics, without markup, words or units."""

import re
import string
from decimal import Decimal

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
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?|\\displaystyle|\\!|\\?\$|\*\*|__", ""),
    (r"\\[()\[\],;: ]|\\q?quad|\\(?:rm|bf)\b|~|&|\s", " "),
    (r"^[ *_]+|[*_]+(?=[ .]*$)", ""),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\([lgn]e)q(?:slant)?(?![A-Za-z])", r"\\\1 "),
    (r"<=", r"\\le "),
    (r"[-=]+>|→|⇒|\\(?:implies|[rR]ightarrow)", " gives "),
    (r">=", r"\\ge "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\varnothing|\\\{ *\\\}", r"\\emptyset"),
    (r"\\mathbb ?\{?R\}?|\b[Aa]ll real numbers\b", r"(-\\infty,\\infty)"),
    (r"(?:\^ ?\{? ?\\circ(?: ?\})?|°|\\(?:text)?degree)(?: ?(?:[CF]\b|\\(?:text|mathrm)\{ ?[CF]\}))?", " "),
    (r"\\?%|\bper ?cent\b", "%"),
    (r"\^\{?(?:\\(?:text|mathrm)\{)?(?:st|nd|rd|th)\}+|_\{?\\(?:text|mathrm)\{[A-Za-z]+\}\}?", ""),
    (r"(:\d\d *(?:\\text\{ *)?)([apAP])\.?[mM]\b\.?", lambda time: f"{time[1]} {time[2].upper()}M"),
    (r"(?<![\\A-Za-z])sqrt *(?:\(([^()]*)\)|([\d.]*\d|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z])(sqrt|pi|sin|cos|tan|cot|log|ln|exp)(?![A-Za-z])", r"\\\1"),
    (r"(?<![\\A-Za-z])inf(?:inity)?\b", r"\\infty"),
    (r"\b[Nn]egative +(?=[\d\\])", "-"),
    (r"\^\(([^()]*)\)", r"^{\1}"),
]
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*?)\\end\{\1\}", re.DOTALL)
_TEXT = re.compile(r"\\(?:text(?:rm|bf|it|normal)?|math(?:rm|bf|it)|mbox|boxed|fbox) *\{((?:[^{}]|\{[^{}]*\})*)\}")
_LETTERS = re.compile(r"«[^»]*»|\\(?:begin|end|operatorname)\{\w+\}|\\[A-Za-z]+|([^\W\d_]+(?:'[a-z]+)?)")
_SHORT_WORDS = re.compile(
    r"a[nst]|b[ey]|do|go|he|i[fnst]|m[ey]|no|o[fhknr]|so|to|u[ps]|we|mr?s|mr|dr"
    r"|[cdkmn]m|[km]g|ml|ft|yds?|mi|lbs?|oz|sq|cu|hrs?|yrs?|[km]ph|kmph|kmh|rpm|[km]?hz|k[jw]h?|rs|st|nd|rd|th|pts"
)
_LETTER_UNIT = r"[mgshLNJWVK](?:/(?:[a-z]|«[a-z]+»))?(?:\^\{?\d\}?)?"

# From here on a word stands between « and », in lower case.
_WORDS = re.compile(r"«[^»]*»(?:\^\{?-?\d\}?)?(?:[ /.:-]*«[^»]*»(?:\^\{?-?\d\}?)?|/[a-z]\b(?:\^\{?\d\}?)?)*")
_HEDGE = re.compile(r"«(?:or|maybe|perhaps|possibly|could|might|but|otherwise|else|alternatively|wait|actually)»")
_EXPLANATION = re.compile(
    r"[,;(] *«(?!and»)|«(?:because|since|which|where|when|as|for|with|in(?=» *[\d«])|per|after|at|on|from)»"
)
_CHANGES_THE_VALUE = re.compile(
    r"«(?:not|[a-z]+n't|than|least|most|over|under|above|below|except|minus|twice|half|(?:root|half)» «of)» *[-\d\\]"
    r"|[\d}] *«(?:squared|cubed|factorial|halves|(?:third|fourth|fifth|tenth|hundredth)s)»"
    r"|«and» «a» «(?:half|third|quarter)»|«or»[^\d\\]*«[^»]*»\W*$|^(?: *«[^»]*»)+ *«or»"
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"(\d+(?:\.\d+)?) *«({'|'.join(_SCALES)})»")
_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d|,\d)")


def value_of(statement: str) -> str | None:
    """The value that a statement gives: `She has $1,200 left` is `1200`. Several values come back with commas between
    them. A statement that is all words, or whose words change its value, comes back as text."""
    return _value(_marked(statement))


def last_value(sentence: str) -> str | None:
    """The last of the values in a sentence, with any that are listed beside it."""
    text = _marked(sentence)
    start = 0
    for words in _WORDS.finditer(text):
        joins = words[0] == "«and»" or _HEDGE.search(words[0])
        if not joins and re.search(r"[\d\\]", _WORDS.sub("", text[words.end() :])):
            start = words.start()
    return _value(text[start:])


def _marked(text: str) -> str:
    """In one spelling, with its words marked."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _MATRIX.sub(_as_tuple, text.translate(_SYMBOLS))
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    text = _TEXT.sub(_unwrapped, _TEXT.sub(_unwrapped, text))
    text = _LETTERS.sub(_mark_if_word, re.sub(" +", " ", text))
    text = re.sub(r"(?<![\w\\«])([aI]|^A)(?= «(?!or»|and»|is»|because»))", lambda word: f"«{word[0].lower()}»", text)
    text = re.sub(rf"(?<![^ =])(-?[\d.,/]*\d) {_LETTER_UNIT}(?= *(?:$|[,.;]|«))", r"\1 «unit»", text)
    return text.strip()


def _as_tuple(matrix: re.Match[str]) -> str:
    """A column as a tuple, and any other matrix as a tuple of rows."""
    rows = [row for row in matrix[2].split("\\\\") if row.strip()]
    return f"({', '.join('(' + row.replace('&', ', ') + ')' if '&' in row else row for row in rows)})"


def _unwrapped(command: re.Match[str]) -> str:
    """What \\text{} holds. Letters there are words, though one alone is so only as the unit after a value."""
    inner = command[1]
    if not command[0].startswith((r"\text", r"\mathrm", r"\mbox")):
        return f" {inner} "
    follows_value = re.search(r"(?:[\d}]|\\pi) *$", command.string[: command.start()])
    if follows_value and re.fullmatch(r" *(?![ie])[A-Za-z](?:/\w+)?(?:\^\d)? *", inner):
        return " «unit»"
    words = re.sub(r"(?<![\\«A-Za-z])(?![AP]M\b)[A-Za-z]{2,}", lambda word: f"«{word[0].lower()}»", inner)
    return f" {words.strip()}"


def _mark_if_word(letters: re.Match[str]) -> str:
    """`cm` and `apples` are words; `ab`, `xyz` and the `abd` of `2abd` are products."""
    run = letters[1]
    if run is None or re.fullmatch(r"[A-Za-z\u03b1-\u03c9]", run):
        return letters[0]
    word = run.lower()
    glued = re.match(r"[\d}^_]", letters.string[letters.start() - 1 : letters.start()])
    speakable = len(word) > 2 and re.search("[aeiouy]", word) and word not in string.ascii_lowercase
    is_word = _SHORT_WORDS.fullmatch(word) or not word.isascii() or (speakable and not glued)
    return f"«{word}»" if is_word else run


def _value(text: str) -> str | None:
    if not re.search(r"[(\[]|\\\{", re.sub(r"\([^(),]*\)", "", text)):  # in brackets, commas part items
        text = _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    text = _SCALED.sub(lambda scaled: f"{Decimal(scaled[1]) * _SCALES[scaled[2]]:f}", text)
    text = re.sub(r"[,(]? *(?:«or» )?«(?:approximately|about|roughly)»", r" \\approx ", text)
    text = _without_explanation(text)
    value = _without_words(text)
    if not re.search(r"\w", value) or _CHANGES_THE_VALUE.search(text):
        value = text.strip(" .,:;")
    return value if 0 < len(value) <= LONGEST else None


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
        in_a_formula = before.endswith(tuple("+-*/=([{")) or after.startswith((*"+*/=)]}", "- ", r"\approx", r"\times"))
        return " " if in_a_formula and "«and»" not in words[0] and not _HEDGE.search(words[0]) else ","

    value = re.sub(r"\( *\)", "", _WORDS.sub(gap, text))
    value = re.sub(r" *[,;](?:[ ,;]|: |\.(?!\d))*", ", ", value)
    value = re.sub(r"^(?:[ ,:=]|\\approx)+", "", value).rstrip(" .,:?")
    if value.endswith(")") and "," not in value and value.count(")") > value.count("("):
        return value[:-1].rstrip(" .")
    return value
