"""Sweeps as PyTorch's functions: differentiable in both modes, any number of times, and mappable.

A derivative of either function is made of the same two, on the sweep with tangents.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call, NativeLayer
from .._scan.listing import Listing
from .._scan.sweep import Operands, Sweep, summed_by_name
from . import _private
from ._backend import Backend, backend_of, dense, rows
from ._gradients import in_memory, primal_of
from ._layer import Optionals, Tensors, converted
from ._vmap import mapped

type Names = tuple[str, ...]
# Tensors of a call. They are arguments, so that torch.func sees them.
_PADDING = "lengths", "mask", "reset", "batch_sizes", "order", "seed_offset"


@dataclasses.dataclass(frozen=True)
class _Use:
    """The functions take the padding's tensors and the sweep's operands, in this order."""

    sweep: Sweep
    wanted: Names = ()

    @property
    def names(self) -> Names:
        return *_PADDING, *self.sweep.step.names

    def named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, tensors, strict=False))

    @property
    def result_names(self) -> Names:
        """The operands that y and the final states are shaped like."""
        return "x", *self.sweep.state_names

    def rows(self, tensors: Sequence[Any], names: Names) -> list[int | None]:
        """A row's masks follow from its number, and packed rows have no axis."""
        given = self.named(tensors)
        is_fixed = given["seed_offset"] is not None or given["batch_sizes"] is not None
        return [None if is_fixed else self.sweep.row_axes.get(name) for name in names]

    def native(self, x: Tensor) -> tuple[NativeLayer, Listing, Backend]:
        return _native(self, x.dtype, x.device)

    def call(self, backend: Backend, operands: Operands) -> Call:
        padding = {name: operands[name] for name in _PADDING}
        return converted(backend, Call(**padding, keep_tape=bool(self.wanted)))


@functools.lru_cache(maxsize=256)
def _native(
    use: _Use, dtype: torch.dtype, device: torch.device
) -> tuple[NativeLayer, Listing, Backend]:
    listing, backend = use.sweep.listing(use.wanted), backend_of(device)
    options = use.sweep.options(listing, str(dtype).removeprefix("torch."))
    return backend.extension.Layer(**options), listing, backend


def run(sweep: Sweep, operands: Operands, call: Call) -> Tensors:
    """y and the final states."""
    given = {name: getattr(call, name) for name in _PADDING} | dict(operands)
    return _forward(sweep, given)[0]


def _forward(
    sweep: Sweep, operands: Operands, wanted: Names = ()
) -> tuple[Tensors, Tensor | None, Names]:
    """The results, and a tape for the gradients of what is wanted or needs one."""
    if _private.in_torch_func():  # its transforms cannot see into a tape
        wanted = ()
    elif torch.is_grad_enabled():
        wanted = tuple(n for n in sweep.step.names if n in wanted or operands[n].requires_grad)
    use = _Use(sweep, wanted)
    *results, tape = _applied(_Forward, use, *map(operands.get, use.names))
    return results, tape, wanted


def _pull(
    sweep: Sweep,
    operands: Operands,
    gradients: Optionals,
    wanted: Names,
    tape: Tensor | None = None,
) -> dict[str, Tensor]:
    """The gradients of the wanted operands. A tape must be for just those."""
    use = _Use(sweep, wanted)

    def pull(*gradients: Tensor | None) -> Tensors:
        return _applied(_Backward, use, *map(operands.get, use.names), tape, *gradients)

    return dict(zip(wanted, _private.unbatched(pull, gradients), strict=True))


def _applied(function: type[torch.autograd.Function], *arguments: object) -> tuple[Any, ...]:
    apply: Any = function.apply if _private.in_torch_func() else _private.quick_apply(function)
    return tuple(apply(*arguments))


