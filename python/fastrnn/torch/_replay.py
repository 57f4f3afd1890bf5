"""From the record of a step to its graph."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._scan.graph import Unsupported, apply
from .._scan.tracer import Cell, Fixed, Tracer, Value
from . import _operations, _private
from ._operations import TABLE, functions_named
from ._recorder import Operation, Record, name_of, read


def _all_named(names: Sequence[str]) -> frozenset[Any]:
    return frozenset(function for name in names for function in functions_named(name))


_VIEWS, _COPIES, _JOINS, _LIKE, _CASTS = map(
    _all_named,
    (_operations.VIEWS, _operations.COPIES, _operations.JOINS, _operations.LIKE, _operations.CASTS),
)


@functools.lru_cache(maxsize=256)
def cell_of(record: Record, return_sequences: bool) -> Cell | str:
    """The cell, or why there is none."""
    try:
        return _Replay(record).cell(return_sequences)
    except Unsupported as reason:
        return str(reason)


class _Replay:
    def __init__(self, record: Record) -> None:
        self.record, self.dtype = record, record.types[0][1]
        self.shapes = [tuple(shape) for shape, _ in record.types]
        states = self.shapes[1 : 1 + len(record.results)]
        self.tracer = Tracer(self.shapes[:1], states, torch.finfo(self.dtype).eps)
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

        arguments, keywords = (
            read(operation.arguments, value),
            dict(read(operation.keywords, value)),
        )
        writes = (
            (name.endswith("_") and not name.endswith("__"))
            or name in _AUGMENTED
            or keywords.get("inplace")
        )
        if name == "dropout" and not (keywords["training"] and keywords["p"]):
            writes = False
        if "out" in keywords or (writes and not self.private.issuperset(slots[:1])):
            raise Unsupported(f"writes to an input, a parameter or a view ({name})")
        if function in _LIKE:
            del slots[0]
        elif function in _CASTS or (function in _VIEWS and name.endswith("_as")):
            del slots[1:]  # another tensor gives only its type or its shape
        if not any(slot in self.traced for slot in slots):
            return  # PyTorch's result is the same at every step
        if operation.changes_mode:
            raise Unsupported("has a gradient rule of its own, or switches gradients or autocast")
        types = {self.record.types[slot][1] for slot in operation.results}
        moves = function in _VIEWS or function in _COPIES or function in _JOINS
        may_be_true = (
            moves
            or function in _CASTS
            or name.strip("_") in _operations.LOGICAL
            or name in _operations.LOGICAL
        )
        if not types <= {self.dtype, torch.bool if may_be_true else None}:
            raise Unsupported(f"computes in {types.pop()} as well as {self.dtype} ({name})")

        try:
            results = self._results(operation, arguments, keywords, slots)
        except (TypeError, ValueError) as error:
            raise Unsupported(f"calls {name} in a form that we lack") from error
        results = [results] if isinstance(results, np.ndarray) else results
        if [result.shape for result in results] != [
            self.shapes[slot] for slot in operation.results
        ]:
            raise Unsupported(f"calls {name} in a form that we lack")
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
            return (
                self.tracer.pointwise(lambda x: 1 - apply("equal", x, 0), arguments[0])
                if is_test
                else arguments[0]
            )
        if entry := TABLE.get(function):
            return entry(self.tracer, *arguments, **keywords)
        if function in _JOINS:
            arrays = self.tracer.alike(
                [self._value(slot) for slot in slots], [self.shapes[slot] for slot in slots]
            )
        elif function in _VIEWS or function in _COPIES:
            if len(slots) > 1:
                raise Unsupported(f"indexes with a tensor ({name_of(function)})")
            arrays = [self.traced[slots[0]]]
        else:
            raise Unsupported(f"uses an operation that we lack ({name_of(function)})")
        with _private.outside_transforms():
            tensors = {
                slot: torch.from_numpy(array.copy())
                for slot, array in zip(slots, arrays, strict=True)
            }

            def tensor(slot: int) -> Tensor:
                return (
                    tensors[slot]
                    if slot in tensors
                    else torch.empty(self.shapes[slot], device="cpu")
                )

            moved = function(
                *read(operation.arguments, tensor), **dict(read(operation.keywords, tensor))
            )
            return [each.numpy() for each in ([moved] if isinstance(moved, Tensor) else moved)]


_AUGMENTED = (
    "__iadd__",
    "__isub__",
    "__imul__",
    "__idiv__",
    "__itruediv__",
    "__ipow__",
    "__iand__",
    "__ior__",
)
