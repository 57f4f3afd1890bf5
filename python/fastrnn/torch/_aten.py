"""ATen's recurrent operators on our kernels, with the types and strides of PyTorch's results.

An operator is named as in "lstm.input", "gru.data" or "rnn_tanh_cell". The tensors are plain ones,
on a device that we have kernels for. Whatever else does not suit those raises `Declined`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._description import Description
from . import _private
from ._arguments import FLOATS
from ._autograd import run
from ._backend import Cpu, kind_of
from ._layer import PLAIN, Declined, Layer, Optionals, Tensors
from ._originals import by_pytorch
from ._packing import Packing
from ._spec import TORCH_NONLINEARITIES

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_EVEN = "-even"  # PyTorch may run packed rows of one length on other code, which gives other types


def given(
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensors:
    """A cell's parameters."""
    if bias_ih is not None and bias_hh is not None:
        return weight_ih, weight_hh, bias_ih, bias_hh
    return [param for param in (weight_ih, weight_hh, bias_ih, bias_hh) if param is not None]


def step(
    operator: str,
    x: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    params: Tensors,
    precision: str | None,
    packing: Packing | None = None,
) -> tuple[Tensor, ...]:
    """A cell. Returns h, and c if it has one."""
    layer, types = prepare(operator, x, h, c, params, 1, False, precision)
    if packing is not None:
        layer = packing.choose(layer, params, x, h, c)
    results = run(layer, PLAIN, x, h, c, params)
    return results if types is None else tuple(map(Tensor.to, results, types))


def sequence(
    operator: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    state: Tensors,
    params: Tensors,
    layers: int,
    dropout: float,
    bidirectional: bool,
    precision: str | None,
) -> tuple[Tensor, ...]:
    """A stack, on time-major or packed x. Returns y, h, and c if it has one."""
    if not x.numel():
        raise Declined("its input is empty")
    call = PLAIN if batch_sizes is None else Call(batch_sizes=batch_sizes)
    if (
        batch_sizes is not None
        and _private.in_any_autocast()
        and len(set(batch_sizes.tolist())) == 1
    ):
        operator += _EVEN
    if torch.is_grad_enabled():
        x = x.contiguous()  # as PyTorch does, so the caller may go on to write to a strided one

    def stack(x: Tensor, state: Tensors, params: Tensors, layers: int = 1) -> tuple[Tensor, ...]:
        h, c = state if len(state) == 2 else (state[0], None)
        layer, types = prepare(operator, x, h, c, params, layers, bidirectional, precision)
        results = run(layer, call, x, h, c, params)
        return results if types is None else tuple(map(Tensor.to, results, types))

    if layers == 1 or not dropout:
        return stack(x, state, params, layers)
    sweeps = layers * (1 + bidirectional)
    if layers < 1 or len(params) % sweeps or any(part.shape[:1] != (sweeps,) for part in state):
        raise Declined("its arguments do not fit together")
    # With PyTorch's own dropout, a seeded run draws the same numbers as it does without us.
    each, finals = len(params) // layers, []
    for layer, initial in enumerate(zip(*(part.chunk(layers) for part in state), strict=True)):
        x = torch.dropout(x, dropout, True) if layer else x
        x, *final = stack(x, initial, params[layer * each : (layer + 1) * each])
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def prepare(
    operator: str,
    x: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    params: Tensors,
    layers: int,
    bidirectional: bool,
    precision: str | None,
) -> tuple[Layer, Sequence[torch.dtype] | None]:
    """The layer for a call and, under autocast, the type of each result."""
    device, dtype = x.device, x.dtype
    kind = Cpu if x.is_cpu else kind_of(device)
    try:
        sizes = operator, params[0].shape, params[1].shape, len(params), layers, bidirectional
    except IndexError:
        raise Declined("its arguments do not fit together") from None
    if not (_private.in_any_autocast() and torch.is_autocast_enabled(device.type)):
        return _layer(sizes, device, dtype, kind.precision(dtype, precision), False), None

    present = [None if tensor is None else tensor.dtype for tensor in (x, h, c, params[0])]
    half = torch.get_autocast_dtype(device.type)
    settings = half, torch.is_grad_enabled(), torch.backends.mkldnn.enabled
    types = _autocast_types(
        operator, device, _description(*sizes).proj_size > 0, *present, settings
    )
    dtype = functools.reduce(torch.promote_types, types)
    precision = kind.precision(dtype if dtype is torch.float64 else half, precision)
    return _layer(sizes, device, dtype, precision, True), types


