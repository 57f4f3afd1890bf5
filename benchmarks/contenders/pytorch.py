"""PyTorch's own modules and functions, time-major."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from ..rows import Arrays, CharModel, EmbeddedModel, LinearLoss, Loss, Ragged, Recurrent
from . import Job, Unsupported, gradients, swap_batch_and_time, training_job

MODULES = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "rnn": torch.nn.RNN}

# What is done to each recurrent module, or to the loss function, before it runs.
Swap = Callable[[Any], Any]


def unchanged(module: Any) -> Any:
    return module


def _time_major(sequences: Any, dtype: Any = None) -> torch.Tensor:
    return torch.tensor(swap_batch_and_time(sequences), dtype=dtype)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy has no bfloat16."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def build_module(row: Recurrent | Ragged, inputs: Arrays, **options: Any) -> torch.nn.Module:
    module = MODULES[row.cell](row.input, row.hidden, row.layers, **options)
    weights = {name: torch.tensor(inputs[name]) for name in module.state_dict()}
    module.load_state_dict(weights, assign=True)
    return module


def _state(row: Recurrent | Ragged, inputs: Arrays, dtype: Any = None) -> Any:
    h = torch.tensor(inputs["h"], dtype=dtype)
    return (h, torch.tensor(inputs["c"], dtype=dtype)) if row.cell == "lstm" else h


def _outputs(row: Recurrent | Ragged, y: torch.Tensor, state: Any) -> dict[str, Any]:
    parts = zip(row.states, state if row.cell == "lstm" else [state], strict=True)
    return {
        "y": swap_batch_and_time(_readable(y)),
        **{name: _readable(part) for name, part in parts},
    }


def train(
    row: Recurrent, inputs: Arrays, threads: int, swap: Swap = unchanged, dtype: Any = None
) -> Job:
    torch.set_num_threads(threads)
    module, state = swap(build_module(row, inputs).to(dtype=dtype)), _state(row, inputs, dtype)
    x, dy = _time_major(inputs["x"], dtype).requires_grad_(), _time_major(inputs["dy"], dtype)
    leaves = [x, *(module.get_parameter(name) for name in row.parameter_names)]

    def run() -> Any:
        y, final = module(x, state)
        return y, final, torch.autograd.grad(y, leaves, dy)

    def results(out: Any) -> dict[str, Any]:
        y, final, (dx, *grads) = *out[:2], map(_readable, out[2])
        named = gradients(row.parameter_names, grads)
        return {**_outputs(row, y, final), "dx": swap_batch_and_time(dx), **named}

    return Job(run, results)


def penalty(row: Recurrent, inputs: Arrays, threads: int, swap: Swap = unchanged) -> Job:
    torch.set_num_threads(threads)
    module, state = swap(build_module(row, inputs)), _state(row, inputs)
    x, dy = _time_major(inputs["x"]).requires_grad_(), _time_major(inputs["dy"])

    def run() -> Any:
        (dx,) = torch.autograd.grad(module(x, state)[0], x, dy, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(module.parameters()))

    return Job(run, lambda grads: gradients(row.parameter_names, grads))


def packed(row: Ragged, inputs: Arrays, threads: int, swap: Swap = unchanged) -> Job:
    torch.set_num_threads(threads)
    module, state = swap(build_module(row, inputs, bidirectional=True)), _state(row, inputs)
    x, dy = (
        pack_padded_sequence(_time_major(inputs[name]), row.lengths, enforce_sorted=False)
        for name in ("x", "dy")
    )
    leaves = {"x": x.data.requires_grad_(), **dict(module.named_parameters())}

    def run() -> Any:
        y, final = module(x, state)
        return y.data, final, torch.autograd.grad(y.data, list(leaves.values()), dy.data)

    return Job(run, lambda out: {**_outputs(row, *out[:2]), **gradients(leaves, out[2])})


def infer(
    row: Recurrent, inputs: Arrays, threads: int, swap: Swap = unchanged, dtype: Any = None
) -> Job:
    torch.set_num_threads(threads)
    module = swap(build_module(row, inputs).to(dtype=dtype).eval())
    x, state = _time_major(inputs["x"], dtype), _state(row, inputs, dtype)

    def run() -> Any:
        with torch.inference_mode():
            return module(x, state)

    return Job(run, lambda out: _outputs(row, *out))


train_bf16, infer_bf16 = partial(train, dtype=torch.bfloat16), partial(infer, dtype=torch.bfloat16)


def infer_int8(row: Recurrent, inputs: Arrays, threads: int) -> Job:
    if row.cell == "rnn":
        raise Unsupported("quantize_dynamic leaves nn.RNN as it is")
    quantise = torch.ao.quantization.quantize_dynamic
    return infer(row, inputs, threads, lambda module: quantise(torch.nn.Sequential(module))[0])


def _loss_job(function: Callable[..., Any], names: list[str], inputs: Arrays, threads: int) -> Job:
    """`function(targets, *named inputs)` with its gradients, on positions flattened beforehand."""
    torch.set_num_threads(threads)
    targets = torch.tensor(inputs["targets"]).flatten()
    tensors = [torch.tensor(inputs[name]) for name in names]
    leaves = [leaf.requires_grad_() for leaf in (tensors[0].flatten(0, 1), *tensors[1:])]

    def run() -> Any:
        value = function(targets, *leaves)
        return value, torch.autograd.grad(value, leaves)

    def results(out: Any) -> dict[str, Any]:
        grads = [grad.reshape_as(tensor) for grad, tensor in zip(out[1], tensors, strict=True)]
        return {"loss": out[0].detach(), **gradients(names, grads)}

    return Job(run, results)


def loss(row: Loss, inputs: Arrays, threads: int, swap: Swap = unchanged) -> Job:
    def function(targets: Any, logits: Any) -> Any:
        return F.cross_entropy(logits, targets)

    return _loss_job(swap(function), ["logits"], inputs, threads)


def linear_loss(row: LinearLoss, inputs: Arrays, threads: int, swap: Swap = unchanged) -> Job:
    def function(targets: Any, x: Any, weight: Any, bias: Any) -> Any:
        return F.cross_entropy(F.linear(x, weight, bias), targets)

    return _loss_job(swap(function), ["x", "weight", "bias"], inputs, threads)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # It stops compiling a function after a few shapes.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"compile_threads": 1})


loss_compiled = partial(loss, swap=_compile)
linear_loss_compiled = partial(linear_loss, swap=_compile)


def linear_loss_chunked(row: LinearLoss, inputs: Arrays, threads: int) -> Job:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise Unsupported(f"PyTorch {torch.__version__} has no chunked linear_cross_entropy")
    options = torch.nn.LinearCrossEntropyOptions()  # Without options it is the unfused form.

    def function(targets: Any, x: Any, weight: Any, bias: Any) -> Any:
        return F.linear_cross_entropy(x, weight, targets, linear_bias=bias, options=options)

    return _loss_job(function, ["x", "weight", "bias"], inputs, threads)


def char_model(row: CharModel, inputs: Arrays, threads: int) -> Job:
    torch.set_num_threads(threads)
    lstm = build_module(row.stack, inputs)
    dtype = lstm.weight_hh_l0.dtype
    one_hots = [F.one_hot(_time_major(t), row.classes).to(dtype) for t in inputs["tokens"]]
    return _training_job(row, inputs, one_hots, torch.nn.Identity(), lstm)


def embedded_model(row: EmbeddedModel, inputs: Arrays, threads: int, swap: Swap = unchanged) -> Job:
    torch.set_num_threads(threads)
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(inputs["embedding"]), freeze=False)
    tokens = list(map(_time_major, inputs["tokens"]))
    return _training_job(row, inputs, tokens, embedding, swap(build_module(row.stack, inputs)))


def _training_job(row: CharModel, inputs: Arrays, xs: list[Any], embed: Any, lstm: Any) -> Job:
    weight, bias = (torch.tensor(inputs[name], requires_grad=True) for name in ("weight", "bias"))
    params = {**dict(lstm.named_parameters()), "weight": weight, "bias": bias}
    params.update(embed.named_parameters(prefix="embedding"))
    adam = torch.optim.Adam(params.values(), row.learning_rate, fused=True)
    flat_targets = [_time_major(targets).flatten() for targets in inputs["targets"]]
    batches = itertools.cycle(zip(xs, flat_targets, strict=True))
    state = None

    def step() -> Any:
        nonlocal state
        x, targets = next(batches)
        y, (h, c) = lstm(embed(x), state)
        state = h.detach(), c.detach()
        value = F.cross_entropy(F.linear(y.flatten(0, 1), weight, bias), targets)
        adam.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(params.values(), row.max_norm)
        adam.step()
        return value

    def read(value: Any) -> dict[str, Any]:
        grads = gradients(params, [param.grad.numpy() for param in params.values()])
        return {"loss": value.item(), **grads}

    return training_job(step, read)
