"""Counts the calls that meet a switch."""

import os
from typing import NamedTuple

MOST_ENTRIES = 256
_OVERFLOW = "other layers"

_counts: dict[tuple[str, str | None], int] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_counts.clear)


class Usage(NamedTuple):
    what: str
    calls: int
    reason: str | None


def usage() -> list[Usage]:
    """Return an entry for each kind of layer that has met a switch or a scan in this process.

    >>> fastrnn.usage()
    [Usage(what='torch.nn.LSTM(8, 64)', calls=40, reason=None)]

    `reason` is None for the calls that ran on fastrnn's kernels, and otherwise says why they did
    not. After 256 entries, further kinds count together as "other layers".
    """
    return [Usage(what, calls, reason) for (what, reason), calls in list(_counts.items())]


def count(what: str, reason: str | None = None) -> None:
    key = what, reason
    if key not in _counts and len(_counts) >= MOST_ENTRIES:
        key = _OVERFLOW, reason and "various reasons"
    _counts[key] = _counts.get(key, 0) + 1


def report() -> list[str]:
    return [
        f"{what}: {calls:,} call{'s' * (calls != 1)} "
        + ("on fastrnn" if reason is None else f"left to the framework: {reason}")
        for what, calls, reason in usage()
    ]
