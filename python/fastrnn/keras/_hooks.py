"""The methods of Keras that the switch replaces while it is on."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras

from ._head import at_once
from ._layer import inner_loop

_GATED = keras.layers.LSTM, keras.layers.GRU
_STEPS = "train", "test", "predict"

_undo = contextlib.ExitStack()
# The steps that each model has made under the present settings.
_made: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def install(precision: str | None) -> None:
    for cls in (keras.layers.RNN, *_GATED):
        _replace(cls, "inner_loop", _loop_of(cls, precision))
    _replace(keras.layers.TimeDistributed, "call", _head_call())
    for step in _STEPS:
        _replace(keras.Model, f"make_{step}_function", _maker_of(step))


def remove() -> None:
    _undo.close()
    # Made anew, not cleared: this may be a callback in the middle of `fit`.
    while _made:
        model, steps = _made.popitem()
        for step in steps:
            if _is_made_by_keras(model, step):
                setattr(model, f"{step}_function", None)  # a subclass may not take `force`
                getattr(model, f"make_{step}_function")()


def _is_made_by_keras(model: Any, step: str) -> bool:
    """Whether the model has that step, and Keras made it. One that a user put there must stay."""
    function = getattr(model, f"{step}_function")
    return str(getattr(function, "__module__", None)).startswith("keras.")


def _replace(cls: Any, name: str, method: Callable[..., Any]) -> None:
    original = getattr(cls, name)
    if name in vars(cls):
        _undo.callback(setattr, cls, name, original)
    else:
        _undo.callback(delattr, cls, name)
    setattr(cls, name, functools.wraps(original)(method))


def _loop_of(cls: Any, precision: str | None) -> Callable[..., Any]:
    own = cls.inner_loop

    def loop(
        layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        # A gated layer reaches its base class's loop only after it was declined.
        if cls in _GATED or not isinstance(layer, _GATED):
            results = inner_loop(layer, sequences, initial_state, mask, training, precision)
            if results is not None:
                return results
        return own(layer, sequences, initial_state, mask, training)

    return loop


def _head_call() -> Callable[..., Any]:
    own = keras.layers.TimeDistributed.call

    def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        y = at_once(layer, inputs, mask)
        return own(layer, inputs, training, mask) if y is None else y

    return call


def _maker_of(step: str) -> Callable[..., Any]:
    """A model keeps the steps that it has traced, so those from before the switch must go."""
    own = getattr(keras.Model, f"make_{step}_function")

    def make(model: Any, force: bool = False) -> Any:
        made = _made.setdefault(model, set())
        function = own(model, force or (step not in made and _is_made_by_keras(model, step)))
        made.add(step)
        return function

    return make
