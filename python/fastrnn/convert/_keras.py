"""Reads Keras layers through their public attributes, so any of its back ends will do.

`from_keras` and the switch in `fastrnn.keras` both translate cells with what is here.
"""

import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .._description import ACTIVATIONS, GateActivation
from .._layer import Layer
from ._weights import KERAS_GATES, Weights, build_layer, hard_sigmoid

_LAYERS = ("SimpleRNN", "LSTM", "GRU", "RNN")
CELLS = {"SimpleRNNCell": "RNN", "GRUCell": "GRU", "LSTMCell": "LSTM"}
# The modules of Keras 3, of Keras 2.13 to 2.15 and of tf_keras, less TensorFlow 1's namesake cells.
_OWN_MODULE = re.compile(r"(?:tf_)?keras\.src\.(?!.*legacy_cells)")
_KERAS_2_HARD_SIGMOIDS = ("activations", "backend", "legacy.backend")  # their modules


def read_keras(layer: Any, explicit_state: bool, slope: float | None) -> Layer[Any]:
    directions = _directions(layer)
    if directions[0].stateful and not explicit_state:
        raise ValueError(
            f"layer {layer.name!r} is stateful, but a fastrnn layer keeps no state: convert it "
            "with explicit_state=True, and pass each call's state to the next"
        )
    stacks = [_cells(direction) for direction in directions]
    if len(stacks) == 2 and max(map(len, stacks)) > 1:
        raise ValueError(
            f"layer {layer.name!r} has stacked cells inside Bidirectional, whose directions meet "
            "only at the top, while fastrnn joins them after every layer"
        )
    options, *others = (cell_options(layer, cell, slope) for cells in stacks for cell in cells)
    for other in others:
        for key, value in options.items():
            if other[key] != value:
                raise ValueError(
                    f"the directions and cells of layer {layer.name!r} must agree on {key}, "
                    f"got {value!r} and {other[key]!r}"
                )
    kind = options.pop("cell")
    del options["units"]
    stack = [[_weights(layer, cell) for cell in level] for level in zip(*stacks, strict=True)]
    options["reverse"] = bool(directions[0].go_backwards)
    options["time_major"] = bool(getattr(directions[0], "time_major", False))  # Keras 2's
    if slope is None and options.get("gate_activation") == "hard_sigmoid":
        _question_the_slope(layer, stacks[0][0])
    return build_layer(kind, KERAS_GATES[kind], stack, **options)


def _question_the_slope(layer: Any, cell: Any) -> None:
    """A file holds only the name "hard_sigmoid", so Keras 3 gives its own to Keras 2's layers."""
    advice = (
        "Keras 3 runs hard_sigmoid with the slope 1/6, even in a model from Keras 2, where it was "
        "0.2: pass the one that it was trained with as hard_sigmoid_slope"
    )
    # Keras 2's files set this, and Keras 3 itself only for recurrent dropout.
    if getattr(cell, "implementation", None) == 1 and not cell.recurrent_dropout:
        raise ValueError(f"layer {layer.name!r} seems to come from Keras 2. {advice}")
    warnings.warn(f"layer {layer.name!r} is converted as it runs now. {advice}", stacklevel=4)


def _name(class_or_function: Any) -> str:
    """The bare name of one of Keras's own, and the full name of anything else.

    A subclass or a namesake may compute anything, so it must not pass for the original.
    """
    named = class_or_function if hasattr(class_or_function, "__name__") else type(class_or_function)
    module = getattr(named, "__module__", None) or ""
    name = str(named.__name__)
    if not _OWN_MODULE.match(module):
        return f"{module}.{name}"
    # functools.wraps copies both the name and the module.
    return name if getattr(sys.modules.get(module), name, None) is named else f"another {name}"


def _directions(layer: Any) -> list[Any]:
    both = _name(type(layer)) == "Bidirectional"
    directions = [layer.forward_layer, layer.backward_layer] if both else [layer]
    for direction in directions:
        if (found := _name(type(direction))) not in _LAYERS:
            hint = ": pick one with model.get_layer(name)" if hasattr(direction, "layers") else ""
            raise TypeError(
                f"layer must be Keras's own {', '.join(_LAYERS)} or a Bidirectional of them, "
                f"got {found}{hint}"
            )
    if both and layer.merge_mode != "concat":
        raise ValueError(
            f"layer {layer.name!r} must have merge_mode='concat', got {layer.merge_mode!r}"
        )
    if both and layer.forward_layer.go_backwards:
        raise ValueError(
            f"the forward layer of {layer.name!r} has go_backwards=True, "
            "but a fastrnn layer's first direction runs forward"
        )
    return directions


def _cells(direction: Any) -> list[Any]:
    cell = direction.cell
    return list(cell.cells) if _name(type(cell)) == "StackedRNNCells" else [cell]


def cell_options(layer: Any, cell: Any, slope: float | None = None) -> dict[str, Any]:
    """The kind of cell, its units and its options. An error says why we have none like it."""

    def activation(attribute: str, *allowed: str) -> str:
        if (found := _name(getattr(cell, attribute))) not in allowed:
            raise ValueError(
                f"the {attribute} of layer {layer.name!r} must be one of Keras's "
                f"{', '.join(allowed)}, got {found}"
            )
        return found

    if (found := _name(type(cell))) not in CELLS:
        raise TypeError(
            f"the cell of layer {layer.name!r} must be Keras's {', '.join(CELLS)}, got {found}"
        )
    options = {"cell": CELLS[found], "units": cell.units}
    if found == "SimpleRNNCell":
        return options | {"nonlinearity": activation("activation", *ACTIVATIONS)}
    options["activation"] = activation("activation", *ACTIVATIONS)
    gate: GateActivation = activation("recurrent_activation", "sigmoid", "hard_sigmoid")
    if gate == "hard_sigmoid":
        module = cell.recurrent_activation.__module__.partition(".src.")[2]
        gate = hard_sigmoid(slope or (0.2 if module in _KERAS_2_HARD_SIGMOIDS else 1 / 6))
    options["gate_activation"] = gate
    return options | ({"reset_after": bool(cell.reset_after)} if found == "GRUCell" else {})


def _weights(layer: Any, cell: Any) -> Weights:
    if not cell.built:
        raise ValueError(
            f"layer {layer.name!r} is not built, so it has no weights: call it or load them first"
        )
    return cell_weights(cell, lambda variable: variable.numpy(), np)


def cell_weights(cell: Any, read: Callable[[Any], Any], ops: Any) -> Weights:
    """The gates keep Keras's order. `read` turns a variable into an array of the library `ops`."""
    matrices = ops.transpose(read(cell.kernel)), ops.transpose(read(cell.recurrent_kernel))
    if not cell.use_bias:
        return Weights(*matrices)
    # A reset-after GRU has a row of biases for each product; the other cells have one in all.
    bias = read(cell.bias)
    return Weights(*matrices, *((bias[0], bias[1]) if len(bias.shape) == 2 else (bias,)))
