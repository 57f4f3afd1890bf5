"""`TimeDistributed(Dense)`, the usual head of a recurrent layer, as one product.

Keras unrolls a product for each step, and their gradients can take longer than the recurrence.
"""

from typing import Any

import keras
from keras import ops

from ._refusals import stays_with_keras
from ._sweep import Tensor


def at_once(layer: Any, x: Tensor, mask: Any) -> Tensor | None:
    """None leaves the call to Keras."""
    dense = layer.layer
    if type(dense) is not keras.layers.Dense or "call" in vars(dense) or stays_with_keras(x):
        return None
    # Keras's own activations keep to the last axis.
    if not str(getattr(dense.activation, "__module__", None)).startswith("keras.src.activations"):
        return None
    if len(x.shape) < 3 or x.shape[-1] is None or 0 in tuple(x.shape):
        return None
    if mask is not None and tuple(mask.shape[:2]) != tuple(x.shape[:2]):
        return None
    # The second reshape also hides a softmax from the loss, as Keras's stack of the steps does.
    y = dense.call(ops.reshape(x, (-1, x.shape[-1])))
    return ops.reshape(y, (*ops.shape(x)[:-1], y.shape[-1]))
