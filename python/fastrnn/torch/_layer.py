"""The extension's layer on tensors: what every route ends in."""

import copy
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._call import Call, Results
from .._description import Description
from ._backend import Backend, backend_of, dense, rows

type Tensors = Sequence[Tensor]
type Optionals = Sequence[Tensor | None]

PLAIN, PLAIN_TAPED = Call(), Call(keep_tape=True)


def has_no_keywords(call: Call) -> bool:
    """Whether it uses none of those that torch.nn's modules lack."""
    no_padding = call.lengths is None and call.mask is None and call.reset is None
    return no_padding and call.return_sequences and not call.return_cells


class Declined(Exception):
    """The call is for PyTorch's own code, which may well refuse it. The text says why."""


class Passes(Protocol):
    """Results are y, h, c and the cells, if there are any. A call holds the user's tensors."""

    description: Description
    single_step: bool
    dtype: torch.dtype  # of the results
    precision: str

    def forward(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, params: Tensors, call: Call
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Return the results and the tape."""

    def backward(
        self,
        tape: Tensor,
        gradients: Optionals,
        params: Tensors,
        x_shape: Sequence[int],
        call: Call,
        wanted: Sequence[bool],
    ) -> Optionals:
        """From the results' gradients to those of x, h, c and each parameter, where wanted."""


class Layer:
    """Its `Passes` run at once.

    `dtype` is that of the results. With `mixed`, the arguments may be float32 or halves too. With
    `declines`, arguments that the extension refuses raise `Declined`.
    """

    def __init__(
        self,
        description: Description,
        device: torch.device,
        dtype: torch.dtype,
        precision: str,
        mixed: bool,
        single_step: bool = False,
        declines: bool = False,
    ) -> None:
        self.description, self.single_step, self.declines = description, single_step, declines
        self.backend, self.dtype, self.precision = backend_of(device), dtype, precision
        own = {
            "dtype": str(dtype).removeprefix("torch."),
            "precision": precision,
            "mixed_types": mixed,
            "single_step": single_step,
            "guard_params": False,  # autograd counts versions, and allows what it allows torch.nn
        }
        self.native = self.backend.extension.Layer(**description.native | own)
        self.names = tuple(self.native.param_shapes())
        self.has_two_states = len(self.native.state_widths()) == 2
        self.label = f"fastrnn::{description.cell}{'_cell' * single_step}"
        self.backward_label = f"{self.label}_backward"

    def frozen(self, params: Tensors, precision: str | None) -> "Layer":
        """A copy that runs on these weights, packed, and in that precision if one is given."""
        frozen = copy.copy(self)
        with self.backend.current():
            frozen.native = self.native.frozen(
                dense(params), precision or self.precision, self.backend
            )
        return frozen

    def forward(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, params: Tensors, call: Call
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        if call is not PLAIN and call is not PLAIN_TAPED:
            call = converted(self.backend, call)
        state = dense((h, c) if self.has_two_states else (h,))
        y, final, tape = self.call_native(dense(params), rows(x), state, call)
        if not self.has_two_states:
            final = (final,)
        if y is None:
            return final, tape
        return (y[0], *final, y[1]) if call.return_cells else (y, *final), tape

    def call_native(
        self, params: tuple[Tensor, ...], x: Tensor, state: tuple[Tensor | None, ...], call: Call
    ) -> Results:
        try:
            with self.backend.running(self.label):
                return self.native.forward(params, x, state, call, self.backend)
        except (TypeError, ValueError) as error:  # only the checks raise these
            if self.declines:
                raise Declined("its arguments do not fit together") from error
            if len(params) == len(self.names):
                raise
            raise ValueError(
                f"the module has {len(params)} parameters, but its options need {len(self.names)}: "
                "those that shape it, such as layer_norm, must be given to the constructor"
            ) from None

    def backward(
        self,
        tape: Tensor,
        gradients: Optionals,
        params: Tensors,
        x_shape: Sequence[int],
        call: Call,
        wanted: Sequence[bool],
        deferred: bool = False,
    ) -> Optionals:
        """If `deferred`, the summands stand in the place of all the parameters' gradients."""
        if call is not PLAIN_TAPED:
            call = converted(self.backend, call)
        dy = dcells = None
        if not self.single_step:
            dy, *gradients = gradients
            if dy is not None:
                dy = rows(dy) if call.return_sequences else dense((dy,))[0]
            if call.return_cells and (dcells := gradients.pop()) is not None:
                dcells = rows(dcells)
        skipped: tuple[str, ...] | None = None if deferred else ()
        if not deferred and not all(wanted[3:]):
            skipped = tuple(name for i, name in enumerate(self.names, 3) if not wanted[i])
        arguments = dense(params), tape, x_shape, dy, dcells, dense(gradients), call
        flags = wanted[0], wanted[1] or wanted[2], skipped
        with self.backend.running(self.backward_label):
            dparams, dx, dstate = self.native.backward(*arguments, *flags, self.backend)
        dh, dc = dstate if self.has_two_states else (dstate, None)
        inputs = dx, dh if wanted[1] else None, dc if wanted[2] else None
        return (*inputs, dparams) if deferred else (*inputs, *map(dparams.get, self.names))


def converted(backend: Backend, call: Call) -> Call:
    """With the user's tensors in the types that the extension takes."""
    lengths, mask, reset, batch_sizes, order = call[:5]
    return Call(
        None if lengths is None else backend.integers("lengths", lengths),
        None if mask is None else backend.booleans("mask", mask),
        None if reset is None else backend.booleans("reset", reset),
        None if batch_sizes is None else backend.integers("batch_sizes", batch_sizes),
        None if order is None else backend.integers("sorted_indices", order),
        *call[5:],
    )
