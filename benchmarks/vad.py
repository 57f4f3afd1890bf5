"""`python -m benchmarks.vad FILE.wav`: what rounding does to a trained model's decisions.

The model is the Silero Team's voice activity detector. Only its LSTM is replaced.
"""

import argparse
import wave
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

from fastrnn.convert import from_onnx

from .table import markdown

MODEL = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
RATE, HOP, CONTEXT, WIDTH = 16_000, 512, 64, 128


def frames_of(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must have one channel of 16 bits at {RATE} Hz")
        samples = np.frombuffer(file.readframes(-1), "<i2") / np.float32(32768)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, (CONTEXT, 0)), CONTEXT + HOP)
    return windows[::HOP].copy()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vad", description=__doc__)
    parser.add_argument("audio")
    zeros = np.zeros((1, 1, WIDTH), "float32")
    feeds = {"input": frames_of(parser.parse_args().audio), "h": zeros, "c": zeros}

    model = onnx.load(MODEL)
    (lstm,) = (node for node in model.graph.node if node.op_type == "LSTM")
    parts = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))

    def run(source: str, target: str, value: np.ndarray) -> np.ndarray:
        part = parts.extract_model([source], [target]).SerializeToString()
        return onnxruntime.InferenceSession(part).run(None, {source: value})[0]

    features = run("input", lstm.input[0], feeds["input"]).swapaxes(0, 1)
    layer, found = from_onnx(MODEL), {}
    for precision in ("highest", "tf32", "int8"):
        y, _ = layer.freeze(precision)(features)
        found[f"fastrnn {precision}"] = run(lstm.output[0], "speech_probs", y[0, :, None, None])
    with TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        for name, reduced in (("int8", False), ("int8, reduce_range", True)):
            quantize_dynamic(model, path, op_types_to_quantize=["LSTM"], reduce_range=reduced)
            found[f"ONNX Runtime {name}"] = onnxruntime.InferenceSession(path).run(None, feeds)[0]

    exact = onnxruntime.InferenceSession(MODEL).run(None, feeds)[0]
    print(f"{len(exact):,} frames, of which {np.mean(exact > 0.5):.0%} are speech.\n")
    columns = {
        "LSTM": list(found),
        "changed decisions": [str(np.sum((p > 0.5) != (exact > 0.5))) for p in found.values()],
        "largest change of a probability": [
            f"{np.abs(p - exact).max():.1e}" for p in found.values()
        ],
    }
    print(*markdown(columns), sep="\n")


if __name__ == "__main__":
    main()
