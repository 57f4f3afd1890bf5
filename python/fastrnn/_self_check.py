"""`python -m fastrnn` describes this build and checks its kernels against the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastrnn

from . import _cpu, _cupy, _gpu, reference
from ._arrays import Array
from ._gradients import Gradients

# Odd sizes, so that whole vectors and their remainders are both used.
BATCH, STEPS, INPUT, HIDDEN, CLASSES = 9, 6, 21, 37, 83
TOLERANCE = 200  # epsilons of the largest value in each array

ROUNDING = {"tf32": 2.0**-11, "bf16": 2.0**-8}  # of an operand; ten times that is tolerated

type Builders = dict[str, Callable[..., fastrnn.Layer[Any]]]

LAYERS: Builders = {
    "RNN (tanh)": fastrnn.RNN,
    "RNN (relu)": partial(fastrnn.RNN, nonlinearity="relu"),
    "LSTM": fastrnn.LSTM,
    "LSTM (projected)": partial(fastrnn.LSTM, proj_size=19),
    "GRU": fastrnn.GRU,
    "GRU (reset before)": partial(fastrnn.GRU, reset_after=False),
    "LSTM (recurrent dropout, zoneout)": partial(
        fastrnn.LSTM, recurrent_dropout=0.25, zoneout=0.25
    ),
    "GRU (recurrent dropout, zoneout)": partial(fastrnn.GRU, recurrent_dropout=0.25, zoneout=0.25),
    "LSTM (layer norm)": partial(fastrnn.LSTM, layer_norm=True),
    "GRU (layer norm)": partial(fastrnn.GRU, layer_norm=True),
}
STEPWISE_ONLY = "projected", "reset before", "layer norm"  # no other CUDA route takes these


def _without(layers: Builders, *words: str) -> Builders:
    return {name: build for name, build in layers.items() if not any(w in name for w in words)}


def _arrays(result: object) -> list[Array]:
    if isinstance(result, Gradients):
        result = (*(result.params[name] for name in sorted(result.params)), result.x, result.state)
    if isinstance(result, tuple):
        return [array for part in result for array in _arrays(part)]
    return [] if result is None else [np.asarray(_cupy.to_host(result))]


def _run_layer(layer: Any, x: Array, lengths: Array, *dy: Array) -> object:
    options = {"lengths": lengths, "return_cells": len(dy) == 2}
    y, state, tape = layer.forward(x, seed=1, **options)
    return layer(x, **options), y, state, layer.backward(tape, dy if len(dy) == 2 else dy[0])


def _results(
    layers: Builders, dtype: str, device: str, precision: str
) -> Iterator[tuple[str, object, object]]:
    """For each layer and loss: its name, what the kernels give and what the reference gives."""
    rng, put = np.random.default_rng(0), _cupy.device_named(device).put

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape).astype(dtype)

    options = {"dtype": dtype, "device": device, "precision": precision}
    x, lengths = normal(BATCH, STEPS, INPUT), rng.integers(1, STEPS + 1, BATCH)
    for name, build in layers.items():
        layer = build(INPUT, HIDDEN, 2, bidirectional=True, dropout=0.25, **options)
        layer.load_params({key: 0.15 * normal(*p.shape) for key, p in layer.params.items()})
        dy = normal(BATCH, STEPS, 2 * (layer.config.get("proj_size") or HIDDEN))
        dys = [dy, normal(BATCH, STEPS, 2 * HIDDEN)] if "LSTM" in name else [dy]
        got = _run_layer(layer, put(x), lengths, *map(put, dys))
        yield name, got, _run_layer(reference.Layer(layer), x, lengths, *dys)

    targets = rng.integers(CLASSES, size=(BATCH, STEPS))
    for name, arguments in {
        "sequence_loss_with_grad": [normal(BATCH, STEPS, CLASSES)],
        "linear_sequence_loss_with_grad": [x, 0.15 * normal(CLASSES, INPUT), normal(CLASSES)],
    }.items():
        got = getattr(fastrnn, name)(*map(put, arguments), targets, lengths=lengths)
        yield name, got, getattr(reference, name)(*arguments, targets, lengths=lengths)


def _check(
    where: str, layers: Builders, dtype: str, device: str = "cpu", precision: str = "highest"
) -> bool:
    errors = {
        # np.max passes a NaN on, and a NaN then fails the comparison below.
        name: np.max(
            [
                np.abs(ours - exact).max() / np.abs(exact).max()
                for ours, exact in zip(_arrays(got), _arrays(expected), strict=True)
            ]
        )
        for name, got, expected in _results(layers, dtype, device, precision)
    }
    limit = TOLERANCE * float(np.finfo(dtype).eps) + 10 * ROUNDING.get(precision, 0)
    wrong = [name for name, error in errors.items() if not error <= limit]
    verdict = f"MISMATCH in {', '.join(wrong)}" if wrong else "ok"
    label = f"{where} {dtype if precision == 'highest' else precision}"
    print(f"{label}: {verdict} (largest relative error {np.max([*errors.values()]):.1e})")
    return not wrong


def _check_cpu() -> list[bool]:
    """The chosen instruction set and each one below it."""
    chosen, available = _cpu.isa(), _cpu.available_isas()
    passed = []
    try:
        for isa in available[available.index(chosen) :]:
            _cpu.set_isa(isa)
            passed += [_check(isa, LAYERS, dtype) for dtype in ("float32", "float64")]
    finally:
        _cpu.set_isa(chosen)
    return passed


def _check_cuda() -> list[bool]:
    """Each route that the current GPU has, at each precision."""
    try:
        probe, cuda = fastrnn.GRU(1, HIDDEN, device="cuda"), _gpu.extension()
    except RuntimeError as error:
        print(f"cuda: not checked: {error}")
        return []
    passed = [_check("cuda stepwise", LAYERS, "float64", "cuda")]
    try:
        for route in ("stepwise", "block", "cluster", "grid"):
            cuda.override_plan(route, slices=4)
            probe(_cupy.device_named("cuda").put(np.ones((1, 1, 1))))
            if cuda.last_routes()[0] != route:
                print(f"cuda {route}: not available on this GPU or in this build")
                continue
            layers = LAYERS if route == "stepwise" else _without(LAYERS, *STEPWISE_ONLY)
            passed.append(_check(f"cuda {route}", layers, "float32", "cuda"))
            smooth = _without(layers, "relu")  # rounding can switch one, and so a whole gradient
            passed += [_check(f"cuda {route}", smooth, "float32", "cuda", p) for p in ROUNDING]
    finally:
        cuda.override_plan()
    return passed


def main() -> int:
    """Returns the exit status."""
    info = fastrnn.build_info()
    for name, value in info.items():
        print(f"{name}: {value}")
    return 0 if all(_check_cpu() + (_check_cuda() if info["cuda"] else [])) else 1
