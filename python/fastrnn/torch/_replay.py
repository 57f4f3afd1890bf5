"""From the record of a step to its graph."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._scan.functions import truth
from .._scan.graph import Unsupported
from .._scan.tracer import Cell, Fixed, Traced, Tracer, Value
from . import _operations, _private
from ._operations import TABLE, functions_named
from ._recorder import Operation, Record, name_of, read


def _all_named(names: Iterable[str]) -> frozenset[Any]:
    return frozenset(function for name in names for function in functions_named(name))


_VIEWS, _COPIES, _JOINS, _LIKE, _CASTS = map(
    _all_named,
    (_operations.VIEWS, _operations.COPIES, _operations.JOINS, _operations.LIKE, _operations.CASTS),
)
_MOVES = _VIEWS | _COPIES | _JOINS | _CASTS
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}
_ON_TRUTHS = _MOVES | _all_named(_operations.LOGICAL)


@functools.lru_cache(maxsize=256)
def cell_of(record: Record, return_sequences: bool, rows: int) -> Cell | str:
    """The cell, or why there is none."""
    try:
        return _Replay(record, rows).cell(return_sequences)
    except Unsupported as reason:
        return str(reason)


class _Replay:
    def __init__(self, record: Record, rows: int) -> None:
        self.record, self.dtype = record, record.types[0][1]
        self.shapes = [tuple(shape) for shape, _ in record.types]
        states = self.shapes[1 : 1 + len(record.results)]
        self.tracer = Tracer(self.shapes[:1], states, torch.finfo(self.dtype).eps, rows)
        self.traced: dict[int, Any] = dict(enumerate([*self.tracer.inputs, *self.tracer.states]))
        # Results whose memory nothing else shares: writing to one is as good as making a new one.
        self.private: set[int] = set()

    def cell(self, return_sequences: bool) -> Cell:
        for operation in self.record.operations:
            self._replay(operation)
        states = [self._value(slot) for slot in self.record.results]
        return self.tracer.finish([(states[0], self.shapes[1])] * return_sequences, states)

    def _value(self, slot: int) -> Value:
        return self.traced[slot] if slot in self.traced else Fixed(slot, self.shapes[slot])

    def _replay(self, operation: Operation) -> None:
        function, name, slots = operation.function, name_of(operation.function), list[int]()

        def value(slot: int) -> Value:
            slots.append(slot)
            return self._value(slot)

        arguments = read(operation.arguments, value)
        keywords = dict(read(operation.keywords, value))
        if keywords.pop("out", None) is not None or (
            _writes(name, keywords) and not self.private.issuperset(slots[:1])
        ):
            raise Unsupported(f"writes to an input, a parameter or a view ({name})")
        if function in _LIKE:
            del slots[0]
        elif function in _CASTS or (function in _VIEWS and name.endswith("_as")):
            del slots[1:]  # another tensor gives only its type or its shape
        if not any(slot in self.traced for slot in slots):
            return  # PyTorch's result is the same at every step
        if operation.changes_mode:
            raise Unsupported("has a gradient rule of its own, or switches gradients or autocast")
        if function not in TABLE and function not in _MOVES:
            raise Unsupported(f"uses an operation that we lack ({name})")
        for _, dtype in (self.record.types[slot] for slot in operation.results):
            if dtype is not self.dtype and not (dtype is torch.bool and function in _ON_TRUTHS):
                raise Unsupported(f"computes in {dtype} as well as {self.dtype} ({name})")

        lacking = Unsupported(f"calls {name} in a form that we lack")
        try:
            results = self._results(operation, arguments, keywords, slots)
        except (TypeError, ValueError) as error:
            raise lacking from error
        results = [results] if isinstance(results, np.ndarray) else results
        expected = [(self.shapes[slot], np.int64) for slot in operation.results]
        if [(result.shape, result.dtype) for result in results] != expected:
            raise lacking
        self.traced |= zip(operation.results, results, strict=True)
        if function in _VIEWS or function in _CASTS or name in ("detach", "data", "dropout"):
            self.private.difference_update(slots)
        else:
            self.private.update(operation.results)

    def _results(
        self, operation: Operation, arguments: Any, keywords: dict[str, Any], slots: list[int]
    ) -> Any:
        function = operation.function
        if function in _CASTS:
            is_test = self.record.types[operation.results[0]][1] is torch.bool
            return self.tracer.pointwise(truth, arguments[0]) if is_test else arguments[0]
        if entry := TABLE.get(function):
            first = [keywords.pop("input")] if "input" in keywords and not arguments else []
            named = {_SYNONYMS.get(name, name): value for name, value in keywords.items()}
            return entry(self.tracer, *first, *arguments, **named)
        if function in _JOINS:
            shapes = [self.shapes[slot] for slot in slots]
            arrays = self.tracer.alike([self._value(slot) for slot in slots], shapes)
            return self._moved(operation, dict(zip(slots, arrays, strict=True)))
        if len(slots) > 1:
            raise Unsupported(f"indexes with a tensor ({name_of(function)})")
        return self._moved(operation, {slots[0]: self.traced[slots[0]]})

    def _moved(self, operation: Operation, arrays: dict[int, Traced]) -> list[Traced]:
        """PyTorch's own function, on traced arrays."""

        def tensor(slot: int) -> Tensor:
            array = arrays[slot] if slot in arrays else np.empty(self.shapes[slot])
            return torch.from_numpy(array.copy())

        with _private.outside_transforms():
            keywords = dict(read(operation.keywords, tensor))
            moved = operation.function(*read(operation.arguments, tensor), **keywords)
            return [each.numpy() for each in ([moved] if isinstance(moved, Tensor) else moved)]


def _writes(name: str, keywords: dict[str, Any]) -> bool:
    if name == "dropout" and not keywords.get("training", True):
        return False
    return bool(keywords.get("inplace") or re.fullmatch(r".*[^_]_|__i(?!nvert).*", name))
