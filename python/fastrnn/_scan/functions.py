"""The functions that frameworks share, made of the graph's operations."""

import math

from .graph import Node, Operand, Unsupported, apply, row_sum, select, value_of

MAX_POWER = 16


def relu(x: Node) -> Node:
    return select(x <= 0, 0, x)


def hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return select(x <= min_val, min_val, select(x >= max_val, max_val, x))


def relu6(x: Node) -> Node:
    return hardtanh(x, 0, 6)


def absolute(x: Node) -> Node:
    """Its slope at 0 is 0."""
    return x * sign(x)


def unequal(a: Node, b: Operand) -> Node:
    return 1 - apply("equal", a, b)


def truth(x: Node) -> Node:
    return unequal(x, 0)


def sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def log_add_exp(a: Node, b: Operand) -> Node:
    """A choice that has no derivative of its own leaves the function smooth where a equals b."""
    is_larger = a > b
    high, low = select(is_larger, a, b), select(is_larger, b, a)
    gap = select(apply("equal", a, b) * (absolute(a) >= math.inf), 0, low - high)
    return high + gap.apply("exp").apply("log1p")


def rsqrt(x: Node) -> Node:
    return 1 / x.apply("sqrt")


def power(x: Node, exponent: Node) -> Node:
    n = value_of(exponent)
    if n is None or abs(n) not in (0.5, *range(1, MAX_POWER + 1)):
        raise Unsupported("takes a power other than a square root or a small whole number")
    result = x.apply("sqrt") if abs(n) == 0.5 else math.prod([x] * (int(abs(n)) - 1), start=x)
    return result if n > 0 else 1 / result


def mean(x: Node) -> Node:
    return row_sum(x) / x.width


def rms_scaled(x: Node, epsilon: float) -> Node:
    return x * rsqrt(mean(x * x) + epsilon)


def standardised(x: Node, epsilon: float) -> Node:
    return rms_scaled(x - mean(x), epsilon)
