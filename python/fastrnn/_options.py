"""Checks of the arguments that are not arrays."""

import math
import numbers
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._device import DType

PRECISIONS = "highest", "tf32", "bf16"
FROZEN_PRECISIONS = *PRECISIONS, "int8"


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must lie between {low} and {high}, got {value}")
    return operator.index(value)


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def probability(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, got {value}")
    return float(value)


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return str(value)


def name(option: str, value: object) -> str:
    """One of several choices, which the extension lists if it is unknown."""
    if not isinstance(value, str):
        raise TypeError(f"{option} must be a name, got {value!r}")
    return str(value)


def device(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", value):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {value!r}")
    return str(value)


def parts(name: str, value: object, names: tuple[str, ...]) -> Sequence[object]:
    if isinstance(value, (tuple, list)) and len(value) == len(names):
        return value
    size = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
    whole = "a pair" if len(names) == 2 else "a tuple"
    raise TypeError(
        f"{name} must be {whole} ({', '.join(names)}), got {type(value).__name__}{size}"
    )


def seed(value: object) -> int | None:
    return None if value is None else integer("seed", value, 0, 2**64 - 1)


def float_type(value: Any) -> DType:
    try:
        name = None if value is None else np.dtype(value).name
    except TypeError:
        name = None
    if name not in ("float32", "float64"):
        raise ValueError(f"dtype must be 'float32' or 'float64', got {value!r}")
    return np.dtype(np.float32 if name == "float32" else np.float64)
