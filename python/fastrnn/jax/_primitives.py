"""Four primitives that make any kernel a JAX function.

`forward` computes the outputs. Its JVP rule runs it again so that it also saves something, such as
a tape, and leaves the derivative to `tangent`, which is linear. Transposing that gives `backward`,
whose own derivative is `curvature`.

Each takes the kernel's inputs first. `tangent` and `backward` then take what was saved, and last
the tangents of the `wanted` inputs, or the cotangents of the outputs that have one. A lowering uses
only the operands that it needs, so XLA frees the others.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from . import _xla

type Inputs = Mapping[str, Array]
type Names = tuple[str, ...]
type Plain = Callable[[Inputs], Sequence[Array]]


class Kernel(Protocol):
    """It is hashable. An input that is absent has no entry."""

    @property
    def plain(self) -> Plain | None:
        """The outputs in ordinary JAX. If given, it takes over where the kernel cannot run."""

    def jvp(self, inputs: Inputs, tangents: Inputs) -> tuple[Sequence[Array], Sequence[Array]]:
        """The outputs and their tangents, by functions that JAX can differentiate again."""

    def forward(self, inputs: Inputs, wanted: Names) -> tuple[list[Array], list[Array]]:
        """The outputs, and what `backward` needs for the gradients of the `wanted` inputs."""

    def backward(
        self, inputs: Inputs, saved: list[Array], cotangents: list[Array | None], wanted: Names
    ) -> Inputs: ...

    def row_axes(self) -> tuple[Mapping[str, int], Sequence[int]]:
        """The batch axis of the inputs that have one, and of each output. Or none at all."""

    def with_nan_rows(self, run: Plain, inputs: Inputs) -> Sequence[Array]:
        """`run(inputs)`, but a value that it would refuse gives NaN in its row."""


class Use(NamedTuple):
    """The primitives' one parameter."""

    kernel: Kernel
    names: Names  # of the inputs
    outputs: int
    wanted: Names = ()
    seen: tuple[bool, ...] = ()  # which outputs have a cotangent
    moving: tuple[int, ...] = ()  # for `curvature`: the operands of `backward` that have a tangent

    def __repr__(self) -> str:
        return repr(self.kernel)

    def inputs(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, operands, strict=False))

    def split(self, operands: Sequence[Any]) -> tuple[dict[str, Any], list[Any], list[Any]]:
        """The inputs, what was saved, and the tangents or cotangents."""
        end = len(operands) - (sum(self.seen) if self.seen else len(self.wanted))
        return self.inputs(operands), list(operands[len(self.names) : end]), list(operands[end:])

    def plain(self, lacking: str) -> Plain:
        if self.kernel.plain is None:
            raise NotImplementedError(f"fastrnn.jax does not support {lacking}")
        return self.kernel.plain


def run(kernel: Kernel, inputs: Inputs) -> list[Array]:
    if refusal := _xla.refusal():
        raise RuntimeError(refusal)
    for name, array in inputs.items():
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise NotImplementedError(
                f"fastrnn.jax does not support symbolic shapes, and {name} has {array.shape}"
            )
    # Now, since under vmap a wrong shape would first meet the batching rule.
    outputs, _ = _result_types(kernel, tuple(inputs), _types(inputs.values()), ())
    use = Use(kernel, tuple(inputs), len(outputs))

    def bind(inputs: Inputs) -> list[Array]:
        return list(forward_p.bind(*_alike([inputs[name] for name in use.names]), use=use))

    # In a shard_map a call cannot raise, and a refusal would cost the device all its rows.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return list(kernel.with_nan_rows(bind, inputs))
    return bind(inputs)


def _alike(arrays: list[Array]) -> list[Array]:
    """Whole on each device or, in a shard_map, all varying over the same axes.

    The transposes of these casts then sum the gradients of what the devices share.
    """
    axes = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))

    def cast(array: Array) -> Array:
        lacking = tuple(axes - jax.typeof(array).manual_axis_type.varying)
        return jax.lax.pcast(array, lacking, to="varying") if lacking else array

    return [cast(_whole(array)) for array in arrays]


def _whole(array: Array) -> Array:
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))  # type: ignore[no-any-return]


