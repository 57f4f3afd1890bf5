"""The switch: it puts our kernels in the place of ATen's, under every module and script."""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _options, _usage
from .._switch import Switch
from . import _aten, _private
from ._autograd import quick_step
from ._backend import Cpu, can_run_on
from ._dispatch import is_transformed
from ._layer import Declined, Layer
from ._originals import originals
from ._wins import is_measured_to_win

CELLS = "lstm", "gru", "rnn_tanh", "rnn_relu"
OPERATORS = [f"{cell}{form}" for cell in CELLS for form in (".input", ".data", "_cell")]
# This key serves every device, with and without autograd, and leaves exports their decompositions.
KEY = "CompositeImplicitAutograd"
_PLAIN_KEYS = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView|BackendSelect")


class Settings(NamedTuple):
    precision: str | None
    cuda: bool | None


def enable(
    precision: str | None = None, cuda: bool | None = None
) -> AbstractContextManager[object]:
    """Run every `torch.nn` RNN, LSTM, GRU and cell in the process on fastrnn's kernels.

    >>> fastrnn.torch.enable()

    It changes no class, parameter or saved file. What the kernels cannot take runs on PyTorch's own
    code, and `fastrnn.usage()` says why. `with enable():` restores the earlier setting on leaving.

    Args:
        precision: "highest", "tf32" or "bf16". None follows PyTorch's settings and autocast.
        cuda: whether CUDA tensors leave cuDNN. None: where we were measured to win.
    """
    if precision is not None:
        _options.choice("precision", precision, _options.PRECISIONS)
    return _SWITCH.set(Settings(precision, None if cuda is None else _options.flag("cuda", cuda)))


def disable() -> AbstractContextManager[object]:
    """Give the operators back to PyTorch. `with disable():` does so for a while."""
    return _SWITCH.set(None)


def is_enabled() -> bool:
    """Return whether the switch is on."""
    return _SWITCH.settings is not None


class _Overrides:
    def __init__(self) -> None:
        self._library: torch.library.Library | None = None
        self._retired: list[object] = []

    def apply(self, settings: Settings | None) -> None:
        if settings is not None and self._library is None:
            self._library = self._install()
        elif settings is None and self._library is not None:
            # Another thread may be about to enter one of them.
            self._retired = [*self._retired[-100:], *map(_kernel, OPERATORS)]
            _private.destroy(self._library)
            self._library = None

    @staticmethod
    def _install() -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in OPERATORS:
                originals[operator] = _kernel(operator)
                library.impl(operator, _override(operator), KEY, with_keyset=True)  # type: ignore[no-untyped-call]
        return library


_SWITCH = Switch(_Overrides().apply)


def _kernel(operator: str) -> object:
    return torch.library.get_kernel(f"aten::{operator}", "CPU")


def _override(operator: str) -> Callable[..., object]:
    original, form = originals[operator], operator.partition(".")[2]
    ours: Callable[..., tuple[Tensor, ...]] = {"": _cell, "input": _padded, "data": _packed}[form]
    weights = {"": 1, "input": 1, "data": 2}[form]

    @_private.hidden_from_dynamo
    def override(keys: torch.DispatchKeySet, x: Tensor, *arguments: Any) -> object:
        settings, what = _SWITCH.settings, _describe(operator, arguments[weights])
        if settings is None:  # it is being turned on or off
            return original.call_boxed(keys, x, *arguments)
        reason = _obstacle(keys, x, settings)
        is_open = reason is None and settings.cuda is None and not x.is_cpu
        if is_open and not is_measured_to_win(operator, x, *arguments):
            reason = "it was not measured to beat cuDNN here, and enable() was not given cuda=True"
        if reason is None:
            try:
                results = ours(operator, settings.precision, x, *arguments)
            except Declined as declined:
                reason = str(declined)
            else:
                _usage.count(what)
                return results[0] if len(results) == 1 else results
        _usage.count(what, reason)
        return original.call_boxed(keys, x, *arguments)

    return override if form else _with_shortcut(operator, override)


