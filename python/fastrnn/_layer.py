"""What LSTM, GRU and RNN have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from . import _arrays, _cupy, _options, _params
from ._arrays import HOST, Array
from ._call import Call
from ._description import Description
from ._gradients import Gradients
from ._initial import initial_params
from ._params import Values
from ._runner import Runner, runner_of

PICKLE_VERSION = 2  # 1 lacks some options, which keep their defaults


@dataclass(eq=False, slots=True)
class Tape:
    """What `forward` saved for `backward`. Opaque; it can be used any number of times."""

    _runner: Runner = field(repr=False)
    _data: Array = field(repr=False)
    _x_shape: tuple[int, ...] = field(repr=False)
    _call: Call = field(repr=False)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # it never changes

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tape cannot be pickled: it works only with the layer that made it")


class Layer[State](_params.Parametrised):
    """The base class of LSTM, GRU and RNN."""

    params: dict[str, Array]
    """Writable arrays with PyTorch's names, shapes and gate order."""

    _cell: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        params: Values | None,
        /,
        **options: object,
    ) -> None:
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        self._configure(sizes | options)
        description = self._description
        description.warn_of_idle_dropout()
        self._rng = np.random.default_rng(description.seed)
        runner, shapes = self._runner, self._runner.native.param_shapes()
        if params is None:
            self._put_params(initial_params(self._rng, shapes, description))
        else:
            self._put_params(_params.copies("params", params, shapes, runner.dtype))

    def _put_params(self, params: dict[str, Array]) -> None:
        self.params = {name: self._runner.device.put(param) for name, param in params.items()}

    def _configure(self, config: Mapping[str, object]) -> None:
        self._description = Description.of(self._cell, config)
        self._runner = runner_of(self._description)
        self._names = self._runner.native.param_shapes().keys()

    @property
    def config(self) -> dict[str, Any]:
        """JSON-able arguments from which `type(layer)(**config)` rebuilds the layer."""
        return self._description.config

    def __call__(
        self,
        x: ArrayLike,
        state: object = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
        return_cells: bool = False,
    ) -> tuple[Any, State]:
        """Run inference, which saves nothing and drops nothing.

        >>> y, state = layer(x, lengths=[5, 2, 3])

        Args:
            x: [B, T, I] numbers, or [B, T] integers with `tokens`.
            state: h, or (h, c) for an LSTM, each [layers * directions, B, H]. None is zeros.
            lengths: [B] live steps of each row. Past them the state is carried and y is zero.
            mask: [B, T] live steps, instead of `lengths`.
            reset: [B, T] steps at which a new segment starts from a zero state.
            return_sequences: False gives only the top layer's final h, [B, directions * H].
            return_cells: for an LSTM, y is the pair (y, cells), with the top layer's every c.
        """
        call = self._runner.call(lengths, mask, reset, return_sequences, return_cells)
        y, final, _ = self._runner.forward(self._own_params(), x, state, call)
        return y, final

    def forward(
        self,
        x: ArrayLike,
        state: object = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
        return_cells: bool = False,
        training: bool = True,
        seed: int | None = None,
    ) -> tuple[Any, State, Tape]:
        """Run the layer and keep a tape for `backward`.

        >>> y, state, tape = layer.forward(x, state)

        Takes the arguments of a plain call. `training=False` turns dropout off and replaces zoneout
        by its expectation; `seed` fixes this call's masks.
        """
        runner, training = self._runner, training is True or _options.flag("training", training)
        if seed is None and training and self._description.draws_masks:
            drawn = runner.draw_seed(self._rng)
        else:
            drawn = 0 if seed is None else _options.integer("seed", seed, 0, 2**64 - 1), None
        device = runner.device
        array = device.integers("x", x) if runner.tokens else device.rows("x", x, runner.dtype)
        call = runner.call(lengths, mask, reset, return_sequences, return_cells, training, drawn)
        y, final, data = runner.forward(self._own_params(), array, state, call)
        return y, final, Tape(runner, data, array.shape, call)

    def backward(
        self,
        tape: Tape,
        dy: object = None,
        dstate: object = None,
        *,
        input_grad: bool = True,
        state_grad: bool = True,
    ) -> Gradients:
        """Carry the gradients of y and of the final state back. A missing one counts as zeros.

        >>> grads = layer.backward(tape, dy)  # grads.params, grads.x, grads.state

        After `return_cells`, dy is a pair. The parameters must be as they were in `forward`.
        """
        runner = self._runner
        if not isinstance(tape, Tape):
            raise TypeError(f"tape must be the Tape from forward, got {type(tape).__name__}")
        if tape._runner is not runner:
            raise ValueError("tape must come from this layer's forward, got another layer's")
        input_grad = input_grad is True or _options.flag("input_grad", input_grad)
        state_grad = state_grad is True or _options.flag("state_grad", state_grad)
        upstream = tape._data, tape._x_shape, dy, dstate, tape._call
        params, dx, initial = runner.backward(self._own_params(), *upstream, input_grad, state_grad)
        return Gradients(params, dx, initial if state_grad else None, dict(self.params))

    def load_params(self, mapping: Values) -> None:
        """Copy values into `params`. Nothing changes unless all names and shapes are right.

        >>> layer.load_params(safetensors.numpy.load_file("lstm.safetensors"))
        """
        shapes = self._runner.native.param_shapes()
        # Copies, since the values may be views of the arrays that they replace.
        values = _params.copies("mapping", mapping, shapes, self._runner.dtype)
        params = self._checked_params()
        for name, value in values.items():
            target = params[name]
            if getattr(target, "shape", None) != value.shape:
                raise ValueError(f"params[{name!r}] is no longer an array of shape {value.shape}")
            _arrays.check_writable(f"params[{name!r}]", target)
        device = self._runner.device
        with device.current():
            for name, value in values.items():
                params[name][...] = device.put(value)

    def freeze(self, precision: str | None = None) -> "FrozenLayer[State]":
        """Return an immutable snapshot with packed weights, for serving and streaming.

        >>> step = layer.freeze()
        >>> y, state = step(frame, state)

        `precision` replaces the layer's, and may also be "int8", for standardised inputs.
        """
        return FrozenLayer(self, precision)

    def to(self, device: str) -> Self:
        """Return a copy of the layer on `device`.

        >>> on_gpu = layer.to("cuda")
        """
        return self._copy({"device": _options.device(device)})

    def _copy(self, changes: Mapping[str, object]) -> Self:
        config, state = {**self.config, **changes}, self.__getstate__()
        params = {name: HOST.real(name, p).copy() for name, p in state["params"].items()}
        copy = object.__new__(type(self))
        copy.__setstate__(state | {"config": config, "params": params})
        return copy

    def __getstate__(self) -> dict[str, Any]:
        own = ("params", "_description", "_runner", "_names", "_stored_names", "_rng")
        return {
            "version": PICKLE_VERSION,
            "config": self.config,
            "params": {name: _cupy.to_host(p) for name, p in self._checked_params().items()},
            "rng": self._rng.bit_generator.state,
            "attributes": {key: value for key, value in vars(self).items() if key not in own},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > PICKLE_VERSION:
            raise ValueError(f"this layer's format ({state['version']}) needs a newer fastrnn")
        vars(self).update(state["attributes"])
        self._configure(state["config"])
        self._put_params(state["params"])
        self._stored_names = frozenset(self.params)
        self._rng = np.random.default_rng()
        self._rng.bit_generator.state = state["rng"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._description.arguments})"


