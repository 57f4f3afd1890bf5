"""Which calls stay with Keras, and why."""

import importlib
import inspect
from typing import Any

import keras

from ..convert._keras import cell_options
from ._sweep import Tensor

# What these trace is saved, and must run without us. They have no hook in common.
_EXPORTERS = (
    "keras.src.export.",
    "tensorflow.lite.",
    "tensorflow.python.saved_model.",
    "jax._src.export.",
    "jax.experimental.jax2tf.",
    "torch.onnx.",
    "tf2onnx.",
    "openvino.",
)


def _load_bridge() -> tuple[Any, str | None]:
    """The back end's module, with `refusal(x)` and `run(sweep, inputs, training)`, or why not."""
    if BACKEND not in ("tensorflow", "jax", "torch"):
        return None, f"the back end is {BACKEND}"
    try:
        return importlib.import_module(f"{__package__}._{BACKEND}"), None
    except ImportError as error:
        return None, str(error)


BACKEND = keras.backend.backend()
bridge, _no_bridge = _load_bridge()


def refusal(layer: Any, x: Tensor, states: list[Tensor], mask: Any, training: Any) -> str | None:
    if bridge is None:
        return _no_bridge
    if _is_exporting():
        return "the model is being exported"
    return (
        _of_the_layer(layer, training)
        or bridge.refusal(x)
        or _of_the_arguments(layer, x, states, mask)
    )


def stays_with_keras(x: Tensor) -> bool:
    """Whether any layer's call on x would."""
    if bridge is None or (BACKEND == "torch" and bridge.is_compiling()):
        return True
    return _is_exporting() or bridge.refusal(x) is not None


def _is_exporting() -> bool:
    frame = inspect.currentframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_EXPORTERS):
        frame = frame.f_back
    return frame is not None


def _of_the_layer(layer: Any, training: Any) -> str | None:
    cell = layer.cell
    try:
        cell_options(layer, cell)
    except (TypeError, ValueError) as error:
        return str(error)
    if "call" in vars(cell):
        return "its cell's call has been replaced"
    if BACKEND == "torch" and (cell._forward_hooks or cell._forward_pre_hooks):
        return "its cell has forward hooks"
    if cell.kernel.shape[0] == 0:
        return "its input has no features"
    if getattr(layer, "use_cudnn", None) is True:
        return "it has use_cudnn=True"
    if cell.activity_regularizer is not None:
        return "its cell has an activity_regularizer"
    if cell.compute_dtype != layer.compute_dtype:
        return "it and its cell have different dtype policies"
    if cell.compute_dtype not in ("float32", "float64", "float16", "bfloat16"):
        return f"it computes in {cell.compute_dtype}"
    if not isinstance(training, bool | int | None):
        return "training is a tensor"
    if training and max(cell.dropout, cell.recurrent_dropout) >= 1:
        return "it has a dropout rate of 1"
    return None


def _of_the_arguments(layer: Any, x: Tensor, states: list[Tensor], mask: Any) -> str | None:
    """Keras broadcasts some other shapes, and has its own errors for the rest."""
    cell = layer.cell
    if not _fits(x, *x.shape[:2], cell.kernel.shape[0]):
        return "its input is not [batch, steps, features]"
    batch, steps = x.shape[:2]
    if batch == 0:
        return "its batch is empty"
    if len(states) != len(layer.state_size) or not all(_fits(s, batch, cell.units) for s in states):
        return "its state is not [batch, units]"
    if mask is None:
        return None
    if not (_fits(mask, batch, steps) or _fits(mask, batch, steps, 1)):
        return "its mask is not [batch, steps]"
    if layer.unroll and layer.zero_output_for_mask:
        return "it has a mask, unroll and zero_output_for_mask, on which the back ends differ"
    return None


def _fits(tensor: Tensor, *sizes: int | None) -> bool:
    """None is a size that is unknown. A 1 in its place may be meant to broadcast."""
    shape = tuple(tensor.shape)
    pairs = zip(shape, sizes, strict=False)
    return len(shape) == len(sizes) and all(
        a in (None, b) or (b is None and a != 1) for a, b in pairs
    )
