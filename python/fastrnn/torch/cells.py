"""Subclasses of `torch.nn`'s cells. What the kernels cannot take runs on the base class's code."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from . import _aten, _private
from ._backend import can_run_on
from ._dispatch import are_plain, is_eager
from ._layer import Declined, Tensors
from ._module import Accelerated
from ._recorder import is_recording, refuse


class FusedCell(Accelerated, nn.RNNCellBase):
    """What LSTMCell, GRUCell and RNNCell have in common."""

    def _operator(self) -> str:
        raise NotImplementedError

    def _weights(self) -> Tensors:
        own: dict[str, Any] = self._parameters
        try:
            weights = own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]
        except KeyError:  # parametrisations and pruning put a computed attribute in its place
            weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return _aten.given(*weights)

    def _pack(self) -> None:
        assert self._packing is not None
        weights, precision = self._weights(), self._packing.precision
        layer, _ = _aten.prepare(
            self._operator(), weights[0], None, None, weights, 1, False, precision
        )
        self._packing.choose(layer, weights)

    @torch.jit.unused
    def _step(self, input: Tensor, hx: object) -> Any:
        if not torch.compiler.is_compiling() and (state := _fused(self, input, hx)) is not None:
            return state
        if isinstance(input, torch.fx.Proxy):  # torch.nn's cells are leaves of such a graph
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input, hx), {})
        return super().forward(input, hx)


@_private.hidden_from_dynamo
def _fused(cell: FusedCell, x: Tensor, hx: Any) -> object:
    """The new state, or None if the call is not for the kernels."""
    if is_recording():  # `Scan` knows torch.nn's cells
        if cell._packing is None or cell._packing.chosen is None:
            return None
        refuse("was frozen with a precision of its own")
    if not (is_eager(x) and (x.is_cpu or can_run_on(x.device)) and x.layout is torch.strided):
        return None
    operator, h, c = cell._operator(), hx, None
    if operator == "lstm_cell" and hx is not None:
        if not isinstance(hx, tuple | list) or len(hx) != 2 or not isinstance(hx[1], Tensor):
            return None
        h, c = hx
    weights = cell._weights()
    if (hx is not None and h is None) or not are_plain(h, c, *weights):
        return None
    if unbatched := x.dim() == 1:
        x = x.unsqueeze(0)
        h, c = (part if part is None else part.unsqueeze(0) for part in (h, c))
    packing = cell._packing
    try:
        state = _aten.step(
            operator, x, h, c, weights, packing.precision if packing else None, packing
        )
    except Declined:
        return None
    if unbatched:
        state = tuple(part.squeeze(0) for part in state)
    return state[0] if len(state) == 1 else state


def _renamed[F: Callable[..., object]](forward: F) -> F:
    """TorchScript takes the last branch of each `forward` below, and knows methods by name."""
    return cast(
        F, FunctionType(forward.__code__, forward.__globals__, "_scripted", forward.__defaults__)
    )


class LSTMCell(FusedCell, nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same arguments, initial weights, results and errors.

    >>> h, c = fastrnn.torch.LSTMCell(65, 128)(input, (h, c))
    """

    _scripted = _renamed(nn.LSTMCell.forward)

    def _operator(self) -> str:
        return "lstm_cell"

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._step(input, hx)  # type: ignore[no-any-return]
        return self._scripted(input, hx)


class GRUCell(FusedCell, nn.GRUCell):
    """`torch.nn.GRUCell`, with the same arguments, initial weights, results and errors."""

    _scripted = _renamed(nn.GRUCell.forward)

    def _operator(self) -> str:
        return "gru_cell"

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._step(input, hx)  # type: ignore[no-any-return]
        return self._scripted(input, hx)


class RNNCell(FusedCell, nn.RNNCell):
    """`torch.nn.RNNCell`, with the same arguments, initial weights, results and errors."""

    _scripted = _renamed(nn.RNNCell.forward)

    def _operator(self) -> str:
        return f"rnn_{self.nonlinearity}_cell"

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._step(input, hx)  # type: ignore[no-any-return]
        return self._scripted(input, hx)
