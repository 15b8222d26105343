"""Compares LaTeX expressions exactly, with math-verify's parser and sympy.

math-verify's own comparison is not used: it rounds to six decimals, and takes any two tiny numbers for equal.
"""

import re
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from sympy.core.evalf import PrecisionExhausted
from sympy.core.relational import Relational

_SPELLING = NormalizationConfig(malformed_operators=True, boxed="none")
_MEANING = ConversionConfig(lowercase_symbols=False)
_TWO_NUMBERS = re.compile(r"(?<![\w^.])[\d.]+ +\.?\d")  # which the parser would add or multiply


def same_expression(truth: str, value: str) -> bool:
    expected = _parse(truth)
    given = _parse(value)
    if isinstance(expected, Relational) and isinstance(given, Relational):
        return same_relation(truth, value)
    if not isinstance(expected, sympy.Expr) or not isinstance(given, sympy.Expr):
        return expected is not None and bool(expected == given)
    expected = _exact(expected)
    given = _exact(given)
    if expected.has(sympy.nan, sympy.zoo) or given.has(sympy.nan, sympy.zoo):
        return False
    return bool(expected == given) or _is_zero(expected - given)


def same_relation(truth: str, value: str) -> bool:
    """Whether two equations or inequalities differ only by moved terms and a constant factor."""
    expected = _parse(truth)
    given = _parse(value)
    if not isinstance(expected, Relational) or not isinstance(given, Relational):
        return False
    if expected.rel_op != given.rel_op:
        given = given.reversed
    if expected.rel_op != given.rel_op or not all(isinstance(side, sympy.Expr) for side in expected.args + given.args):
        return False
    factor = sympy.simplify((_exact(expected.lhs) - _exact(expected.rhs)) / (_exact(given.lhs) - _exact(given.rhs)))
    if not expected.free_symbols or not factor.is_number or not factor.is_finite:
        return False
    return bool(factor.is_zero is False if expected.rel_op in ("==", "!=") else factor.is_positive)


def _parse(latex: str) -> Any:
    """None for what is not mathematics."""
    latex = re.sub(r"\\frac *(\d) *(\d)", r"\\frac{\1}{\2}", latex)
    if _TWO_NUMBERS.search(latex):
        return None
    try:
        return latex2sympy(latex, normalization_config=_SPELLING, conversion_config=_MEANING)
    except Exception:  # the parser raises plain Exception
        return None


def _exact(expression: Any) -> Any:
    """Worked out, with each decimal as the fraction that it spells, and `i` as the imaginary unit."""
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    exact |= {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
    return expression.xreplace(exact).doit()


def _is_zero(difference: Any) -> bool:
    """Numbers can only disprove it, which is quick. To count as zero it takes a proof."""
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 4 * index, 5 + index) for index, symbol in enumerate(symbols)}
    try:
        if difference.subs(point).evalf(strict=True).is_zero is False:
            return False
    except PrecisionExhausted:  # too near zero to tell
        pass
    return difference.equals(0) is True
