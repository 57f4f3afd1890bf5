"""What a backward pass returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Array


@dataclass(eq=False, slots=True)
class Gradients:
    """Gradients of a layer's parameters, its input and its initial state.

    >>> grads = layer.backward(tape, dy)
    >>> layer.params["weight_hh_l0"] -= 0.1 * grads.params["weight_hh_l0"]

    `x` is None for tokens and with `input_grad=False`; `state` is None for layers that have none
    and with `state_grad=False`.
    `wrt` has the parameter arrays themselves, which tells `clip_grad_norm` the shared ones.
    """

    params: dict[str, Array]
    x: Any
    state: Any = None
    wrt: Mapping[str, object] = field(default_factory=dict, repr=False)
