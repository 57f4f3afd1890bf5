"""A layer as sweeps, for what its own two passes lack: further derivatives, and torch.func."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._scan.layers import run_layers
from . import _sweeps
from ._arguments import working_type
from ._dispatch import spread
from ._layer import Optionals, Passes, Tensors


def forward(
    passes: Passes, call: Any, x: Tensor, h: Tensor | None, c: Tensor | None, *params: Tensor
) -> Tensors:
    """`Passes.forward`'s results."""
    layer, dtype = passes.description, working_type(passes.dtype)
    if passes.single_step:
        x = x.unsqueeze(int(not layer.time_major))
        h, c = (part if part is None else part[None] for part in (h, c))
    batch = x.shape[layer.time_major] if call.batch_sizes is None else int(call.batch_sizes[0])
    leading = layer.num_layers * (1 + layer.bidirectional), batch
    widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + (layer.cell == "lstm")]
    states = [
        x.new_zeros(*leading, w) if s is None else s for s, w in zip((h, c), widths, strict=False)
    ]
    for state, width in zip(states, widths, strict=True):
        if state.shape != (*leading, width):
            raise ValueError(f"state must have shape {(*leading, width)}, got {tuple(state.shape)}")
    results = run_layers(
        torch,
        functools.partial(_sweeps.run, call=call),
        layer,
        x.to(dtype),
        [state.to(dtype) for state in states],
        [param.to(dtype) for param in params],
        training=call.training,
        return_sequences=call.return_sequences,
        return_cells=call.return_cells,
        precision=passes.precision,
    )
    if passes.single_step:
        results = [state[0] for state in results[1:]]
    return [result.to(passes.dtype).contiguous() for result in results]


def backward(
    passes: Passes, call: Call, inputs: Optionals, gradients: Optionals, wanted: Sequence[bool]
) -> Optionals:
    """`Passes.backward`, from the forward pass's x, h, c and parameters."""
    create_graph = torch.is_grad_enabled()
    given = [gradient is not None for gradient in gradients]
    if not any(given):
        return [None] * len(wanted)
    with torch.enable_grad():
        # Views of their own: a state has a history, which leads to the same weights again.
        own: list[Any] = [t if t is None else t.view_as(t) for t in inputs]
        results = forward(passes, call, *own)
    found = torch.autograd.grad(
        list(itertools.compress(results, given)),
        list(itertools.compress(own, wanted)),
        [
            gradient.to_dense() if gradient.is_sparse else gradient
            for gradient in gradients
            if gradient is not None
        ],
        create_graph=create_graph,
        allow_unused=True,
    )
    return spread(found, wanted)
