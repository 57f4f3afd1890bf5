"""A layer's options, checked: the one description that every front end makes."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, TypedDict

from numpy.typing import DTypeLike

from . import _options

type GateActivation = str | tuple[str, float]


class Options(TypedDict, total=False):
    """For type checkers: the keywords that every NumPy layer takes."""

    bias: bool
    bidirectional: bool
    reverse: bool
    time_major: bool
    tokens: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float
    layer_norm: bool
    dtype: DTypeLike
    precision: str
    device: str
    seed: int | None


def _option[T](default: T, check: Callable[[str, object], T], *cells: str) -> T:
    """If `cells` are given, no other has the option."""
    return dataclasses.field(default=default, metadata={"check": check, "cells": cells})


def _gate_activation(name: str, value: object) -> GateActivation:
    match value:
        case "sigmoid" | "hard_sigmoid":
            return str(value)
        case ["hard_sigmoid", slope]:  # JSON turns a tuple into a list
            return "hard_sigmoid", _options.positive(f"the slope of {name}", slope)
    raise ValueError(
        f"{name} must be 'sigmoid', 'hard_sigmoid' or ('hard_sigmoid', slope), got {value!r}"
    )


_NAMED_OTHERWISE = {
    "batch_first": "time_major",
    "activation": "nonlinearity",
    "nonlinearity": "activation",
}
_SIGMOID = _gate_activation("gate_activation", "sigmoid")
_size = partial(_options.integer, low=1)
ACTIVATIONS = "tanh", "relu", "linear", "sigmoid", "softsign"
_activation = partial(_options.choice, choices=ACTIVATIONS)


@dataclasses.dataclass(frozen=True)
class Description:
    """The options are those of `fastrnn.LSTM`, `GRU` and `RNN`. Make one with `of`."""

    cell: str
    input_size: int = _option(1, _size)
    hidden_size: int = _option(1, _size)
    num_layers: int = _option(1, _size)
    bias: bool = _option(True, _options.flag)
    bidirectional: bool = _option(False, _options.flag)
    reverse: bool = _option(False, _options.flag)
    time_major: bool = _option(False, _options.flag)
    tokens: bool = _option(False, _options.flag)
    dropout: float = _option(0.0, _options.probability)
    recurrent_dropout: float = _option(0.0, _options.probability)
    zoneout: float = _option(0.0, _options.probability)
    layer_norm: bool = _option(False, _options.flag)
    dtype: str = _option("float32", lambda _, value: _options.float_type(value).name)
    precision: str = _option("highest", _options.name)
    device: str = _option("cpu", lambda _, value: _options.device(value))
    seed: int | None = _option(None, lambda _, value: _options.seed(value))
    proj_size: int = _option(0, partial(_options.integer, low=0), "lstm")
    reset_after: bool = _option(True, _options.flag, "gru")
    nonlinearity: str = _option("tanh", _activation, "rnn")
    activation: str = _option("tanh", _activation, "lstm", "gru")
    gate_activation: str | tuple[str, float] = _option(_SIGMOID, _gate_activation, "lstm", "gru")
    peepholes: bool = _option(False, _options.flag, "lstm")

    @classmethod
    def of(cls, cell: str, options: Mapping[str, object]) -> Self:
        """The options that are left out keep their defaults."""
        fields = _fields_of(cell)
        if unknown := options.keys() - fields.keys():
            name = min(unknown)
            hint = f", but {_NAMED_OTHERWISE[name]!r}" if name in _NAMED_OTHERWISE else ""
            raise TypeError(f"this layer has no option {name!r}{hint}")
        if options.get("precision") == "int8":
            raise ValueError("precision cannot be 'int8' here: that is for freeze()")
        checked = {name: fields[name].metadata["check"](name, v) for name, v in options.items()}
        return cls(cell, **checked)

    @property
    def config(self) -> dict[str, Any]:
        """The options that this cell has."""
        return {name: getattr(self, name) for name in _fields_of(self.cell)}

    @property
    def changed(self) -> dict[str, object]:
        """Those that are not at their defaults."""
        return {name: v for name, v in self.config.items() if v != getattr(Description, name)}

    @property
    def arguments(self) -> str:
        """As a call of the constructor would have them."""
        options = self.changed
        sizes = [str(options.pop(name, 1)) for name in ("input_size", "hidden_size")]
        return ", ".join(sizes + [f"{name}={value!r}" for name, value in options.items()])

    def warn_of_idle_dropout(self) -> None:
        """For the constructor of a layer's base class."""
        if self.dropout and self.num_layers == 1:
            warnings.warn("dropout acts between layers, and num_layers is 1", stacklevel=4)

    @property
    def draws_masks(self) -> bool:
        return bool(self.dropout or self.recurrent_dropout or self.zoneout)

    @property
    def gate_slope(self) -> float:
        """Of a hard sigmoid, or 0 for the smooth one."""
        if isinstance(self.gate_activation, tuple):
            return self.gate_activation[1]
        return 1 / 6 if self.gate_activation == "hard_sigmoid" else 0.0

    @property
    def native(self) -> dict[str, object]:
        """The keywords of the extension's Layer."""
        own = "device", "seed", "reset_after", "nonlinearity", "gate_activation"
        return {name: value for name, value in self.config.items() if name not in own} | {
            "cell": self.cell if self.reset_after else "gru_reset_before",
            "activation": self.nonlinearity if self.cell == "rnn" else self.activation,
            "gate_slope": self.gate_slope,
        }


def _fields_of(cell: str) -> dict[str, dataclasses.Field[object]]:
    options = (field for field in dataclasses.fields(Description) if field.metadata)
    return {field.name: field for field in options if cell in (field.metadata["cells"] or [cell])}
