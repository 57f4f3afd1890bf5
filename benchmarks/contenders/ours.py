"""fastrnn through its NumPy interface, in its default batch-major layout."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import fastrnn
import fastrnn.train

from ..rows import Arrays, CharModel, LinearLoss, Loss, Recurrent, WithOption
from . import Job, gradients, training_job

LAYERS = {"lstm": fastrnn.LSTM, "gru": fastrnn.GRU, "rnn": fastrnn.RNN}


def machine(dtype: str, threads: int) -> dict[str, Any]:
    fastrnn.set_num_threads(threads)
    peak = max(fastrnn._cpu.fma_peak(dtype) for _ in range(15))
    return {"isa": fastrnn.build_info()["isa"], "peak_gflops": peak}


def build_layer(row: Recurrent, inputs: Arrays, **options: Any) -> Any:
    dtype = inputs["weight_hh_l0"].dtype.name
    layer = LAYERS[row.cell](row.input, row.hidden, row.layers, dtype=dtype, **options)
    layer.load_params({name: inputs[name] for name in row.parameter_names})
    return layer


def state_of(row: Recurrent, inputs: Arrays) -> Any:
    return (inputs["h"], inputs["c"]) if row.cell == "lstm" else inputs["h"]


def outputs(row: Recurrent, y: Any, state: Any) -> Arrays:
    states = dict(zip(row.states, state if row.cell == "lstm" else [state], strict=True))
    return {"y": y[0], "cells": y[1], **states} if isinstance(y, tuple) else {"y": y, **states}


def _parameter_gradients(grads: Any) -> Arrays:
    return gradients(grads.params, grads.params.values())


def train(row: Recurrent, inputs: Arrays, threads: int, **options: Any) -> Job:
    fastrnn.set_num_threads(threads)
    return _training(row, inputs, build_layer(row, inputs, **options))


def _training(row: Recurrent, inputs: Arrays, layer: Any, **call: Any) -> Job:
    x, state = inputs["x"], state_of(row, inputs)
    dy = (inputs["dy"], inputs["dcells"]) if call.get("return_cells") else inputs["dy"]

    def run() -> Any:
        y, final, tape = layer.forward(x, state, **call)
        return y, final, layer.backward(tape, dy, state_grad=False)

    def results(out: Any) -> Arrays:
        y, final, grads = out
        return {**outputs(row, y, final), "dx": grads.x, **_parameter_gradients(grads)}

    return Job(run, results)


def with_option(row: WithOption, inputs: Arrays, threads: int) -> Job:
    keywords = {
        "recurrent_dropout": {"recurrent_dropout": row.rate},
        "zoneout": {"zoneout": row.rate},
        "layer_norm": {"layer_norm": True},
        "relu": {"nonlinearity" if row.cell == "rnn" else "activation": "relu"},
        "hard_sigmoid": {"gate_activation": "hard_sigmoid"},
        "peepholes": {"peepholes": True},
    }
    layer = build_layer(row, inputs, **keywords.get(row.option, {}))
    call = {"mask": row.mask, "reset": row.reset, "return_cells": row.option == "return_cells"}
    job = _training(row, inputs, layer, seed=row.seed, **call)
    return replace(job, baseline=train(row.plain, inputs, threads).run)


def infer(row: Recurrent, inputs: Arrays, threads: int, precision: str | None = None) -> Job:
    fastrnn.set_num_threads(threads)
    frozen = build_layer(row, inputs).freeze(precision)
    x, state = inputs["x"], state_of(row, inputs)
    return Job(lambda: frozen(x, state), lambda out: outputs(row, *out))


def _rounded(job: Callable[..., Job], precision: str, *arguments: Any) -> Job:
    return replace(job(*arguments, precision=precision), baseline=job(*arguments).run)


def _float64(job: Callable[..., Job], row: Recurrent, inputs: Arrays, threads: int) -> Job:
    return job(row, {name: value.astype("float64") for name, value in inputs.items()}, threads)


train_tf32, train_bf16 = (partial(_rounded, train, name) for name in ("tf32", "bf16"))
infer_tf32, infer_bf16, infer_int8 = (
    partial(_rounded, infer, name) for name in ("tf32", "bf16", "int8")
)
train_float64, infer_float64 = partial(_float64, train), partial(_float64, infer)


def loss(row: Loss, inputs: Arrays, threads: int) -> Job:
    fastrnn.set_num_threads(threads)
    logits, targets = inputs["logits"], inputs["targets"]
    return Job(
        lambda: fastrnn.sequence_loss_with_grad(logits, targets),
        lambda out: {"loss": out[0], "dlogits": out[1]},
    )


def linear_loss(row: LinearLoss, inputs: Arrays, threads: int) -> Job:
    fastrnn.set_num_threads(threads)
    arguments = [inputs[name] for name in ("x", "weight", "bias", "targets")]
    return Job(
        lambda: fastrnn.linear_sequence_loss_with_grad(*arguments),
        lambda out: {"loss": out[0], "dx": out[1].x, **_parameter_gradients(out[1])},
    )


def char_model(row: CharModel, inputs: Arrays, threads: int) -> Job:
    fastrnn.set_num_threads(threads)
    lstm = build_layer(row.stack, inputs, tokens=True)
    head = fastrnn.train.Linear(row.hidden, row.classes, dtype=inputs["weight"].dtype.name)
    weight, bias = head.params["weight"], head.params["bias"]
    weight[...], bias[...] = inputs["weight"], inputs["bias"]
    adam = fastrnn.train.Adam([lstm, head], row.learning_rate)
    batches = itertools.cycle(zip(inputs["tokens"], inputs["targets"], strict=True))
    state = None

    def step() -> Any:
        nonlocal state
        tokens, targets = next(batches)
        y, state, tape = lstm.forward(tokens, state)
        value, head_grads = fastrnn.linear_sequence_loss_with_grad(y, weight, bias, targets)
        grads = [lstm.backward(tape, head_grads.x, state_grad=False), head_grads]
        fastrnn.train.clip_grad_norm(grads, row.max_norm)
        adam.step(grads)
        return value, *grads

    def read(out: Any) -> Arrays:
        return {"loss": out[0], **_parameter_gradients(out[1]), **_parameter_gradients(out[2])}

    return training_job(step, read)
