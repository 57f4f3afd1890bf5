"""Turns one recurrent node of an ONNX model into a layer."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import AttributeProto, ModelProto, NodeProto, helper

from .._arrays import Array
from .._layer import Layer
from ._onnx_activations import read_activations
from ._onnx_graph import Scope
from ._weights import KINDS, ONNX_GATES, Weights, build_layer

_INPUTS: tuple[str, ...] = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# What ONNX Runtime's quantiser makes of an LSTM, and the inputs that it adds.
_QUANTISED = "com.microsoft", "DynamicQuantizeLSTM"
_INPUTS += ("W_scale", "W_zero_point", "R_scale", "R_zero_point")
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


def read_onnx(model: Any, name: str | None, explicit_state: bool) -> Layer[Any]:
    path = Path(model) if isinstance(model, (str, os.PathLike)) else None
    if path is None and not isinstance(model, ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto or a path, got {type(model).__name__}")
    if path is not None:
        model = _load(path)
    try:
        return _read_model(model, path and path.parent, name, explicit_state)
    except ValueError as error:
        if path is None:
            raise
        raise ValueError(f"{path}: {error}") from error
    except Exception as error:  # onnx trusts what it has parsed, and then fails in many ways
        raise ValueError(f"{path or 'model'} is damaged: {error!r}") from error


def _load(path: Path) -> ModelProto:
    try:
        # External data can be gigabytes, of which the node needs little.
        return onnx.load(path, load_external_data=False)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the suffix chooses a parser, and each has its own errors
        raise ValueError(
            f"{path} is not an ONNX model in the format of its suffix, or is damaged: {error}"
        ) from error


def _read_model(
    model: ModelProto, folder: Path | None, name: str | None, explicit_state: bool
) -> Layer[Any]:
    if not model.HasField("graph"):
        raise ValueError("model is empty: it has no graph")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    nodes = _recurrent_nodes(Scope(model, folder, {}))
    if name is None and len(nodes) == 1:
        (name,) = nodes
    if not isinstance(name, str) or name not in nodes:
        raise ValueError(
            f"node must name one of the model's recurrent nodes, {list(nodes)}, got {name!r}"
        )
    try:
        return _read_node(*nodes[name], explicit_state)
    except ValueError as error:
        raise ValueError(f"cannot convert node {name!r}: {error}") from error


def _kind(node: NodeProto) -> str:
    """The standard operator that it computes, if any."""
    if (node.domain, node.op_type) == _QUANTISED:
        return "LSTM"
    return node.op_type if node.domain in ("", "ai.onnx") else ""


def _recurrent_nodes(root: Scope) -> dict[str, tuple[NodeProto, Scope]]:
    """The nodes by name. ONNX lets names be missing or repeated, so those get a number."""
    nodes = list(root.nodes(root.model.graph))
    found = [(node, scope) for node, scope in nodes if _kind(node) in KINDS]
    if not found:
        variants = {f"{n.domain}.{n.op_type}" for n, _ in nodes if n.op_type.endswith(tuple(KINDS))}
        cause = (
            f"it has {', '.join(sorted(variants))} instead"
            if variants
            else "a cell that was exported as separate operators cannot be recovered"
        )
        raise ValueError(f"model has no standard RNN, GRU or LSTM node: {cause}")
    names = [node.name or node.op_type for node, _ in found]
    counts = Counter(names)
    return {
        name if counts[name] == 1 else f"{name}#{index}": entry
        for index, (name, entry) in enumerate(zip(names, found, strict=True))
    }


def _read_node(node: NodeProto, scope: Scope, explicit_state: bool) -> Layer[Any]:
    kind = _kind(node)
    attributes = _attributes(node)
    inputs = {role: name for role, name in zip(_INPUTS, node.input, strict=False) if name}
    for role, name in inputs.items():
        if name not in scope.sources:
            raise ValueError(f"its {role} is {name!r}, which the model does not define")
    direction = attributes.get("direction", b"forward").decode()
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction must be one of {list(_DIRECTIONS)}, got {direction!r}")
    count = _DIRECTIONS[direction]
    options = read_activations(kind, attributes, count) | {"reverse": direction == "reverse"}
    if "clip" in attributes:
        raise ValueError(f"it has clip={attributes['clip']:g}, and fastrnn does not clip")
    if attributes.get("input_forget"):
        raise ValueError("it has input_forget=1, and fastrnn does not couple those gates")
    if not explicit_state:
        _refuse_stored_arguments(inputs, scope)
    if kind == "GRU":
        options["reset_after"] = bool(attributes.get("linear_before_reset"))
    read = _stored if node.op_type == kind else _dequantised
    w, r = read("W", inputs, scope), read("R", inputs, scope)
    weights = _weights(kind, attributes, count, w, r, inputs, scope)
    if kind == "LSTM":
        options["peepholes"] = weights[0].weight_ch is not None
    return build_layer(kind, ONNX_GATES[kind], [weights], **options)


def _attributes(node: NodeProto) -> dict[str, Any]:
    """A damaged name or type must not pass for an attribute that was left at its default."""
    schema = onnx.defs.get_schema(_kind(node))
    types: dict[str, Any] = {name: attribute.type for name, attribute in schema.attributes.items()}
    types["output_sequence"] = AttributeProto.INT  # until opset 7
    for attribute in node.attribute:
        if attribute.type != types.get(attribute.name):
            raise ValueError(f"its attribute {attribute.name!r} is unknown, or of the wrong type")
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def _stored(role: str, inputs: dict[str, str], scope: Scope) -> Array:
    name = inputs.get(role, "")
    if (value := scope.constant(name)) is None:
        raise ValueError(f"{role} must be stored in the model, but {name!r} needs run-time data")
    return value


def _dequantised(role: str, inputs: dict[str, str], scope: Scope) -> Array:
    """The integers are transposed, with a scale for each direction, or for each of its outputs."""
    integers = _stored(role, inputs, scope)
    scale, zero = (_stored(f"{role}_{part}", inputs, scope) for part in ("scale", "zero_point"))
    if integers.ndim != 3 or integers.dtype not in ("int8", "uint8"):
        raise ValueError(
            f"{role} must be bytes with three axes, got {integers.dtype}{integers.shape}"
        )
    directions, _, outputs = integers.shape
    if scale.shape != zero.shape or scale.shape not in ((directions,), (directions, outputs)):
        raise ValueError(
            f"{role}_scale and {role}_zero_point must have shape {(directions,)} or "
            f"{(directions, outputs)}, got {scale.shape} and {zero.shape}"
        )
    shape = directions, -1, 1
    weight: Array = (
        integers.swapaxes(1, 2).astype("float32") - zero.reshape(shape)
    ) * scale.reshape(shape)
    return weight


def _refuse_stored_arguments(inputs: dict[str, str], scope: Scope) -> None:
    states = (role for role in ("initial_h", "initial_c") if role in inputs)
    stored: list[str] = [role for role in states if scope.stores_nonzeros(inputs[role])]
    if "sequence_lens" in inputs and scope.constant(inputs["sequence_lens"]) is not None:
        stored.append("sequence_lens")
    if stored:
        names = " and ".join(f"{role} ({inputs[role]!r})" for role in stored)
        raise ValueError(
            f"the model stores its {names}, but a fastrnn layer holds only weights: "
            "convert it with explicit_state=True, and pass state or lengths to each call"
        )


def _weights(
    kind: str,
    attributes: dict[str, Any],
    directions: int,
    w: Array,
    r: Array,
    inputs: dict[str, str],
    scope: Scope,
) -> list[Weights]:
    b, p = (_stored(role, inputs, scope) if role in inputs else None for role in "BP")
    # Some exporters fill P with zeros where there are no peepholes. Ours writes only real ones.
    if p is not None and not p.any() and scope.model.producer_name != "fastrnn":
        p = None
    if w.ndim != 3 or r.ndim != 3:
        raise ValueError(f"W and R must have three axes, got shapes {w.shape} and {r.shape}")
    hidden = attributes.get("hidden_size") or r.shape[2]
    rows = len(ONNX_GATES[kind]) * hidden
    for role, array, shape in (
        ("W", w, (directions, rows, w.shape[2])),
        ("R", r, (directions, rows, hidden)),
        ("B", b, (directions, 2 * rows)),
        ("P", p, (directions, 3 * hidden)),
    ):
        if array is not None and array.shape != shape:
            raise ValueError(f"{role} must have shape {shape}, got {array.shape}")
    fields = {"weight_ih": w, "weight_hh": r, "weight_ch": p}
    if b is not None:
        fields |= {"bias_ih": b[:, :rows], "bias_hh": b[:, rows:]}
    return [
        Weights(**{field: array[d] for field, array in fields.items() if array is not None})
        for d in range(directions)
    ]
