"""The interface that both extensions have. It is private, and takes only converted arrays.

A NumPy array is read directly. Others cross by DLPack. `params` is a dict, or a tuple in
the order of `param_shapes`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ._device import A, Device

type Results = tuple[Any, Any, Any]  # their forms depend on the layer and the call
type Shapes = dict[str, tuple[int, ...]]
# targets, weights, lengths, dloss, ignore_index, label_smoothing, time_major, reduction
type Criterion = tuple[object, object, object, object, int, float, bool, str]


class Call(NamedTuple):
    """csrc/api/layer.h has the meanings. A backward call repeats that of its forward call."""

    lengths: object = None
    mask: object = None
    reset: object = None
    batch_sizes: object = None
    order: object = None
    constants: tuple[object, ...] = ()
    return_sequences: bool = True
    return_cells: bool = False
    training: bool = False
    keep_tape: bool = False
    dense_tape: bool = False
    seed: int = 0
    seed_offset: object = None


class NativeLayer(Protocol):
    def param_shapes(self) -> Shapes: ...

    def constant_shapes(self) -> Shapes:
        """Of a call's constants, in order, without their batch axis."""

    def state_widths(self) -> dict[str, int]: ...

    def tape_size(self, training: bool, /) -> tuple[int, int, int]:
        """A tape's bytes: fixed, for each row, and for each position."""

    def summand_width(self, training: bool, /) -> int:
        """Only on the CPU."""

    def sum_up(
        self, summands: tuple[A, ...], training: bool, wanted: Sequence[bool], device: Device[A], /
    ) -> list[A | None]:
        """The parameters' gradients, from what several backward calls returned. Only on the CPU."""

    def frozen(
        self, params: dict[str, A] | tuple[A, ...], precision: str, device: Device[A], /
    ) -> "NativeLayer":
        """A copy for inference that keeps these weights packed. Its calls get the same ones."""

    def forward(
        self,
        params: dict[str, A] | tuple[A, ...],
        x: A,
        state: tuple[A | None, ...] | None,
        call: Call,
        device: Device[A],
        /,
    ) -> Results:
        """Return (y, state, tape). Several states are a tuple, and so is y with the cells."""

    def backward(
        self,
        params: dict[str, A] | tuple[A, ...],
        tape: A | None,
        x_shape: Sequence[int],
        dy: A | None,
        dcells: A | None,
        dstate: tuple[A | None, ...] | None,
        call: Call,
        input_grad: bool,
        state_grad: bool,
        skipped: tuple[str, ...] | None,
        device: Device[A],
        /,
    ) -> Results:
        """Return (dparams, dx, dstate). Parameters named in `skipped` get no gradient.

        If that is None, the summands stand in the place of dparams.
        """


class Extension(Protocol):
    def Layer(self, **description: object) -> NativeLayer:
        """csrc/api/layer.h lists the options."""

    def loss(
        self, logits: A, criterion: Criterion, with_grad: bool, out: A | None, device: Device[A], /
    ) -> tuple[A, A]:
        """Return the loss and, if it is wanted, its gradient. Only a GPU takes 16-bit logits."""

    def linear_loss(
        self,
        x: A,
        weight: A,
        bias: A | None,
        criterion: Criterion,
        x_grad: bool,
        weight_grad: bool,
        bias_grad: bool,
        precision: str,
        device: Device[A],
        /,
    ) -> tuple[A, A, A, A | None]:
        """Return the loss and the gradients of x, weight and bias, or None for those not wanted."""
