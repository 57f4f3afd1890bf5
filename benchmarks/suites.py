"""The suites: which kind of row each one times, and who competes in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec

from . import agreement
from .allocators import ALLOCATORS, DEFAULT
from .rows import (
    Arrays,
    CellLoop,
    CharModel,
    CustomCell,
    EmbeddedModel,
    JaxJob,
    KerasJob,
    LinearLoss,
    Loss,
    Penalised,
    Ragged,
    Recurrent,
    Row,
    WholeJob,
    WithOption,
)
from .variants import Variant, keras_back_ends, only_one, unrolls

OURS = "fastrnn"
_PACKAGE = f"{__package__}.contenders"


def missing(packages: Iterable[str]) -> list[str]:
    return [package for package in packages if find_spec(package) is None]


@dataclass(frozen=True)
class Contender:
    name: str
    function: str  # "module:name" of a function (row, inputs, threads) -> Job
    packages: tuple[str, ...]
    threads: int | None = None  # In place of the run's own number.
    variants: Callable[[Row], list[Variant]] = only_one
    allocators: tuple[str, ...] = ALLOCATORS

    def function_of(self, variant: Variant) -> str:
        name = self.function.partition(":")[2]
        return f"{_PACKAGE}.{variant.module}:{name}" if variant.module else self.function


@dataclass(frozen=True)
class Suite:
    title: str
    kind: type
    sizes: str  # What --shape takes.
    products: int  # Matrix products for each one of the forward pass.
    contenders: tuple[Contender, ...]  # The first is ours.
    baseline: str = ""  # The name of what our jobs' `baseline` is.
    exact: str = ""  # A function like a contender's. If given, errors are measured against it.
    tolerance: Callable[[Row], float] = agreement.narrow_tolerance  # Of those errors.
    difference: Callable[[Arrays, Arrays, str], str | None] = agreement.difference
    like_for_like: bool = False  # Also report the speed-up with all under the default allocator.
    on_gpu: bool = False  # Each row of its kind then becomes an `OnGpu` for each precision.


# name: its module under contenders/, the ending of its functions' names, the packages it needs
_CONTENDERS = {
    "torch": ("pytorch", "", ("torch",)),
    "torch-chunked": ("pytorch", "_chunked", ("torch",)),
    "torch-compiled": ("pytorch", "_compiled", ("torch",)),
    "torch-loop": ("pytorch_loop", "", ("torch",)),
    "jax": ("jax_scan", "", ("jax",)),
    "jax-unhoisted": ("jax_scan", "_unhoisted", ("jax",)),
    "keras": ("keras_jax", "", ("keras", "jax")),
    "onnxruntime": ("onnx_runtime", "", ("onnxruntime", "onnx")),
    "openvino": ("open_vino", "", ("openvino", "onnx")),
}
_SCANS = ("jax", "jax-unhoisted")
_FRAMEWORKS = ("torch", *_SCANS, "keras")


def _ours(module: str, function: str, *packages: str) -> Contender:
    return Contender(
        OURS, f"{_PACKAGE}.{module}:{function}", (OURS, *packages), allocators=(DEFAULT,)
    )


def _against(function: str, *peers: str) -> tuple[Contender, ...]:
    def peer(name: str) -> Contender:
        module, ending, packages = _CONTENDERS[name]
        variants = keras_back_ends if name == "keras" else only_one
        if module == "jax_scan" and function in ("train", "infer", "whole_job"):
            variants = unrolls
        return Contender(name, f"{_PACKAGE}.{module}:{function}{ending}", packages, None, variants)

    return _ours("ours", function), *map(peer, peers)


def _against_torch_nn(
    function: str, module: str = "pytorch", ours: str = ""
) -> tuple[Contender, ...]:
    """The same PyTorch code, with and without a line of `fastrnn.torch`."""
    plain = Contender("torch", f"{_PACKAGE}.{module}:{function}", ("torch",))
    return _ours("accelerated", ours or function, "torch"), plain


def _cells(title: str, products: int, function: str, ours: str = "") -> Suite:
    contenders = _against_torch_nn(function, "pytorch_cells", ours)
    return Suite(title, CellLoop, "T,B,I,H", products, contenders)


def _jobs(title: str, ours: str = "") -> Suite:
    contenders = _against_torch_nn("whole_job", "whole_jobs", ours)
    return Suite(
        title, WholeJob, "", 0, contenders, difference=agreement.job_difference, like_for_like=True
    )


SUITES = {
    "train": Suite(
        "Forward plus backward",
        Recurrent,
        sizes="T,B,I,H,L",
        products=3,
        contenders=_against("train", *_FRAMEWORKS),
    ),
    "infer": Suite(
        "Inference",
        Recurrent,
        sizes="T,B,I,H,L",
        products=1,
        contenders=_against("infer", *_FRAMEWORKS, "onnxruntime", "openvino"),
    ),
    "options": Suite(
        "Forward plus backward with each option",
        WithOption,
        sizes="T,B,I,H,L",
        products=3,
        contenders=_against("with_option", "torch-loop", "keras"),
        baseline="plain",
    ),
    "loss": Suite(
        "Cross-entropy with its gradient",
        Loss,
        sizes="T,B,V",
        products=3,
        contenders=_against("loss", "torch", "torch-compiled", "jax"),
    ),
    "linear-loss": Suite(
        "Linear layer and cross-entropy with their gradients",
        LinearLoss,
        sizes="T,B,H,V",
        products=3,
        contenders=_against("linear_loss", "torch", "torch-chunked", "torch-compiled", "jax"),
    ),
    "char-model": Suite(
        "One training step of a character model",
        CharModel,
        sizes="T,B,H,V,L",
        products=3,
        contenders=_against("char_model", "torch"),
    ),
    "torch": Suite(
        "Forward plus backward through fastrnn.torch",
        Recurrent,
        sizes="T,B,I,H,L",
        products=3,
        contenders=_against_torch_nn("train"),
    ),
    "torch-packed": Suite(
        "Forward plus backward through fastrnn.torch, bidirectional, on a PackedSequence",
        Ragged,
        sizes="T,B,I,H,L",
        products=3,
        contenders=_against_torch_nn("packed"),
    ),
    "torch-step": Suite(
        "One training step of a PyTorch language model",
        EmbeddedModel,
        sizes="T,B,H,V,L",
        products=3,
        contenders=_against_torch_nn("embedded_model"),
    ),
    "jax": Suite(
        "Forward plus backward through fastrnn.jax",
        Recurrent,
        sizes="T,B,I,H,L",
        products=3,
        contenders=(_ours("ours_jax", "train", "jax"), *_against("train", *_SCANS)[1:]),
        baseline="NumPy",
    ),
    "cells": _cells(
        "A loop over a torch.nn cell and its backward pass, under the switch", 3, "train_cell"
    ),
    "cells-infer": _cells(
        "A loop over a torch.nn cell in inference, under the switch", 1, "infer_cell"
    ),
    "cells-swapped": _cells(
        "A loop over a cell and its backward pass, after accelerate",
        3,
        "train_cell",
        "train_swapped_cell",
    ),
    "cells-frozen": _cells(
        "A loop over a cell in inference, after freeze", 1, "infer_cell", "infer_frozen_cell"
    ),
    "scan": Suite(
        "Forward plus backward of custom cells, in PyTorch",
        CustomCell,
        "T,B,I,H",
        3,
        (
            _ours("custom_torch", "scanned", "torch"),
            Contender("torch", f"{_PACKAGE}.custom_torch:eager", ("torch",)),
            Contender("torch-scripted", f"{_PACKAGE}.custom_torch:scripted", ("torch",)),
        ),
        difference=agreement.corner_difference,
    ),
    "scan-jax": Suite(
        "Forward plus backward of custom cells, in JAX",
        CustomCell,
        "T,B,I,H",
        3,
        (
            _ours("custom_jax", "scanned", "jax"),
            *(
                Contender(
                    name,
                    f"{_PACKAGE}.custom_jax:train{_CONTENDERS[name][1]}",
                    ("jax",),
                    variants=unrolls,
                )
                for name in _SCANS
            ),
        ),
        difference=agreement.corner_difference,
    ),
    "scan-built-in": Suite(
        "Forward plus backward of torch.nn's cells under Scan, against our own layers",
        Recurrent,
        "T,B,I,H,L",
        3,
        (
            _ours("custom_torch", "as_custom", "torch"),
            replace(_ours("accelerated", "train", "torch"), name="built-in", allocators=ALLOCATORS),
        ),
    ),
    "penalty": Suite(
        "The gradient of a penalty on the input's gradient",
        Penalised,
        "T,B,I,H,L",
        3,
        _against_torch_nn("penalty"),
    ),
    "jobs": _jobs("Whole PyTorch jobs, with and without fastrnn's one line"),
    "recipes": _jobs(
        "Whole PyTorch jobs, with and without the one line and the two recipes", "job_with_recipes"
    ),
}


def _on_gpu(name: str, function: str = "train") -> Suite:
    theirs = f"{_PACKAGE}.on_gpu:{function}"
    peer = Contender("torch", theirs, ("torch",), allocators=(DEFAULT,))
    return replace(
        SUITES[name],
        contenders=(_ours("on_gpu", f"{function}_ours", "torch"), peer),
        exact=f"{theirs}_exact",
        tolerance=agreement.gpu_tolerance,
        on_gpu=True,
    )


GPU_SUITES = {
    "gpu": _on_gpu("train"),
    "gpu-infer": _on_gpu("infer", "infer"),
    "gpu-loss": _on_gpu("loss"),
    "gpu-linear-loss": _on_gpu("linear-loss"),
}


def _keras_jobs(backend: str) -> Suite:
    def variants(row: Row) -> list[Variant]:
        return [Variant(options=(("backend", backend),))]

    ours = _ours("keras_jobs", "switched", "keras", backend)
    plain = Contender("keras", f"{_PACKAGE}.keras_jobs:whole_job", ("keras", backend))
    return replace(
        SUITES["jobs"],
        title=f"Keras's fit on its {backend} back end, with and without the switch",
        kind=KerasJob,
        contenders=(replace(ours, variants=variants), replace(plain, variants=variants)),
    )


JOB_SUITES = {
    "torch": SUITES["jobs"],
    **{f"keras-{backend}": _keras_jobs(backend) for backend in ("tensorflow", "jax", "torch")},
    "jax": replace(
        SUITES["jobs"],
        title="Whole JAX jobs, with fastrnn.jax and with a scan",
        kind=JaxJob,
        contenders=(_ours("ours_jax", "whole_job", "jax"), *_against("whole_job", *_SCANS)[1:]),
    ),
}


def _rounded(name: str, precision: str, *peers: str, theirs: str = "") -> Suite:
    """The peers run in `theirs`, if they lack the precision."""
    return replace(
        SUITES[name],
        title=f"{SUITES[name].title} with {precision} products",
        contenders=(
            _ours("ours", f"{name}_{precision}"),
            *_against(f"{name}_{theirs or precision}", *peers)[1:],
        ),
        baseline="float32",
        exact=_ours("ours", f"{name}_float64").function,
    )


ROUNDED_SUITES = {
    ("train", "tf32"): _rounded("train", "tf32", "torch", theirs="bf16"),
    ("train", "bf16"): _rounded("train", "bf16", "torch"),
    ("infer", "tf32"): _rounded("infer", "tf32", "torch", "openvino", theirs="bf16"),
    ("infer", "bf16"): _rounded("infer", "bf16", "torch", "openvino"),
    ("infer", "int8"): _rounded("infer", "int8", "torch", "onnxruntime"),
}
