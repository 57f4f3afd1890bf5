"""What the tests of `fastrnn.train` share."""

import torch

from helpers import map_arrays


def arrays(owners):
    return tuple(array for owner in owners for array in owner.params.values())


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def to_numpy(tree):
    return map_arrays(lambda tensor: tensor.detach().numpy(), tree)


def gradients(layer, x):
    y, *_, tape = layer.forward(x)
    return layer.backward(tape, y)
