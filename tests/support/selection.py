"""Which of a test's cases run. Every choice is the same in each run."""

import zlib
from collections import defaultdict
from itertools import combinations


def checksum(value):
    """Unlike `hash`, the same in every process."""
    return zlib.crc32(repr(value).encode())


def thinned(items, key, choose):
    """Those that `choose` picks from each group of equal keys, shuffled for it, in their order."""
    groups = defaultdict(list)
    for item in sorted(items, key=lambda item: checksum(item.name)):
        groups[key(item)].append(item)
    chosen = {item for group in groups.values() for item in choose(group)}
    return [item for item in items if item in chosen]


def function_of(item):
    return item.nodeid.partition("[")[0]


def sample(items, count):
    return thinned(items, function_of, lambda group: group[:count])


def pairwise(items):
    """Of a test that is marked so: enough of its cases to hold each pair of values, on the CPU and
    again on the emulator. A GPU runs all."""

    def key(item):
        marks = {mark.name for mark in item.iter_markers()}
        is_thinned = "pairwise" in marks and "gpu" not in marks
        return (function_of(item), "emulated" in marks) if is_thinned else None

    return thinned(items, key, lambda group: _cover(group) if key(group[0]) else group)


def _cover(items):
    assert len(items[0].callspec.params) > 1, f"{items[0].nodeid} has no pairs"
    missing = {
        item: set(combinations(map(repr, item.callspec.params.items()), 2)) for item in items
    }
    while missing[best := max(items, key=lambda item: len(missing[item]))]:
        yield best
        covered = missing[best].copy()
        for pairs in missing.values():
            pairs -= covered