def _with_shortcut(operator: str, general: Callable[..., object]) -> Callable[..., object]:
    """A small cell's step is mostly the choice of its layer, so this remembers the choice."""
    known: dict[object, tuple[Layer, str]] = {}

    @_private.hidden_from_dynamo
    def override(keys: torch.DispatchKeySet, x: Tensor, hx: Any, *params: Any) -> object:
        settings, state = _SWITCH.settings, (hx,) if isinstance(hx, Tensor) else tuple(hx)
        if settings is None or _private.in_any_mode() or params[-2] is None:
            return general(keys, x, hx, *params)
        rounding = settings.precision, _private.fp32_precision(Cpu.switches, "rnn")
        bits = keys.raw_repr()
        if _reasons.get(bits, "unseen") is not None or not x.is_cpu:
            return general(keys, x, hx, *params)
        key = params[0].shape, len(params), x.dtype, rounding
        try:
            if (entry := known.get(key)) is None:
                layer, _ = _aten.prepare(
                    operator, x, None, None, params, 1, False, settings.precision
                )
                if len(known) == 256:
                    known.clear()
                entry = known[key] = layer, _describe(operator, params[0])
            result = quick_step(entry[0], x, state, params)
        except Declined:
            return general(keys, x, hx, *params)
        _usage.count(entry[1])
        return result

    return override


_reasons: dict[int, str | None] = {}


def _obstacle(keys: torch.DispatchKeySet, x: Tensor, settings: Settings) -> str | None:
    """The dispatcher's keys tell at once of anything special about any of the tensors."""
    if is_transformed():
        return "torch.func or forward-mode differentiation is at work"
    if _private.is_tracing():
        return "it is being traced"
    if (bits := keys.raw_repr()) not in _reasons:
        _reasons[bits] = _special(keys)
    if (reason := _reasons[bits]) is not None or x.is_cpu:
        return reason
    if settings.cuda is False:
        return "enable() was given cuda=False"
    return None if can_run_on(x.device) else "fastrnn's CUDA kernels cannot run here"


def _special(keys: torch.DispatchKeySet) -> str | None:
    names = [name for name in re.findall(r"\w+", str(keys))[1:] if not _PLAIN_KEYS.fullmatch(name)]
    if "Python" in names:
        return "a compiler, a dispatch mode or a tensor subclass is at work"
    return f"its tensors are of another kind ({names[0]})" if names else None


def _describe(operator: str, weights: Tensor | list[Tensor]) -> str:
    try:
        return _label(operator, (weights[0] if isinstance(weights, list) else weights).shape)
    except (IndexError, TypeError, ValueError):  # no weights, or symbolic or unusable sizes
        return _label(operator)


@functools.lru_cache(maxsize=1024)
def _label(operator: str, shape: torch.Size | None = None) -> str:
    cell = re.split("[._]", operator)[0]
    name = f"torch.nn.{cell.upper()}{'Cell' * operator.endswith('_cell')}"
    if shape is None:
        return name
    rows, inputs = shape
    return f"{name}({inputs}, {rows // _aten.GATES[cell]})"


# From the arguments of each form to those of `_aten`.


def _state(hx: Tensor | list[Tensor]) -> Sequence[Tensor]:
    if isinstance(hx, Tensor):
        return (hx,)
    if len(hx) != 2:
        raise Declined("its state is not a pair")
    return hx


def _cell(
    operator: str, precision: str | None, x: Tensor, hx: Tensor | list[Tensor], *params: Tensor
) -> tuple[Tensor, ...]:
    h, c = (hx, None) if isinstance(hx, Tensor) else _state(hx)
    return _aten.step(operator, x, h, c, _aten.given(*params), precision)


def _packed(
    operator: str,
    precision: str | None,
    x: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    if has_biases != (len(params) >= 4 * layers * (1 + bidirectional)):
        raise Declined("its arguments do not fit together")
    if batch_sizes is not None and (batch_sizes.dtype is not torch.int64 or not batch_sizes.is_cpu):
        raise Declined("its batch sizes are not int64 on the CPU")
    state, rate = _state(hx), dropout if training else 0.0
    return _aten.sequence(
        operator, x, batch_sizes, state, params, layers, rate, bidirectional, precision
    )


def _padded(operator: str, precision: str | None, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *others, batch_first = arguments
    if x.dim() != 3:
        raise Declined("its input does not have three axes")
    if not batch_first:
        return _packed(operator, precision, x, None, *others)
    y, *state = _packed(operator, precision, x.transpose(0, 1), None, *others)
    return y.transpose(0, 1), *state
