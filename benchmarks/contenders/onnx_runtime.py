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
        quantize_dynamic(onnx.load_from_string(model), path, reduce_range=_saturates())
        return _job(row, path.read_bytes(), feeds, threads)


def _saturates() -> bool:
    """Without VNNI, its products on x86 overflow 16 bits unless the weights keep to 7."""
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if cpuinfo.exists() else ""
    return "sse2" in flags and "vnni" not in flags


def _job(row: Recurrent, model: bytes, feeds: Arrays, threads: int) -> Job:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Job(lambda: session.run(names, feeds), lambda out: onnx_model.results(row, out))