@functools.lru_cache(maxsize=1024)
def _layer(
    sizes: tuple[Any, ...], device: torch.device, dtype: torch.dtype, precision: str, mixed: bool
) -> Layer:
    if dtype not in FLOATS:
        raise Declined(f"its type is {dtype}")
    single_step = sizes[0].endswith("_cell")
    try:
        return Layer(_description(*sizes), device, dtype, precision, mixed, single_step, True)
    except ValueError as error:
        raise Declined(str(error)) from error


@functools.lru_cache(maxsize=1024)
def _description(
    operator: str, ih: torch.Size, hh: torch.Size, count: int, layers: int, bidirectional: bool
) -> Description:
    """From the shapes of the first two weights, and the number of parameters."""
    cell, _, nonlinearity = operator.partition(".")[0].removesuffix("_cell").partition("_")
    try:
        (rows, inputs), (_, width) = ih, hh
        hidden = rows // GATES[cell]
        options: dict[str, object] = {
            "input_size": inputs,
            "hidden_size": hidden,
            "num_layers": layers,
            "bidirectional": bidirectional,
            "bias": count >= 4 * layers * (1 + bidirectional),
            "time_major": True,
        }
        if nonlinearity not in ("", *TORCH_NONLINEARITIES):
            raise Declined("PyTorch has no such nonlinearity")
        if cell == "lstm" and width != hidden and "." in operator:
            options["proj_size"] = width
        return Description.of(
            cell, options | ({"nonlinearity": nonlinearity} if nonlinearity else {})
        )
    except ValueError as error:
        raise Declined("its weights have other shapes than a layer's") from error


@functools.lru_cache(maxsize=256)
def _autocast_types(
    operator: str,
    device: torch.device,
    projected: bool,
    x: torch.dtype,
    h: torch.dtype | None,
    c: torch.dtype | None,
    weight: torch.dtype,
    settings: object,
) -> tuple[torch.dtype, ...]:
    """They depend on which code PyTorch chooses, so it is asked, with a tiny problem."""

    def zeros(dtype: torch.dtype | None, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype or x, device=device)

    cell, form = operator.partition("_")[0].partition(".")[0], operator.partition(".")[2]
    rows, width, leading = 2 * GATES[cell], 2 - projected, (1, 2) if form else (2,)
    params = [zeros(weight, rows, 1), zeros(weight, rows, width), *[zeros(weight, rows)] * 2]
    params += [zeros(weight, 1, 2)] * projected
    state: Optionals = zeros(h, *leading, width), zeros(c, *leading, 2)
    rest = state if cell == "lstm" else state[0], params, True, 1, 0.0, False, False
    arguments = {
        "": (zeros(x, 2, 1), rest[0], *params),
        "input": (zeros(x, 2, 2, 1), *rest, False),
        "data": (zeros(x, 3, 1), torch.tensor([2, 1], device="cpu"), *rest),
        f"data{_EVEN}": (zeros(x, 4, 1), torch.tensor([2, 2], device="cpu"), *rest),
    }
    try:
        return tuple(
            result.dtype for result in by_pytorch(operator.removesuffix(_EVEN), *arguments[form])
        )
    except RuntimeError as error:
        raise Declined("PyTorch itself refuses it under autocast") from error
