"""`jax.lax.scan`, on the kernels where its step allows."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core.primitives import convert_element_type_p

from .._scan.graph import Unsupported
from .._scan.report import Report
from .._scan.sweep import Sweep
from .._scan.tracer import Tracer
from . import _xla
from ._operations import Evaluator, Known
from ._sweeps import Scanned


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`jax.lax.scan`, fused.

    >>> carry, ys = fastrnn.jax.scan(lambda h, x: (jnp.tanh(x @ w + h @ u),) * 2, h, xs)

    A step that cannot be fused is left to `jax.lax.scan`, with a warning that says why or, with
    `strict`, an error.
    """
    plain = functools.partial(jax.lax.scan, f, length=length, reverse=reverse, unroll=unroll)
    # This raises JAX's own errors, and gives the carry the types that it has there.
    types = jax.eval_shape(plain, init, xs)
    steps = len(leaves[0]) if (leaves := jax.tree.leaves(xs)) else length
    report = Report("jax", "scan", f)
    if not steps:
        return plain(init, xs)
    try:
        results = _fused(f, init, xs, steps, reverse, types)
    except Unsupported as reason:
        warnings.warn(f"{report.refused(reason, strict)}. It runs in jax.lax.scan.", stacklevel=2)
        return plain(init, xs)
    report.fused()
    return results


def _fused(
    step: Callable[..., Any], carry: Any, xs: Any, steps: int, reverse: bool, types: Any
) -> tuple[Any, Any]:
    finals, outputs = map(jax.tree.leaves, types)
    if jax.default_backend() != "cpu" or _xla.refusal():
        raise Unsupported("runs where our kernels cannot")
    if not finals:
        raise Unsupported("carries nothing")
    dtype = finals[0].dtype
    given = [jnp.asarray(x) for x in jax.tree.leaves(xs)]
    others = {each.dtype for each in finals} | {
        each.dtype for each in outputs + given if each.dtype != bool
    }
    if others not in ({jnp.dtype("float32")}, {jnp.dtype("float64")}):
        raise Unsupported("has values that are not all float32 or all float64")
    if any(jax.export.is_symbolic_dim(size) for each in finals + given for size in each.shape):
        raise Unsupported("has a symbolic shape")

    states = [jnp.asarray(state, dtype) for state in jax.tree.leaves(carry)]
    one = jax.tree.unflatten(jax.tree.structure(xs), [x[0] for x in given])
    traced = jax.make_jaxpr(step)(jax.tree.unflatten(jax.tree.structure(carry), states), one)
    # The kernels need an input.
    inputs = given or [jnp.zeros((steps, *states[0].shape[:1]))]
    tracer = Tracer([x.shape[1:] for x in inputs], [state.shape for state in states])
    evaluator = Evaluator(tracer, dtype)
    results = evaluator.run(
        traced.jaxpr, traced.consts, tracer.states + tracer.inputs[: len(given)]
    )
    following, given_out = results[: len(states)], results[len(states) :]
    changing = [(y, y.shape) for y in given_out if not isinstance(y, Known)]
    cell = tracer.finish(changing, list(map(evaluator.value, following)))

    fixed = [jnp.asarray(array, dtype) for array in evaluator.fixed]
    operands = cell.operands(jnp, [x.astype(dtype) for x in inputs], states, fixed.__getitem__)
    y, *final = Scanned(Sweep(cell.step, reverse=reverse))(operands)
    edges = itertools.pairwise(itertools.accumulate(cell.output_widths, initial=0))
    parts = (y[..., start:end] for start, end in edges)
    ys = [
        jnp.broadcast_to(y.whole, (steps, *y.shape)) if isinstance(y, Known) else next(parts)
        for y in given_out
    ]
    return jax.tree.unflatten(jax.tree.structure(types), map(_as, final + ys, finals + outputs))  # type: ignore[no-any-return]


def _as(array: jax.Array, like: Any) -> Any:
    """With its weak type too, which decides what later arithmetic gives."""
    types = {"new_dtype": like.dtype, "weak_type": like.weak_type, "sharding": None}
    return convert_element_type_p.bind(array.reshape(like.shape), **types)
