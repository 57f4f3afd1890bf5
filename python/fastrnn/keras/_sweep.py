"""One direction of one layer, as a function of tensors: on the kernels, and in Keras's own loop.

Its inputs are x, each state, the parameters and perhaps a mask and the gates' masks, all with the
extension's names and shapes. Its outputs are y and each state.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops
from keras.src import backend

from .. import _cpu
from .._call import Call, NativeLayer
from .._description import Description
from ..convert._keras import CELLS
from ..convert._weights import KERAS_GATES, OUR_GATES, reorder_gates

type Tensor = Any  # of Keras's back end

_CELLS = {kind: name for name, kind in CELLS.items()}


@functools.lru_cache(maxsize=256)
def _native(description: Description, gate_masks: bool) -> NativeLayer:
    # The frameworks see to it that the parameters are the same in both passes.
    return _cpu.Layer(**description.native, gate_masks=gate_masks, guard_params=False)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """It holds nothing of the layer, which the frameworks' caches would keep alive."""

    description: Description
    return_sequences: bool
    gate_masks: bool

    @property
    def native(self) -> NativeLayer:
        return _native(self.description, self.gate_masks)

    @property
    def differentiable(self) -> list[str]:
        return ["x", *self.native.state_widths(), *self.native.param_shapes()]

    # On the kernels, for the back ends that call Python. The arrays are dense, and the device's.

    def forward(self, device: Any, inputs: Mapping[str, Tensor], keep_tape: bool) -> list[Tensor]:
        """The outputs and, if it is kept, the tape."""
        states = tuple(inputs[name] for name in self.native.state_widths())
        call = self._call(inputs)._replace(mask=inputs.get("mask"), keep_tape=keep_tape)
        y, final, tape = self.native.forward(
            self._params(inputs), inputs["x"], states, call, device
        )
        return [y, *_listed(final), *[tape] * keep_tape]

    def backward(
        self,
        device: Any,
        inputs: Mapping[str, Tensor],
        tape: Tensor,
        cotangents: Sequence[Tensor | None],
        wanted: Sequence[str],
    ) -> list[Tensor]:
        """The gradients of the wanted inputs."""
        params, (dy, *dstates) = self._params(inputs), cotangents
        upstream = tape, inputs["x"].shape, dy, None, tuple(dstates), self._call(inputs)
        skipped = tuple(name for name in params if name not in wanted)
        states = self.native.state_widths()
        flags = "x" in wanted, any(name in wanted for name in states), skipped
        grads, dx, initial = self.native.backward(params, *upstream, *flags, device)
        grads |= zip(("x", *states), (dx, *_listed(initial)), strict=True)
        return [grads[name] for name in wanted]

    def _params(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self.native.param_shapes()}

    def _call(self, inputs: Mapping[str, Tensor]) -> Call:
        constants = tuple(inputs[name] for name in self.native.constant_shapes())
        return Call(constants=constants, return_sequences=self.return_sequences)

    # On tensors, for second derivatives and whatever else the kernels lack.

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        cell, reverse = self._cell(inputs), self.description.reverse
        _, y, final = backend.rnn.rnn(
            lambda x, states: cell.call(x, list(states), training=True),
            inputs["x"],
            [inputs[name][0] for name in self.native.state_widths()],
            go_backwards=reverse,
            mask=inputs.get("mask"),
            zero_output_for_mask=True,
        )
        y = (ops.flip(y, 1) if reverse else y) if self.return_sequences else final[0]
        return [y, *(ops.expand_dims(state, 0) for state in final)]

    def _cell(self, inputs: Mapping[str, Tensor]) -> Any:
        """A cell of Keras's with just what its `call` reads. A real one would make variables."""
        description, kind = self.description, self.description.cell.upper()
        ours, theirs = OUR_GATES[kind], KERAS_GATES[kind]

        def param(field: str) -> Tensor:
            return reorder_gates(field, inputs[f"{field}_l0"], ours, theirs, ops)

        def masks(name: str) -> Any:
            if not self.gate_masks or kind == "RNN":
                return inputs.get(name)
            by_gate = dict(zip(ours, ops.split(inputs[name], len(ours), 1), strict=True))
            return [by_gate[gate] for gate in theirs]

        bias = None
        if description.bias:
            biases = [param("bias_ih"), param("bias_hh")]
            apart = kind == "GRU" and description.reset_after
            bias = ops.stack(biases) if apart else biases[0] + biases[1]
        rate = 0.5 if self.gate_masks else 0.0  # it only decides whether the masks are used
        cell = object.__new__(getattr(keras.layers, _CELLS[kind]))
        vars(cell).update(
            units=description.hidden_size,
            activation=keras.activations.get(description.native["activation"]),
            recurrent_activation=_gate_activation(description.gate_slope),
            reset_after=description.reset_after,
            kernel=ops.transpose(param("weight_ih")),
            recurrent_kernel=ops.transpose(param("weight_hh")),
            use_bias=description.bias,
            bias=bias,
            implementation=1 if self.gate_masks else 2,
            dropout=rate,
            recurrent_dropout=rate,
            _dropout_mask=masks("mask_ih_l0"),
            _recurrent_dropout_mask=masks("mask_hh_l0"),
        )
        return cell


def _gate_activation(slope: float) -> Any:
    if not slope:
        return keras.activations.sigmoid
    return lambda x: keras.activations.hard_sigmoid(x * (6 * slope))


def _listed(state: Any) -> list[Any]:
    return list(state) if isinstance(state, tuple) else [state]
