"""The PyTorch back end: a sweep is an autograd function on the tensors' own memory."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .. import _usage
from ..torch import _private
from ..torch._backend import CPU
from ._sweep import Sweep

is_compiling = torch.compiler.is_compiling


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def count_once(what: str, reason: str) -> None:
    """Dynamo runs this as it traces, and leaves it out of the graph."""
    _usage.count(what, reason)


def refusal(x: Any) -> str | None:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
        return "its input is not a plain, dense tensor"
    if x.device.type != "cpu":
        return f"it runs on the device {x.device.type}"
    if _private.is_tracing() or _private.in_dispatch_mode():
        return "torch.jit or a dispatch mode is tracing it"
    if _private.in_torch_func() or _private.in_forward_mode():
        return "it runs under torch.func or forward-mode differentiation"
    return None


def run(sweep: Sweep, inputs: dict[str, Tensor], training: bool) -> list[Tensor]:
    # Keras overwrites a stateful layer's states before the backward pass.
    inputs = inputs | {name: inputs[name].clone() for name in sweep.native.state_widths()}
    keep_tape = torch.is_grad_enabled() and any(t.requires_grad for t in inputs.values())
    dense = (tensor.contiguous() for tensor in inputs.values())
    return list(_private.quick_apply(_Function)(sweep, list(inputs), keep_tape, *dense))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, sweep: Sweep, names: list[str], keep_tape: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        with CPU.running("fastrnn::keras_forward"):
            results = sweep.forward(CPU, dict(zip(names, tensors, strict=True)), keep_tape)
        if keep_tape:
            context.save_for_backward(*tensors, results.pop())
            context.sweep, context.names = sweep, names
            context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        sweep, names, (*tensors, tape) = context.sweep, context.names, context.saved_tensors
        inputs = dict(zip(names, tensors, strict=True))
        wanted = list(itertools.compress(names, context.needs_input_grad[3:]))
        if torch.is_grad_enabled() or not all(dy is None or _private.has_storage(dy) for dy in dys):
            grads = _differentiably(sweep, inputs, dys, wanted)
        else:
            dense = [CPU.dense("dy", dy) for dy in dys]
            with CPU.running("fastrnn::keras_backward"):
                grads = sweep.backward(CPU, inputs, tape, dense, wanted)
        return None, None, None, *map(dict(zip(wanted, grads, strict=True)).get, names)


def _differentiably(sweep: Sweep, inputs: dict[str, Tensor], dys: Any, wanted: list[str]) -> Any:
    """For `create_graph` and for batched gradients, through Keras's loop."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that no gradient takes a way from one input to another.
        sources = {name: inputs[name].view_as(inputs[name]) for name in wanted}
        outputs = sweep(inputs | sources)
    upstream = [
        torch.zeros_like(y) if dy is None else dy for y, dy in zip(outputs, dys, strict=True)
    ]
    return torch.autograd.grad(outputs, list(sources.values()), upstream, create_graph=graph)