class FrozenLayer[State]:
    """What `layer.freeze()` returns: called like the layer, but its weights cannot change."""

    __slots__ = ("_layer", "_params", "_precision", "_runner")

    def __init__(self, layer: Layer[State], precision: str | None = None) -> None:
        changes = {"device": layer._description.device}
        if precision is not None:
            _options.choice("precision", precision, _options.FROZEN_PRECISIONS)
            changes |= {} if precision == "int8" else {"precision": precision}
        if precision == "int8" and layer.config["dtype"] == "float64":
            raise ValueError("precision must be 'highest' with dtype float64, got 'int8'")
        self._precision = precision
        with (device := layer._runner.device).current():  # so that "cuda" means the same GPU
            # Packed weights suit one processor, so it is this private copy that is pickled.
            self._layer = layer = layer._copy(changes)
            self._params, self._runner = layer._own_params(), layer._runner
            self._runner.native = self._runner.native.frozen(self._params, self.precision, device)
        for param in layer.params.values() if device.is_host else ():
            param.flags.writeable = False

    @property
    def config(self) -> dict[str, Any]:
        return self._layer.config

    @property
    def precision(self) -> str:
        """As given to `freeze`, or else the layer's."""
        return self._precision or self._layer._description.precision

    @property
    def params(self) -> Mapping[str, Array]:
        params = self._layer.params
        if not self._runner.device.is_host:  # CuPy has no read-only arrays
            with self._runner.device.current():  # a copy goes to the current device
                params = {name: param.copy() for name, param in params.items()}
        return MappingProxyType(params)

    def __call__(
        self,
        x: ArrayLike,
        state: object = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
        return_cells: bool = False,
    ) -> tuple[Any, State]:
        call = self._runner.call(lengths, mask, reset, return_sequences, return_cells)
        y, final, _ = self._runner.forward(self._params, x, state, call)
        return y, final

    def __reduce__(self) -> tuple[object, ...]:
        return FrozenLayer, (self._layer, self._precision)

    def __repr__(self) -> str:
        chosen = "" if self._precision is None else f"precision={self._precision!r}"
        return f"{self._layer!r}.freeze({chosen})"


# Pickles then name the public path, which is free of the package's layout.
FrozenLayer.__module__ = "fastrnn"