def _run_forward(use: _Use, operands: Operands) -> tuple[Tensor | None, ...]:
    native, listing, backend = use.native(operands["x"])
    params, states = (
        dense([operands[n] for n in names]) for names in (listing.params, use.sweep.state_names)
    )
    with backend.running("fastrnn::scan"):
        y, final, tape = native.forward(
            params, rows(operands["x"]), states, use.call(backend, operands), backend
        )
    return y, *(final if len(states) > 1 else [final]), tape


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(use: _Use, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return _run_forward(use, use.named(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save(ctx, *inputs, output[-1])

    @staticmethod
    @_private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        use, (operands, (tape,)) = ctx.use, _saved(ctx)
        wanted = use.wanted or _needed(ctx)
        found = _pull(use.sweep, operands, gradients[:-1], wanted, tape)
        # Zeros in the place of None would let an optimiser decay what the loop leaves alone. A row
        # with no live step hands its first state straight on.
        used = tuple(gradient is not None for gradient in gradients[:-1])
        reached = use.sweep.step.reached(used)
        if any(operands[name] is not None for name in ("lengths", "mask")):
            reached |= set(itertools.compress(use.sweep.state_names, used[1:]))
        return None, *(found.get(name) if name in reached else None for name in use.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        use, (operands, _rest) = ctx.use, _saved(ctx)

        def push(*tangents: Tensor | None) -> Tensors:
            both, joined = use.sweep.with_tangents(torch, operands, _given(use.named(tangents)))
            return [t.contiguous() for t in use.sweep.halves(_forward(both, joined)[0])[1]]

        with _private.forward_grad_enabled(True):
            operands = _primals(operands)
            return *_private.unbatched(push, tangents), None

    @staticmethod
    def vmap(info: Any, axes: Any, use: _Use, *tensors: Any) -> tuple[Any, Any]:
        def forward(*tensors: Any) -> Tensors:
            return _forward(use.sweep, use.named(tensors))[0]

        own, theirs = use.rows(tensors, use.names), use.rows(tensors, use.result_names)
        results, result_axes = mapped(forward, tensors, axes[1:], own, theirs)
        return (*results, None), (*result_axes, None)


class _Backward(torch.autograd.Function):
    """After the operands it takes a tape or None, and the gradients of the results."""

    @staticmethod
    def forward(use: _Use, *tensors: Any) -> tuple[Tensor, ...]:
        operands, (tape, *gradients) = use.named(tensors), tensors[len(use.names) :]
        x, (dy, *dstates) = operands["x"], in_memory(gradients)
        native, listing, backend = use.native(x)
        tape = _run_forward(use, operands)[-1] if tape is None else tape
        skipped = tuple(
            name
            for name, summed in zip(native.param_shapes(), listing.summed, strict=True)
            if not summed
        )
        upstream = dy if dy is None else rows(dy), None, dense(dstates), use.call(backend, operands)
        params = dense([operands[name] for name in listing.params])
        flags = "x" in use.wanted, any(n in use.wanted for n in use.sweep.state_names), skipped
        with backend.running("fastrnn::scan_backward"):
            sums, dx, dstate = native.backward(params, tape, x.shape, *upstream, *flags, backend)
        found = summed_by_name(listing, list(sums.values())) | {"x": dx}
        found |= zip(use.sweep.state_names, dstate if len(dstates) > 1 else [dstate], strict=True)
        return tuple(
            found[name] if name in found else torch.zeros_like(operands[name])
            for name in use.wanted
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        tape_at = 1 + len(inputs[0].names)
        _save(ctx, *inputs[:tape_at], *inputs[tape_at + 1 :])

    @staticmethod
    @_private.hidden_from_dynamo
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        """The Hessian is symmetric, so these gradients serve as the operands' tangents."""
        use, (operands, gradients) = ctx.use, _saved(ctx)
        needed, upstream_needed = _needed(ctx), ctx.needs_input_grad[2 + len(use.names) :]

        def second(*directions: Tensor | None) -> Optionals:
            tangents = _given(dict(zip(use.wanted, directions, strict=True)))
            sweep, joined = use.sweep.with_tangents(torch, operands, tangents)
            results, tape, wanted = _forward(sweep, joined, needed)
            found = _curvature(
                use.sweep, sweep, joined, [None] * len(gradients), gradients, wanted or needed, tape
            )
            pairs = zip(use.sweep.halves(results)[1], upstream_needed, strict=True)
            return (
                *(found[n] if n in needed else None for n in use.names),
                None,
                *(t if need else None for t, need in pairs),
            )

        return None, *_private.unbatched(second, directions)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        use, (operands, gradients) = ctx.use, _saved(ctx)

        def push(*tangents: Tensor | None) -> Tensors:
            sweep, joined = use.sweep.with_tangents(torch, operands, _given(use.named(tangents)))
            upstream = tangents[len(use.names) + 1 :]
            found = _curvature(use.sweep, sweep, joined, upstream, gradients, use.wanted)
            return [found[name].contiguous() for name in use.wanted]

        with _private.forward_grad_enabled(True):
            operands = _primals(operands)
            gradients = list(_primals(dict(enumerate(gradients))).values())
            return tuple(_private.unbatched(push, tangents))

    @staticmethod
    def vmap(info: Any, axes: Any, use: _Use, *tensors: Any) -> tuple[Any, Any]:
        count = len(use.names)

        def pull(*tensors: Any) -> Tensors:
            found = _pull(use.sweep, use.named(tensors), tensors[count + 1 :], use.wanted)
            return list(found.values())

        own = use.rows(tensors, (*use.names, "tape", *use.result_names))
        return mapped(pull, tensors, axes[1:], own, use.rows(tensors, use.wanted))


def _curvature(
    plain: Sweep,
    sweep: Sweep,
    operands: Operands,
    of_results: Optionals,
    of_tangents: Optionals,
    wanted: Names,
    tape: Tensor | None = None,
) -> dict[str, Tensor]:
    """`_pull` of a sweep with tangents, cut down to the plain one's operands."""
    pair, dy = (of_results[0], of_tangents[0]), None
    if known := [part for part in pair if part is not None]:
        dy = torch.cat([torch.zeros_like(known[0]) if part is None else part for part in pair], -1)
    upstream = [dy, *of_results[1:], *of_tangents[1:]]
    found = _pull(sweep, operands, upstream, wanted, tape) if wanted else {}
    if "x" in found:
        found["x"] = found["x"][..., : plain.step.x.width]
    return found


def _primals[K](tensors: dict[K, Any]) -> dict[K, Any]:
    """PyTorch turns forward mode off around `jvp`, which would hide the rule from an outer one.

    With it on again, this level's own tangents must go.
    """
    return {k: t if t is None else primal_of(t) for k, t in tensors.items()}


def _given(tangents: dict[str, Tensor | None]) -> dict[str, Tensor]:
    pairs = zip(tangents, in_memory(list(tangents.values())), strict=True)
    return {name: tangent for name, tangent in pairs if tangent is not None}


def _save(ctx: Any, use: _Use, *tensors: Tensor | None) -> None:
    # A hook on saved tensors that rounded the padding's would change the steps.
    count, ctx.use = len(_PADDING), use
    ctx.padding = [tensor if tensor is None else tensor.clone() for tensor in tensors[:count]]
    floats = [_private.savable(tensor) for tensor in tensors[count:]]
    ctx.save_for_backward(*floats)
    ctx.save_for_forward(*floats)
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple[dict[str, Any], Optionals]:
    """The operands, and what follows them."""
    tensors = [*ctx.padding, *ctx.saved_tensors]
    return ctx.use.named(tensors), tensors[len(ctx.use.names) :]


def _needed(ctx: Any) -> Names:
    return tuple(name for name, need in ctx.use.named(ctx.needs_input_grad[1:]).items() if need)
