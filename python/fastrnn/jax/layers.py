"""The recurrent layers. They hold options, and no arrays."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .. import _options, _params
from .._description import Description, GateActivation, Options
from .._initial import initial_params
from . import _arguments, _primitives
from ._stack import Stack


class Layer[State]:
    """The base class of LSTM, GRU and RNN. Layers with equal options are equal."""

    _cell: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_static(cls)

    def __init__(self, input_size: int, hidden_size: int, num_layers: int, /, **options: object):
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        # Keys take the seed's place, so it must not tell layers apart.
        description = dataclasses.replace(Description.of(self._cell, sizes | options), seed=None)
        self._description = description
        if description.device != "cpu":
            raise ValueError(f"device must be 'cpu' in fastrnn.jax, got {description.device!r}")
        native = Stack(description).native
        self._shapes, self._states = native.param_shapes(), tuple(native.state_widths())
        description.warn_of_idle_dropout()

    @property
    def config(self) -> dict[str, Any]:
        """JSON-able arguments that rebuild the layer, or make the NumPy layer of the same name."""
        return self._description.config

    def init(self, key: Array) -> dict[str, Array]:
        """Return parameters with the NumPy layers' names and initial distributions."""
        params = self._draw(_arguments.seed(key))
        return {name: params[name] for name in self._shapes}  # jit sorts them

    # Outside jit, a callback fails under `jax.set_mesh`.
    @functools.partial(jax.jit, static_argnums=0)
    def _draw(self, seed: Array) -> dict[str, Array]:
        dtype, description, shapes = self._dtype(), self._description, self._shapes

        # As 32-bit words, since XLA's threads do not see a `with jax.enable_x64()`.
        def draw(seed: ArrayLike) -> dict[str, Any]:
            params = initial_params(np.random.default_rng(np.asarray(seed)), shapes, description)
            return {name: param.view(np.uint32) for name, param in params.items()}

        types = {
            name: jax.ShapeDtypeStruct((*rows, columns * dtype.itemsize // 4), np.uint32)
            for name, (*rows, columns) in shapes.items()
        }
        words = jax.pure_callback(draw, types, seed, vmap_method="sequential")
        return {name: words[name].view(dtype) for name in shapes}

    def apply(
        self,
        params: Mapping[str, ArrayLike],
        x: ArrayLike,
        state: object = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
        return_cells: bool = False,
        key: Array | None = None,
    ) -> tuple[Any, State]:
        """Return y and the final state. The arguments are those of a NumPy layer's call.

        >>> y, state = layer.apply(params, x, state, lengths=lengths, key=dropout_key)

        `key` draws the masks. Without one nothing is dropped, and zoneout takes its expectation.
        """
        description, dtype = self._description, self._dtype()
        if not isinstance(params, Mapping):
            raise TypeError(f"params must map names to arrays, got {type(params).__name__}")
        _params.check_names("params", params, self._shapes.keys())
        inputs = {n: _arguments.floats(f"params[{n!r}]", params[n], dtype) for n in self._shapes}
        tokens = description.tokens
        inputs["x"] = _arguments.integers("x", x) if tokens else _arguments.floats("x", x, dtype)
        if state is not None:
            single = len(self._states) == 1
            parts = [state] if single else _options.parts("state", state, self._states)
            for name, part in zip(self._states, parts, strict=True):
                if part is not None:
                    inputs[name] = _arguments.floats("state", part, dtype)
        if lengths is not None:
            inputs["lengths"] = _arguments.integers("lengths", lengths)
        for name, flags in (("mask", mask), ("reset", reset)):
            if flags is not None:
                inputs[name] = _arguments.booleans(name, flags)
        if key is not None and description.draws_masks:
            inputs["seed"] = _arguments.seed(key).view(np.int32)

        sequences = _options.flag("return_sequences", return_sequences)
        stack = Stack(description, sequences, _options.flag("return_cells", return_cells))
        y, *final = _primitives.run(stack, inputs)
        output = (y, final.pop()) if stack.return_cells else y
        last: Any = final[0] if len(final) == 1 else tuple(final)
        return output, last

    def _dtype(self) -> np.dtype[Any]:
        dtype = np.dtype(self._description.dtype)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError("dtype 'float64' needs JAX's option jax_enable_x64")
        return dtype

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self._description)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._description.arguments})"


class LSTM(Layer[tuple[Array, Array]]):
    """`fastrnn.LSTM`, with its options. Its state is the pair (h, c)."""

    _cell = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        activation: str = "tanh",
        gate_activation: GateActivation = "sigmoid",
        peepholes: bool = False,
        **options: Unpack[Options],
    ) -> None:
        functions = {"activation": activation, "gate_activation": gate_activation}
        own = {"proj_size": proj_size, "peepholes": peepholes, **functions}
        super().__init__(input_size, hidden_size, num_layers, **own, **options)


class GRU(Layer[Array]):
    """`fastrnn.GRU`, with its options."""

    _cell = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        reset_after: bool = True,
        activation: str = "tanh",
        gate_activation: GateActivation = "sigmoid",
        **options: Unpack[Options],
    ) -> None:
        own = {
            "reset_after": reset_after,
            "activation": activation,
            "gate_activation": gate_activation,
        }
        super().__init__(input_size, hidden_size, num_layers, **own, **options)


class RNN(Layer[Array]):
    """`fastrnn.RNN`, with its options."""

    _cell = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: str = "tanh",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, nonlinearity=nonlinearity, **options)
