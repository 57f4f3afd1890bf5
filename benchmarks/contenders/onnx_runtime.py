"""ONNX Runtime's CPU provider, with all graph optimisations (its default)."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime

from ..rows import Arrays, Recurrent
from . import Job, Unsupported, onnx_model


def infer(row: Recurrent, inputs: Arrays, threads: int) -> Job:
    return _job(row, *onnx_model.build(row, inputs), threads)


def infer_int8(row: Recurrent, inputs: Arrays, threads: int) -> Job:
    from onnxruntime.quantization import quantize_dynamic

    if row.cell != "lstm":
        raise Unsupported("its quantiser takes only LSTMs")
    model, feeds = onnx_model.build(row, inputs)
    with TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(onnx.load_from_string(model), path)
        return _job(row, path.read_bytes(), feeds, threads)


def _job(row: Recurrent, model: bytes, feeds: Arrays, threads: int) -> Job:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Job(lambda: session.run(names, feeds), lambda out: onnx_model.results(row, out))
