"""PyTorch's functions as a tracer's operations, with PyTorch's own slopes at their corners.

Each entry takes the tracer, and then PyTorch's arguments under their names.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .. import _cpu
from .._description import Description
from .._scan import functions, graph
from .._scan.graph import Node, Unsupported, apply, select
from .._scan.layers import Symbols
from .._scan.tracer import Fixed, Traced, Tracer, Value

type Entry = Callable[..., Any]

# These only move elements about, and so run on a traced array's as they are. They give views.
VIEWS = [
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "t",
    "T", "mT", "transpose", "swapaxes", "permute", "movedim", "moveaxis", "expand", "expand_as",
    "broadcast_to", "chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "unbind",
    "narrow", "select", "__getitem__", "contiguous",
]  # fmt: skip
COPIES = ["clone", "flip", "roll", "repeat", "tile", "repeat_interleave"]
JOINS = ["cat", "concat", "concatenate", "stack", "hstack"]
# These read only the shape and the type of a tensor.
LIKE = ["zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"]
CASTS = ["to", "type", "type_as", "float", "double", "bool"]
LOGICAL = {
    "lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_not", "__and__",
    "__or__", "__invert__", "where", "detach", "data", "__eq__", "mul",
}  # fmt: skip


def _pointwise(function: Callable[..., Node]) -> Entry:
    """All its arguments are values, and none has a default."""

    def entry(tracer: Tracer, *values: Value, other: Value | None = None) -> Traced:
        return tracer.pointwise(function, *values, *([] if other is None else [other]))

    return entry


def _activation(function: Callable[..., Node]) -> Entry:
    """Only its first argument is a value."""

    def entry(
        tracer: Tracer, input: Value, *options: Any, inplace: bool = False, **named: Any
    ) -> Traced:
        if any(isinstance(option, np.ndarray | Fixed) for option in (*options, *named.values())):
            raise TypeError
        return tracer.pointwise(lambda x: function(x, *options, **named), input)

    return entry


def _own(op: str) -> Entry:
    return _pointwise(functools.partial(apply, op))


def _scaled(function: Callable[[Node, Node], Node]) -> Entry:
    return lambda tracer, input, other, *, alpha=1: tracer.pointwise(
        lambda a, b: function(a, b * alpha), input, other
    )


def _clamp(
    tracer: Tracer, input: Value, min: Value | None = None, max: Value | None = None
) -> Value:
    """At a limit, the gradient goes to the input. A limit of NaN gives NaN."""
    for limit, beyond in (min, operator.lt), (max, operator.gt):
        if limit is not None:
            input = tracer.pointwise(functools.partial(_limited, beyond), input, limit)
    return input


def _limited(beyond: Callable[[Node, Node], Node], x: Node, limit: Node) -> Node:
    result = select(beyond(x, limit), limit, x)
    return result if limit.op == "number" else select(apply("equal", limit, limit), result, limit)


def _elu(x: Node, alpha: float = 1) -> Node:
    # Where the other side is chosen, an overflow would still turn the gradient into NaN. At 0,
    # PyTorch has the slope of the left side and the curvature of the right.
    curved = select(x < 0, select(x < 0, x, 0).apply("expm1"), x)
    return select(x > 0, x, curved * alpha)


def _prelu(tracer: Tracer, input: Traced | Fixed, weight: Value) -> Traced:
    if len(input.shape) > 2:  # the weight would lie along another axis than the last
        raise TypeError
    return tracer.pointwise(lambda x, slope: select(x > 0, x, x * slope), input, weight)


def _glu(tracer: Tracer, input: Traced, dim: int = -1) -> Traced:
    return tracer.pointwise(lambda a, b: a * b.apply("sigmoid"), *np.split(input, 2, dim))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    is_linear = x * beta > threshold
    smooth = select(is_linear, 0, x * beta).apply("exp").apply("log1p")
    return select(is_linear, x, smooth if beta == 1 else smooth / beta)


def _lerp(a: Node, b: Node, weight: Node) -> Node:
    """From the nearer end, so that each end is exact."""
    is_near_b = weight >= 0.5
    return select(is_near_b, b, a) + (weight - is_near_b) * (b - a)


def _dropout(
    tracer: Tracer, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    if training and p:
        raise Unsupported("draws random numbers (dropout)")
    return input


def _extreme(op: str) -> Entry:
    def entry(tracer: Tracer, input: Value, other: Value) -> Traced:
        if not isinstance(other, np.ndarray | Fixed):  # it is an axis
            raise TypeError
        return tracer.pointwise(functools.partial(apply, op), input, other)

    return entry


def _reduction(function: Callable[[Node], Node]) -> Entry:
    def entry(tracer: Tracer, input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
        axes = [dim] if isinstance(dim, int) else dim or range(input.ndim)
        result = tracer.along(function, input, axes, reduces=True)
        return result if keepdim or not input.ndim else result.squeeze(tuple(axes))

    return entry


def _variance(finish: Callable[[Node], Node]) -> Entry:
    def entry(
        tracer: Tracer,
        input: Traced,
        dim: Any,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        def variance(x: Node) -> Node:
            centred, lost = x - functions.mean(x), unbiased if correction is None else correction
            return finish(graph.row_sum(centred * centred) / max(x.width - lost, 0))

        if isinstance(dim, bool):
            raise TypeError
        return _reduction(variance)(tracer, input, dim, keepdim)

    return entry


def _root(x: Node) -> Node:
    """Its slope at 0 is 0."""
    is_zero = apply("equal", x, 0)
    return select(is_zero, 0, select(is_zero, 1, x).apply("sqrt"))


def _normed(
    tracer: Tracer,
    function: Callable[[Node], Node],
    input: Value,
    shape: Any,
    weight: Value | None,
    bias: Value | None,
) -> Traced:
    if not isinstance(input, np.ndarray):
        raise TypeError
    y = tracer.along(function, input, range(-np.size(shape), 0))
    y = y if weight is None else tracer.pointwise(operator.mul, y, weight)
    return y if bias is None else tracer.pointwise(operator.add, y, bias)


def _layer_norm(
    tracer: Tracer,
    input: Value,
    normalized_shape: Any,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Traced:
    return _normed(
        tracer, lambda x: functions.standardised(x, eps), input, normalized_shape, weight, bias
    )


def _rms_norm(
    tracer: Tracer,
    input: Value,
    normalized_shape: Any,
    weight: Value | None = None,
    eps: float | None = None,
) -> Traced:
    epsilon = tracer.epsilon if eps is None else eps
    return _normed(
        tracer, lambda x: functions.rms_scaled(x, epsilon), input, normalized_shape, weight, None
    )


def _matmul(tracer: Tracer, a: Traced | Fixed, b: Traced | Fixed) -> Traced:
    def axes(rank: int, *matrix: str) -> list[Any]:
        return ["inner"] if rank == 1 else [*range(2 - rank, 0), *matrix]

    left, right = axes(len(a.shape), "rows", "inner"), axes(len(b.shape), "inner", "columns")
    kept = (*range(-max(len(left), len(right)), 0), "rows", "columns")
    return tracer.contract(a, left, b, right, [label for label in kept if label in left + right])


def _linear(
    tracer: Tracer, input: Traced | Fixed, weight: Traced | Fixed, bias: Value | None = None
) -> Traced:
    leading, outputs = list(range(len(input.shape) - 1)), ["out"] * (len(weight.shape) - 1)
    y = tracer.contract(input, [*leading, "in"], weight, [*outputs, "in"], [*leading, *outputs])
    return y if bias is None else tracer.pointwise(operator.add, y, bias)


def _addmm(tracer: Tracer, input: Value, a: Traced | Fixed, b: Traced | Fixed) -> Traced:
    return tracer.pointwise(operator.add, _matmul(tracer, a, b), input)


def _einsum(tracer: Tracer, equation: str, *operands: Any) -> Traced:
    a, b = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    sides, result = equation.replace(" ", "").split("->")

    def axes(text: str, rank: int) -> list[Any]:
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    left, right = (
        axes(text, len(v.shape)) for text, v in zip(sides.split(","), (a, b), strict=True)
    )
    unnamed = len({label for label in left + right if isinstance(label, int)})
    return tracer.contract(
        a, left, b, right, axes(result, len(result.replace("...", "")) + unnamed)
    )


def _cell(cell: str, **options: object) -> Entry:
    """torch.nn's cells, by our own cells' programs."""

    def entry(tracer: Tracer, x: Value, state: Any, *given: Fixed | None) -> Traced | list[Traced]:
        states = list(state) if cell == "lstm" else [state]
        params: Sequence[Any] = [param for param in given if param is not None]
        if len(params) == 3 or not all(isinstance(param, Fixed) for param in params):
            raise TypeError
        sizes = {
            "input_size": params[0].shape[1],
            "hidden_size": params[1].shape[1],
            "bias": len(params) == 4,
        }
        native = _cpu.Layer(**Description.of(cell, sizes | options).native)
        symbols = Symbols(lambda op, param, first, width: tracer.parameter(op, params[param]))
        shapes = [value.shape for value in (x, *states)]  # type: ignore[union-attr]
        x_node, *nodes = map(tracer.by_row, (x, *states), shapes)
        next = _cpu.symbolic_step(native, 0, False, symbols, x_node, nodes)
        if shapes[0][0] != tracer.rows:
            raise TypeError
        return [tracer.batched(node, shapes[1]) for node in next]

    return entry


_ENTRIES: dict[str, Entry] = {
    **{
        op: _own(op)
        for op in ("exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "sigmoid", "tanh")
    },
    **{op: _own(op) for op in ("maximum", "minimum", "detach")},
    "data": _own("detach"),
    "expit": _own("sigmoid"),
    "add __radd__": _scaled(operator.add),
    "sub subtract": _scaled(operator.sub),
    "rsub __rsub__": _pointwise(lambda a, b: b - a),
    "mul multiply __rmul__": _pointwise(operator.mul),
    "div divide true_divide __truediv__": _pointwise(operator.truediv),
    "__rdiv__ __rtruediv__": _pointwise(lambda a, b: b / a),
    "neg negative": _pointwise(operator.neg),
    "reciprocal": _pointwise(lambda x: 1 / x),
    "rsqrt": _pointwise(functions.rsqrt),
    "square": _pointwise(lambda x: x * x),
    "pow __pow__": _pointwise(functions.power),
    "abs absolute": _pointwise(functions.absolute),
    "sign": _pointwise(functions.sign),
    "lerp": _pointwise(_lerp),
    "addcmul": lambda tracer, *values, value=1: tracer.pointwise(
        lambda a, b, c: a + b * c * value, *values
    ),
    "logaddexp": _pointwise(functions.log_add_exp),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "clamp clip": _clamp,
    "clamp_min": lambda tracer, input, min: _clamp(tracer, input, min),
    "clamp_max": lambda tracer, input, max: _clamp(tracer, input, None, max),
    "masked_fill": _pointwise(lambda x, mask, value: select(mask, value, x)),
    "lt": _pointwise(operator.lt),
    "le": _pointwise(operator.le),
    "gt": _pointwise(operator.gt),
    "ge": _pointwise(operator.ge),
    "eq __eq__": _own("equal"),
    "ne": _pointwise(functions.unequal),
    "logical_and __and__": _pointwise(lambda a, b: functions.truth(a) * functions.truth(b)),
    "logical_or __or__": _pointwise(
        lambda a, b: apply("maximum", functions.truth(a), functions.truth(b))
    ),
    "logical_not __invert__": _pointwise(lambda x: apply("equal", x, 0)),
    "relu": _activation(functions.relu),
    "relu6": _activation(functions.relu6),
    "leaky_relu": _activation(lambda x, negative_slope=0.01: select(x > 0, x, x * negative_slope)),
    "hardtanh": _activation(functions.hardtanh),
    "hardsigmoid": _activation(lambda x: functions.relu6(x + 3) / 6),
    "hardswish": _activation(lambda x: x * functions.relu6(x + 3) / 6),
    "elu": _activation(_elu),
    "selu": _activation(lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805),
    "prelu": _prelu,
    "glu": _glu,
    "gelu": _activation(_gelu),
    "silu": _activation(lambda x: x * x.apply("sigmoid")),
    "mish": _activation(lambda x: x * functions.log_add_exp(x, 0).apply("tanh")),
    "softplus": _activation(_softplus),
    "softsign": _activation(lambda x: x / (functions.absolute(x) + 1)),
    "logsigmoid": _activation(lambda x: -functions.log_add_exp(-x, 0)),
    "sum": _reduction(graph.row_sum),
    "mean": _reduction(functions.mean),
    "var": _variance(lambda x: x),
    "std": _variance(_root),
    "matmul mm bmm mv __matmul__": _matmul,
    "addmm": _addmm,
    "linear": _linear,
    "einsum": _einsum,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "lstm_cell": _cell("lstm"),
    "gru_cell": _cell("gru"),
    "rnn_tanh_cell": _cell("rnn"),
    "rnn_relu_cell": _cell("rnn", nonlinearity="relu"),
}


def functions_named(name: str) -> list[Any]:
    """PyTorch's own, and no other function that has the name."""
    found: list[Any] = [
        getattr(space, name, None) for space in (torch, torch.Tensor, F, torch.special)
    ]
    return [f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")]


TABLE: dict[Any, Entry] = {
    function: entry
    for names, entry in _ENTRIES.items()
    for name in names.split()
    for function in (*functions_named(name), *functions_named(f"{name}_"))
} | {
    torch.where: _pointwise(select),
    torch.Tensor.where: _pointwise(lambda x, condition, other: select(condition, x, other)),
    F.dropout: _dropout,
    torch.dropout: _dropout,
}
