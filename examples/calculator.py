"""A tool for `rollout.tools.functions`. It walks the expression's syntax tree, and runs no code."""

import ast
import math
import operator

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (3 + 4) * 2.5
    """
    if len(expression) > 500:
        raise ValueError("the expression is too long")
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.15g}"


def _value(node: ast.expr) -> float:
    """In floats, so that 9 ** 9 ** 9 overflows at once, where integers would take all the memory."""
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            return float(number)
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("only numbers, + - * / // % ** and brackets are allowed")
