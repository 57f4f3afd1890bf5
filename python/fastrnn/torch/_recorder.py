"""Watches a cell take a step, and writes down what it does.

A record holds tensors by their slots, the order in which they were met, so equal steps have equal
records. Nothing here raises: the step that it watches is a real one, of the plain loop.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from . import _private
from ._dispatch import PLAIN_TYPES

# What a cell may ask of a tensor. None of them depends on its values.
_METADATA = frozenset([
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device",
    "layout", "requires_grad", "is_cuda", "is_cpu", "is_floating_point", "is_complex", "is_nested",
    "is_contiguous", "type", "result_type", "_set_grad_enabled",
])  # fmt: skip
_LITERALS = frozenset(
    [
        int,
        bool,
        str,
        type(None),
        type(...),
        torch.dtype,
        torch.device,
        torch.memory_format,
        torch.layout,
    ]
)


class Operation(NamedTuple):
    function: Any
    arguments: Any  # as `Recorder._written` leaves them
    keywords: Any
    results: tuple[int, ...]
    changes_mode: bool  # gradients or autocast were switched around it


class Record(NamedTuple):
    operations: tuple[Operation, ...]
    types: tuple[tuple[torch.Size, torch.dtype], ...]  # of each slot; x and the states come first
    results: tuple[int, ...]


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name or function)


def read(written: Any, tensor: Callable[[int], object]) -> Any:
    """An argument again, with `tensor(slot)` in the place of each tensor."""
    kind, content = written
    if kind is Tensor:
        return tensor(content)
    if kind is float:
        return float.fromhex(content)
    if kind is slice:
        return slice(*(read(part, tensor) for part in content))
    return kind(read(part, tensor) for part in content) if kind in (tuple, list) else content


def _modes() -> tuple[bool, ...]:
    # Inside an autograd function, forward mode is off even if it turns gradients on again.
    return torch.is_grad_enabled(), _private.is_forward_grad_enabled(), _private.in_any_autocast()


class _Watching(threading.local):
    recorder: object = None


_watching = _Watching()


def is_recording() -> bool:
    return _watching.recorder is not None


def refuse(fault: str) -> None:
    """For the step that is being recorded."""
    assert isinstance(_watching.recorder, Recorder)
    _watching.recorder._refuse(fault)


class Recorder(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.found: list[int] = []  # the addresses of those that came from elsewhere
        self.modules: list[torch.nn.Module] = []  # that it called
        self.fault: str | None = None
        self._arguments = len(arguments)
        self._slots: dict[int, int] = {}
        self._types: list[tuple[torch.Size, torch.dtype]] = []
        self._operations: list[Operation] = []
        self._modes = _modes()
        for tensor in arguments:
            self._add(tensor)

    def watch(self, cell: Callable[..., Any], *arguments: object) -> Any:
        """The cell's result."""
        _watching.recorder, outer = self, _watching.recorder
        try:
            with register_module_forward_pre_hook(self._note_module), self:
                return cell(*arguments)
        finally:
            _watching.recorder = outer

    def _note_module(self, module: torch.nn.Module, arguments: object) -> None:
        if _watching.recorder is self:
            self.modules.append(module)
            if _private.has_forward_hooks(module):
                self._refuse("has a forward hook, which must see every step")

    def follows_arguments(self, tensor: Tensor) -> bool:
        """Whether it is x or a state, or was computed from one."""
        following = set(range(self._arguments))
        for operation in self._operations:
            slots: set[int] = set()
            read(operation.arguments, slots.add), read(operation.keywords, slots.add)
            if not following.isdisjoint(slots):
                following.update(operation.results)
        return self._slots.get(id(tensor)) in following

    def record(self, results: Sequence[Tensor]) -> Record:
        slots = tuple(map(self._slot, results))
        return Record(tuple(self._operations), tuple(self._types), slots)

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> object:
        result = function(*arguments, **keywords) if keywords else function(*arguments)
        results = (result,) if isinstance(result, Tensor) else result
        if isinstance(results, tuple | list) and results and isinstance(results[0], Tensor):
            written = (
                self._written(arguments),
                self._written(tuple(keywords.items())) if keywords else (tuple, ()),
            )
            slots = tuple([self._add(each) for each in results if isinstance(each, Tensor)])
            self._operations.append(Operation(function, *written, slots, _modes() != self._modes))
        elif (name := name_of(function)) not in _METADATA:
            does = (
                "writes to a tensor"
                if name.startswith("__set")
                else "reads a tensor into Python, or branches on one"
            )
            self._refuse(f"{does} ({name})")
        return result

    def _refuse(self, fault: str) -> None:
        self.fault = self.fault or fault

    def _add(self, tensor: Tensor) -> int:
        if (
            type(tensor) not in PLAIN_TYPES
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            self._refuse("uses a sparse or nested tensor, or a subclass")
        self._slots[id(tensor)] = slot = len(self.tensors)
        self.tensors.append(tensor)  # which also keeps its address from being used again
        self._types.append((torch.Size() if self.fault else tensor.shape, tensor.dtype))
        return slot

    def _slot(self, tensor: Tensor) -> int:
        if (slot := self._slots.get(id(tensor))) is None:
            self.found.append(id(tensor))
            return self._add(tensor)
        return slot

    def _written(self, value: Any) -> object:
        """With its type, since 1, 1.0 and True are equal."""
        kind = type(value)
        if isinstance(value, Tensor):
            return Tensor, self._slot(value)
        if kind in _LITERALS:
            return kind, value
        if isinstance(value, tuple | list):
            return list if kind is list else tuple, tuple([self._written(part) for part in value])
        if isinstance(value, float):
            return float, value.hex()
        if kind is slice:
            return slice, tuple(map(self._written, (value.start, value.stop, value.step)))
        if isinstance(value, np.number | np.bool_):
            return self._written(value.item())
        self._refuse(
            "draws random numbers"
            if kind is torch.Generator
            else f"passes a {kind.__name__} to PyTorch"
        )
        return None
