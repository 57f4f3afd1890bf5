"""What the tests of `fastrnn.torch.Scan` share."""

import torch

import fastrnn.torch as fast
from torch_helpers import assert_close, tensors

T, B, H = 5, 3, 4


def loop(cell, xs, state, *constants):
    ys = []
    for x in xs:
        state = cell(x, state, *constants)
        ys.append(tensors(state)[0])
    return torch.stack(ys), state


def fused(cell, *arguments, **options):
    return fast.Scan(cell, strict=True)(*arguments, **options)


def with_gradients(results, leaves):
    loss = sum((part + 0.3).sin().sum() for part in tensors(results))
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_fuses(cell, xs, state, *constants, params=()):
    leaves = [xs, *tensors(state), *constants, *params]
    found, expected = (
        with_gradients(run(cell, xs, state, *constants), leaves) for run in (fused, loop)
    )
    assert_close(found, expected)


W, V = (
    torch.linspace(-1, 1, H * H, dtype=torch.float64).view(H, H).sin(),
    torch.linspace(-1, 2, H).double(),
)
