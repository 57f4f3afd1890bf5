"""The packed weights of a module that `freeze` has made."""

import torch
from torch import Tensor

from . import _private
from ._layer import Layer, Tensors


class Packing:
    """They suit one processor, so a copy or a pickle starts without them."""

    def __init__(self, precision: str | None) -> None:
        self.chosen = precision
        # For calls that cannot use the packed weights.
        self.precision = None if precision == "int8" else precision
        self._current: tuple[object, Layer, Tensors] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Packing, (self.chosen,)

    def choose(self, layer: Layer, weights: Tensors, *inputs: Tensor | None) -> Layer:
        """`layer` with the weights packed, if that is safe."""
        # Fused optimisers write to the weights without counting a version.
        if _private.any_requires_grad(*weights):
            self._current = None
            return layer
        if torch.is_grad_enabled() and _private.any_requires_grad(*inputs):
            return layer
        try:  # a change that PyTorch can see packs them again
            stamp = layer, *map(Tensor.data_ptr, weights), *map(_private.version_of, weights)
        except RuntimeError:  # it sees none to those that were made in inference mode
            return layer
        if (current := self._current) is None or current[0] != stamp:
            held = [weight.detach() for weight in weights]  # so that nothing else gets their memory
            unseen = any(map(Tensor.is_inference, weights))
            chosen = layer if unseen else layer.frozen(weights, self.chosen)
            current = self._current = stamp, chosen, held
        return current[1]


Packing.__module__ = "fastrnn.torch"  # pickles then name a path that is free of the layout
