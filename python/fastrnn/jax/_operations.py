"""From a step's jaxpr to its graph, with JAX's own slopes at its corners."""

import functools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from .._scan import functions, graph
from .._scan.graph import Node, Unsupported, apply, select
from .._scan.tracer import Fixed, Traced, Tracer, Value

_SAME = "exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "tanh"
_RENAMED = {
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    "eq": "equal",
    "stop_gradient": "detach",
}

_POINTWISE: dict[str, Callable[..., Node]] = {
    **{
        name: functools.partial(apply, op)
        for name, op in ({op: op for op in _SAME} | _RENAMED).items()
    },
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")
    },
    "add_any": operator.add,
    "div": operator.truediv,
    "ne": functions.unequal,
    "and": operator.mul,
    "or": functools.partial(apply, "maximum"),
    "not": lambda x: 1 - x,
    "abs": lambda x: select(x >= 0, x, -x),
    "sign": lambda x: select(apply("equal", x, x), functions.sign(x), x.apply("detach")),
    "square": lambda x: x * x,
    "rsqrt": functions.rsqrt,
    "pow": functions.power,
    "clamp": lambda low, x, high: select(x >= high, high, select(x <= low, low, x)),
    "select_n": lambda which, otherwise, chosen: select(which, chosen, otherwise),
}
_ON_TRUTHS = "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "select_n", "stop_gradient"

# JAX's functions that have a rule of their own for the derivative: one function for each result.
_OWN_RULES: dict[str, list[Callable[..., Node]]] = {
    "relu": [functions.relu],
    "relu6": [functions.relu6],
    "logaddexp": [functions.log_add_exp],
    "_logaddexp": [functions.log_add_exp],
    "_soft_sign_and_scale": [
        lambda x: x / (functions.absolute(x) + 1),
        lambda x: 1 / (functions.absolute(x) + 1),
    ],
}


def _with_axes(array: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    """What broadcast_in_dim does before it repeats anything."""
    sizes = dict(zip(axes, array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in range(len(shape))])


def _slice(x: Traced, p: Any) -> Traced:
    return x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ]


_MOVES: dict[str, Callable[[Traced, Any], Any]] = {
    "copy": lambda x, p: x,
    "name": lambda x, p: x,
    "reshape": lambda x, p: (x.transpose(p["dimensions"]) if p["dimensions"] else x).reshape(
        p["new_sizes"]
    ),
    "squeeze": lambda x, p: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda x, p: x.transpose(p["permutation"]),
    "rev": lambda x, p: np.flip(x, tuple(p["dimensions"])),
    "tile": lambda x, p: np.tile(x, p["reps"]),
    "slice": _slice,
    "split": lambda x, p: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda x, p: [
        np.moveaxis(x, p["axis"], 0)[i, ...] for i in range(x.shape[p["axis"]])
    ],
    "broadcast_in_dim": lambda x, p: np.broadcast_to(
        _with_axes(x, p["shape"], p["broadcast_dimensions"]), p["shape"]
    ),
}
_JOINS: dict[str, Callable[[list[Traced], Any], Traced]] = {
    "concatenate": lambda arrays, p: np.concatenate(arrays, p["dimension"]),
    "stack": lambda arrays, p: np.stack(arrays, p["axis"]),
}


class Known(NamedTuple):
    """An array that no step changes, without the repeats that broadcasting would give it."""

    array: Any
    shape: tuple[int, ...]

    @property
    def whole(self) -> Any:
        return (
            self.array
            if np.shape(self.array) == self.shape
            else jax.numpy.broadcast_to(self.array, self.shape)
        )


