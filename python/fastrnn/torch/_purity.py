"""What a cell can change besides its results, and a fused loop would not."""

import random
import types
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from ._recorder import Recorder

type Variables = dict[tuple[int, str], tuple[object, int]]  # each value, and a container's length

_CONTAINERS = list, dict, set
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_UNSET = types.CellType()


def random_state(device: torch.device) -> object:
    """Of the generators that a cell draws from unless it names another."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    of_torch = [generator.get_state().numpy().tobytes() for generator in generators]
    return of_torch, random.getstate(), np.random.get_bit_generator().state["state"].get("pos")


def variables(cell: object, modules: Collection[torch.nn.Module]) -> Variables:
    """The attributes of the cell and of the modules that it calls, and a function's closure."""
    owners = {id(owner): owner for owner in (getattr(cell, "__self__", cell), *modules)}
    named = [(key, getattr(owner, "__dict__", {})) for key, owner in owners.items()]
    named += [(id(module), module._buffers) for module in modules]
    if closure := getattr(cell, "__closure__", None):
        pairs = zip(cell.__code__.co_freevars, closure, strict=True)  # type: ignore[attr-defined]
        named.append((0, {name: held.cell_contents for name, held in pairs if held != _UNSET}))
    return {
        (key, name): (value, len(value) if isinstance(value, _CONTAINERS) else 0)
        for key, values in named
        for name, value in values.items()
        if name not in _OF_EVERY_MODULE
    }


def changed(before: Variables, after: Variables, step: Recorder) -> str | None:
    """The name of one that further steps would go on changing."""
    for key, (value, length) in after.items():
        old, old_length = before.get(key, (None, 0))
        if value is old and length == old_length:
            continue
        # A weight that a hook computes again is the same at every step.
        if isinstance(value, Tensor) and not step.follows_arguments(value):
            continue
        if type(value) is not type(old) or not isinstance(value, int | float | str) or value != old:
            return key[1]
    return None
