"""A module's options as a string, which an operator can take and a graph can store.

A spec reads "mode=LSTM input_size=8 ...", under the names of the module's attributes. It leaves out
the rates of dropout, which may change from call to call.
"""

import ast
import functools
import re
from collections.abc import Mapping, Sequence

from torch import nn

from .. import __version__, _cpu
from .._description import Description

RATES = "dropout", "recurrent_dropout", "zoneout"
# PyTorch says these in ways of its own, or not at all.
_NOT_ATTRIBUTES = "time_major", "tokens", "dtype", "precision", "device", "seed"
# The size of a tape depends on this, and compiled graphs are cached on disk.
_BUILD = f"{__version__}-{_cpu.isa()}"
# Graphs of version 0.1 say `cell` where these say `mode`.
_MODES: dict[str, tuple[str, dict[str, object]]] = {
    "lstm": ("lstm", {}),
    "gru": ("gru", {}),
    "gru_reset_after": ("gru", {}),
    "gru_reset_before": ("gru", {"reset_after": False}),
    "rnn_tanh": ("rnn", {"nonlinearity": "tanh"}),
    "rnn_relu": ("rnn", {"nonlinearity": "relu"}),
}
TORCH_NONLINEARITIES = "tanh", "relu"


def _options_of(cell: str) -> dict[str, object]:
    defaults = Description.of(cell, {}).config
    return {name: value for name, value in defaults.items() if name not in _NOT_ATTRIBUTES}


def added_options(cell: str) -> dict[str, object]:
    """Those that `torch.nn.RNNBase` lacks, with their defaults."""
    return {k: v for k, v in _options_of(cell).items() if k not in nn.RNNBase.__constants__}


def spec_names(cell: str) -> tuple[str, ...]:
    return "mode", "batch_first", *(name for name in _options_of(cell) if name not in RATES)


def spec_of(attributes: Mapping[str, object], names: tuple[str, ...]) -> str:
    items = [f"{name}={attributes[name]}" for name in names if name in attributes]
    return f"{' '.join(items)} build={_BUILD}"


@functools.lru_cache(maxsize=1024)
def spec_of_values(names: tuple[str, ...], *values: object) -> str:
    """For eager calls. None stands for an attribute that the module lacks."""
    return spec_of({k: v for k, v in zip(names, values, strict=True) if v is not None}, names)


def description_of(spec: str, rates: Sequence[float] = (0, 0, 0)) -> Description:
    return _description_of(spec, *rates)


@functools.lru_cache(maxsize=1024)
def _description_of(spec: str, *rates: float) -> Description:
    given = {name: _value(text) for name, text in re.findall(r"(\w+)=(.*?)(?= \w+=|$)", spec)}
    cell, implied = _MODES[str(given.get("mode") or given["cell"]).lower()]
    if given.get("nonlinearity") in TORCH_NONLINEARITIES:  # as in torch.nn, the mode decides
        del given["nonlinearity"]
    options = implied | {name: given[name] for name in given.keys() & _options_of(cell).keys()}
    options["time_major"] = given.get("time_major", not given.get("batch_first"))
    options["bidirectional"] = bool(given["bidirectional"])
    return Description.of(cell, options | dict(zip(RATES, rates, strict=True)))


def _value(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
