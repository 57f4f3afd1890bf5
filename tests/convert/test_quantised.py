"""Models that ONNX Runtime has quantised, and our own int8 on a pretrained one."""

from importlib.metadata import distribution

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import fastrnn
from fastrnn.convert import from_onnx, to_onnx
from helpers import build

norm = np.linalg.norm


def quantised(model, folder, **options):
    quantize_dynamic(model, folder / "int8.onnx", op_types_to_quantize=["LSTM"], **options)
    return folder / "int8.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_quantised_lstm_has_its_rounded_weights(
    per_channel, weight_type, bidirectional, tmp_path
):
    layer = build("lstm", 7, 9, bidirectional=bidirectional)
    for name, param in layer.params.items():
        param *= 3 if name.endswith("reverse") else 1
    path = quantised(to_onnx(layer), tmp_path, per_channel=per_channel, weight_type=weight_type)
    assert "DynamicQuantizeLSTM" in {node.op_type for node in onnx.load(path).graph.node}
    read = from_onnx(path)
    assert isinstance(read, fastrnn.LSTM)
    for name, param in layer.params.items():
        error = np.abs(read.params[name] - param).max()
        assert 0 < error < 3 / 7**0.5 / 120 if param.ndim == 2 else error == 0, name


def test_scales_of_another_shape_are_refused(tmp_path):
    model = onnx.load(quantised(to_onnx(build("lstm", 7, 9)), tmp_path))
    (node,) = (node for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM")
    node.input[8] = node.input[3]
    with pytest.raises(ValueError, match=r"W_scale and W_zero_point must have shape \(1,\) or"):
        from_onnx(model)


def test_int8_is_at_least_as_precise_as_onnx_runtimes_on_trained_weights(rng, tmp_path):
    data = distribution("silero-vad").locate_file("silero_vad/data")
    layer = from_onnx(data / "silero_vad_16k_sequence.onnx")
    x = np.maximum(rng.standard_normal((2, 100, 128), "float32"), 0)
    # Without VNNI, its products of whole bytes saturate.
    session = onnxruntime.InferenceSession(quantised(to_onnx(layer), tmp_path, reduce_range=True))
    theirs, exact = session.run(None, {"x": x})[0], layer(x)[0]
    assert norm(layer.freeze("int8")(x)[0] - exact) < 0.5 * norm(theirs - exact)