def _types(arrays: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def _result_types(kernel: Kernel, names: Names, types: Sequence[Any], wanted: Names) -> Any:
    return _traced_forward.eval_shape(kernel, dict(zip(names, types, strict=True)), wanted)


@functools.partial(jax.jit, static_argnums=(0, 2))  # for its cache of traces
def _traced_forward(kernel: Kernel, inputs: Inputs, wanted: Names) -> Any:
    return kernel.forward(inputs, wanted)


# What each primitive returns, on the kernel and in plain JAX.


def _forward(use: Use, *operands: Array) -> list[Array]:
    outputs, saved = use.kernel.forward(use.inputs(operands), use.wanted)
    return outputs + saved


def _backward(use: Use, *operands: Array) -> list[Array]:
    inputs, saved, given = use.split(operands)
    cotangents = [given.pop(0) if seen else None for seen in use.seen]
    grads = use.kernel.backward(inputs, saved, cotangents, use.wanted)
    return [grads[name] for name in use.wanted]


def _tangent(use: Use, *operands: Array) -> list[Array]:
    inputs, _, tangents = use.split(operands)
    return list(use.kernel.jvp(inputs, dict(zip(use.wanted, tangents, strict=True)))[1])


def _curvature(use: Use, *operands: Array) -> list[Array]:
    """It takes the operands of `backward`, and then the tangents of the `moving` ones."""
    count = len(operands) - len(use.moving)
    inputs, _, given = use.split(operands[:count])
    moved = dict(zip(use.moving, operands[count:], strict=True))
    tangents = {name: moved[i] for i, name in enumerate(use.names) if i in moved}
    upstream = [moved.get(i) for i in range(count - len(given), count)]
    return _second(use, inputs, tangents, use.wanted, upstream, given)[0]


def _second(
    use: Use, inputs: Inputs, tangents: Inputs, wanted: Names, *upstream: Sequence[Array | None]
) -> tuple[list[Array], list[Array]]:
    """The gradients of `jvp` from cotangents of the seen outputs and tangents, and the tangents."""

    def seen(*some: Array) -> list[list[Array]]:
        results = use.kernel.jvp({**inputs, **dict(zip(wanted, some, strict=True))}, tangents)
        return [list(itertools.compress(arrays, use.seen)) for arrays in results]

    results, pull_back = jax.vjp(seen, *(inputs[name] for name in wanted))
    cotangents = [
        [jnp.zeros_like(y) if dy is None else dy for y, dy in zip(*pair, strict=True)]
        for pair in zip(results, upstream, strict=True)
    ]
    return list(pull_back(cotangents)), results[1]


def _plain_forward(plain: Plain, use: Use, *operands: Array) -> list[Array]:
    _, saved = _result_types(use.kernel, use.names, _types(operands), use.wanted)
    return [*plain(use.inputs(operands)), *(jnp.zeros(each.shape, each.dtype) for each in saved)]


def jvp_of(
    function: Plain, inputs: Inputs, tangents: Inputs
) -> tuple[Sequence[Array], Sequence[Array]]:
    of_some, some = _as_function_of(function, dict(inputs), list(tangents))
    return jax.jvp(of_some, some, list(tangents.values()))


def _plain_backward(plain: Plain, use: Use, *operands: Array) -> list[Array]:
    inputs, _, given = use.split(operands)
    function, primals = _as_function_of(plain, inputs, use.wanted)
    outputs, pull_back = jax.vjp(function, *primals)
    pairs = zip(outputs, use.seen, strict=True)
    return list(pull_back([given.pop(0) if seen else jnp.zeros_like(y) for y, seen in pairs]))


def _as_function_of(
    function: Callable[[Any], Sequence[Array]], arguments: dict[Any, Array], keys: Sequence[Any]
) -> tuple[Callable[..., list[Array]], list[Array]]:
    def of_some(*some: Array) -> list[Array]:
        return list(function(arguments | dict(zip(keys, some, strict=True))))

    return of_some, [arguments[key] for key in keys]


# The rules.


def _abstract(primitive: Primitive, *avals: Any, use: Use) -> list[Any]:
    inputs = use.inputs(avals)
    if primitive in (backward_p, curvature_p):
        return [inputs[name].update(weak_type=False) for name in use.wanted]
    outputs, saved = _result_types(use.kernel, use.names, _types(inputs.values()), use.wanted)
    whole = avals[0].sharding.update(spec=jax.P())
    return [
        avals[0].update(shape=each.shape, dtype=each.dtype, weak_type=False, sharding=whole)
        for each in (outputs + saved if primitive is forward_p else outputs)
    ]


def _forward_jvp(primals: Any, tangents: Any, *, use: Use) -> tuple[list[Any], list[Any]]:
    moving = {name: t for name, t in use.inputs(tangents).items() if type(t) is not ad.Zero}
    saving = use._replace(wanted=tuple(moving))
    results = forward_p.bind(*primals, use=saving)
    outputs, saved = results[: use.outputs], results[use.outputs :]
    derivatives = tangent_p.bind(*primals, *saved, *moving.values(), use=saving)
    # In a second derivative, `backward` accounts for how what was saved moves with the inputs.
    kept = forward_p.bind(*primals, use=use)[use.outputs :] if use.wanted else []
    still = [ad.Zero(jax.typeof(array).to_tangent_aval()) for array in kept]
    return [*outputs, *kept], [*derivatives, *still]


def _composed_jvp(function: Any, primals: Any, tangents: Any, *, use: Use) -> Any:
    """For a primitive that is a function of the others."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    of_some, some = _as_function_of(
        lambda operands: function(use, *operands.values()), dict(enumerate(primals)), moving
    )
    return jax.jvp(of_some, some, [tangents[i] for i in moving])


def _backward_jvp(primals: Any, tangents: Any, *, use: Use) -> Any:
    moving = tuple(i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
    moved = (tangents[i] for i in moving)
    derivatives = curvature_p.bind(*primals, *moved, use=use._replace(moving=moving))
    return backward_p.bind(*primals, use=use), derivatives


def _transpose_curvature(cotangents: Any, *operands: Any, use: Use) -> list[Array | None]:
    """The Hessian is symmetric, so the cotangents serve as the inputs' tangents."""
    count = len(operands) - len(use.moving)
    inputs, _, given = use.split(operands[:count])
    tangents = {n: t for n, t in zip(use.wanted, cotangents, strict=True) if type(t) is not ad.Zero}
    indices = [i for i in use.moving if i < len(use.names)]
    names = tuple(use.names[i] for i in indices)
    grads, derivatives = _second(use, inputs, tangents, names, [None] * len(given), given)
    found = dict(zip(indices, grads, strict=True)) | dict(
        enumerate(derivatives, count - len(given))
    )
    pairs = zip(use.moving, operands[count:], strict=True)
    return [None] * count + [found.get(i) if ad.is_undefined_primal(t) else None for i, t in pairs]


def _transpose(cotangents: Any, *operands: Any, use: Use) -> list[Array | None]:
    inputs, saved, tangents = use.split(operands)
    seen = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(seen):
        return [None] * len(operands)
    given = (cotangent for cotangent in cotangents if type(cotangent) is not ad.Zero)
    grads = backward_p.bind(*inputs.values(), *saved, *given, use=use._replace(seen=seen))
    pairs = zip(grads, tangents, strict=True)
    linear = [grad if ad.is_undefined_primal(tangent) else None for grad, tangent in pairs]
    return [None] * (len(inputs) + len(saved)) + linear


def _batch(primitive: Primitive, operands: Any, axes: Any, *, use: Use) -> tuple[Any, Any]:
    # `run` does not see whether the mapped axis is sharded.
    operands = [_whole(operand) for operand in operands]
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    rows, output_axes = use.kernel.row_axes()
    # Each example's parameter gradients need a tape of their own. One seed means equal masks.
    if not use.wanted and "seed" not in use.names and all(use.names[i] in rows for i in mapped):
        return _as_more_rows(operands, mapped, use), output_axes

    def one(slices: dict[int, Array]) -> Any:
        return primitive.bind(*(dict(enumerate(operands)) | slices).values(), use=use)

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


def _as_more_rows(operands: Sequence[Array], mapped: dict[int, Array], use: Use) -> list[Array]:
    rows, output_axes = use.kernel.row_axes()
    count, inputs = len(next(iter(mapped.values()))), use.inputs(operands)
    for i, name in enumerate(use.names):
        if (axis := rows.get(name)) is not None:
            each = mapped[i] if i in mapped else jax.lax.broadcast(operands[i], [count])
            batch = each.shape[1 + axis]
            inputs[name] = jax.lax.collapse(jnp.moveaxis(each, 0, axis), axis, axis + 2)
    return [
        y.reshape(*y.shape[:axis], count, batch, *y.shape[axis + 1 :])
        for y, axis in zip(forward_p.bind(*inputs.values(), use=use), output_axes, strict=True)
    ]


def _prune(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `checkpoint`, the first pass then writes no tape."""
    equation = others[-1]  # JAX 0.12 passes the live inputs before it, and 0.11 does not
    use = equation.params["use"]
    if not any(used[use.outputs :]):
        outputs, use = equation.outvars[: use.outputs], use._replace(wanted=())
        equation = equation.replace(outvars=outputs, params={"use": use})
    return [any(used)] * len(equation.invars), equation if any(used) else None


def _lower(on_kernel: Any, plainly: Any, context: Any, *operands: Any, use: Use) -> Any:
    module = context.module_context
    platforms = tuple(context.platforms or module.platforms)
    function = on_kernel
    if plainly and platforms != ("cpu",):
        others = " or ".join(name for name in platforms if name != "cpu")
        function = functools.partial(plainly, use.plain(f"the platform {others}"))
    elif plainly and module.lowering_parameters.for_export:
        function = functools.partial(plainly, use.plain("jax.export or jax2tf"))
    return mlir.lower_fun(functools.partial(function, use))(context, *operands)


def _primitive(name: str, on_kernel: Any, plainly: Any = None) -> Primitive:
    """Without `plainly`, it is a function of the others."""
    primitive = Primitive(f"fastrnn_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(functools.partial(_abstract, primitive))
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    ad.primitive_jvps[primitive] = functools.partial(_composed_jvp, on_kernel)
    mlir.register_lowering(primitive, functools.partial(_lower, on_kernel, plainly))
    return primitive


forward_p = _primitive("forward", _forward, _plain_forward)
backward_p = _primitive("backward", _backward, _plain_backward)
tangent_p = _primitive("tangent", _tangent)
curvature_p = _primitive("curvature", _curvature)
ad.primitive_jvps |= {forward_p: _forward_jvp, backward_p: _backward_jvp}
ad.primitive_transposes |= {tangent_p: _transpose, curvature_p: _transpose_curvature}
partial_eval.dce_rules[forward_p] = _prune