class Evaluator:
    """What no step changes, JAX computes. `fixed` holds the arrays that the rest reads."""

    def __init__(self, tracer: Tracer, dtype: np.dtype[Any]) -> None:
        self.tracer, self.dtype = tracer, dtype
        self.fixed: list[Any] = []

    def run(self, jaxpr: Jaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {
            var: Known(c, np.shape(c)) for var, c in zip(jaxpr.constvars, constants, strict=True)
        }

        def read(atom: Any) -> Any:
            return (
                Known(atom.val, np.shape(atom.val)) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            results = self._results(equation, [read(atom) for atom in equation.invars])
            values |= zip(
                equation.outvars, results if isinstance(results, list) else [results], strict=True
            )
        return [read(atom) for atom in jaxpr.outvars]

    def value(self, given: Any, whole: bool = False) -> Value:
        if not isinstance(given, Known):
            return given  # type: ignore[no-any-return]
        array = given.whole if whole else given.array
        if not whole and _is_number(array):
            return float(np.asarray(array).item())
        if not any(array is other for other in self.fixed):
            self.fixed.append(array)
        return Fixed(
            next(i for i, other in enumerate(self.fixed) if other is array), np.shape(array)
        )

    def _results(self, equation: Any, arguments: list[Any]) -> Any:
        name, params = equation.primitive.name, equation.params
        if equation.effects:
            raise Unsupported(f"has a side effect ({name})")
        is_fixed = all(isinstance(argument, Known) for argument in arguments)
        if name in ("jit", "closed_call", "core_call", "checkpoint", "remat2"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            return self.run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), arguments)
        if is_fixed:
            return self._computed(equation, arguments)

        result = equation.outvars[0].aval
        if result.dtype != self.dtype and not _is_exact(
            name, result.dtype, equation.invars[0].aval.dtype
        ):
            raise Unsupported(f"computes in {result.dtype} as well as {self.dtype} ({name})")
        return self._traced(name, params, arguments, result)

    def _computed(self, equation: Any, arguments: list[Known]) -> list[Known]:
        primitive, params = equation.primitive, equation.params
        shapes = [variable.aval.shape for variable in equation.outvars]
        first: Any = arguments[0].array if arguments else None
        if primitive.name == "broadcast_in_dim":
            axes = params["broadcast_dimensions"]
            results = [_with_axes(first, shapes[0], axes) if np.ndim(first) else first]
        elif primitive.name == "convert_element_type" and _is_number(first):
            results = [np.asarray(first).astype(params["new_dtype"])]
        else:
            whole = (argument.whole for argument in arguments)
            found = primitive.bind(*whole, **primitive.get_bind_params(params))
            results = found if primitive.multiple_results else [found]
        return [Known(*pair) for pair in zip(results, shapes, strict=True)]

    def _traced(self, name: str, params: Any, arguments: list[Any], result: Any) -> Any:
        tracer, x = self.tracer, arguments[0]
        if name == "custom_jvp_call":
            rules, values = _own_rule(params["call_jaxpr"]), list(map(self.value, arguments))
            return [tracer.pointwise(rule, *values, shape=result.shape) for rule in rules]
        function = _POINTWISE.get(name)
        if name == "integer_pow":
            function = lambda x: functions.power(x, graph.number(params["y"], 1))  # noqa: E731
        elif name == "convert_element_type":
            function = functions.truth if result.dtype == bool else lambda x: x
        if function and (name != "select_n" or len(arguments) == 3):
            return tracer.pointwise(function, *map(self.value, arguments), shape=result.shape)
        if name in _MOVES:
            moved = _MOVES[name](x, params)
            return moved if isinstance(moved, list) else np.asarray(moved)
        if name in _JOINS:
            return _JOINS[name](
                tracer.alike(list(map(self.value, arguments)), [a.shape for a in arguments]), params
            )
        if name == "reduce_sum":
            axes = tuple(params["axes"])
            return tracer.along(graph.row_sum, x, axes, reduces=True).squeeze(axes)
        if name == "dot_general":
            return self._dot(*arguments, *params["dimension_numbers"])
        if name.startswith("custom_"):
            raise Unsupported("has a gradient rule of its own")
        raise Unsupported(f"uses an operation that we lack ({name})")

    def _dot(self, a: Any, b: Any, summed: Any, heads: Any) -> Traced:
        left = list(range(len(a.shape)))
        shared = dict(zip((*summed[1], *heads[1]), (*summed[0], *heads[0]), strict=True))
        right = [shared.get(axis, len(left) + axis) for axis in range(len(b.shape))]
        free = [label for label in left + right if label not in shared.values()]
        return self.tracer.contract(
            self.value(a, True), left, self.value(b, True), right, [*heads[0], *free]
        )


def _is_exact(name: str, dtype: Any, of_operand: Any) -> bool:
    """Whether floats can stand for these truths, or the small integers that are made of them."""
    if dtype == np.bool_:
        return name in (*_ON_TRUTHS, *_MOVES, *_JOINS, "convert_element_type")
    if dtype not in (np.int32, np.int64):
        return False
    if name == "convert_element_type":
        return np.dtype(of_operand).kind in "bi"
    return name in ("add", "sub", "mul", "neg", "select_n", *_MOVES, *_JOINS)


def _is_number(array: Any) -> bool:
    return not isinstance(array, jax.Array) and np.size(array) == 1


def _own_rule(called: Any) -> list[Callable[..., Node]]:
    source = called.debug_info
    is_jax = Path(source.func_filename or "").is_relative_to(Path(jax.__file__).parent)
    if not is_jax:
        raise Unsupported("has a gradient rule of its own")
    if source.func_name not in _OWN_RULES:
        raise Unsupported(f"uses an operation that we lack ({source.func_name.lstrip('_')})")
    return _OWN_RULES[source.func_name]
