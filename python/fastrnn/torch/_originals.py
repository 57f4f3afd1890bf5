"""PyTorch's own recurrent operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._layer import Passes, Tensors, has_no_keywords
from ._spec import TORCH_NONLINEARITIES, added_options

# By name, the kernels that the switch has replaced. They stay valid after it is turned off.
originals: dict[str, Any] = {}
_ANY_KEYS = torch.DispatchKeySet(torch.DispatchKey.CompositeImplicitAutograd)


def by_pytorch(name: str, *arguments: object) -> tuple[Tensor, ...]:
    """The ATen operator of that name, such as "lstm.data", whether or not the switch is on."""
    if original := originals.get(name):
        results = original.call_boxed(_ANY_KEYS, *arguments)
    else:
        results = getattr(torch, name.partition(".")[0])(*arguments)
    return results if isinstance(results, tuple) else (results,)


def forward(
    passes: Passes, call: Any, x: Tensor, states: Sequence[Tensor], params: Tensors
) -> Tensors:
    """`Passes.forward`'s results."""
    layer = passes.description
    name = f"rnn_{layer.nonlinearity}" if layer.cell == "rnn" else layer.cell
    extras = layer.changed.keys() & added_options(layer.cell).keys() - {"nonlinearity"}
    if (
        extras
        or call.training
        or not has_no_keywords(call)
        or layer.nonlinearity not in TORCH_NONLINEARITIES
    ):
        raise NotImplementedError(
            "fastrnn.torch takes a gradient of a tensor subclass only with torch.nn's options, "
            "and no dropout"
        )
    if call.order is not None:
        states = [state[:, call.order] for state in states]
    hx = states if name == "lstm" else states[0]
    if passes.single_step:
        return by_pytorch(f"{name}_cell", x, hx, *params)
    rest = hx, params, layer.bias, layer.num_layers, 0.0, True, layer.bidirectional
    if call.batch_sizes is None:
        return by_pytorch(f"{name}.input", x, *rest, not layer.time_major)
    y, *final = by_pytorch(f"{name}.data", x, call.batch_sizes, *rest)
    return y, *(part if call.order is None else part[:, call.order.argsort()] for part in final)
