"""Loads the CUDA extension on first use. It needs no CuPy: any library's arrays can reach it."""

import functools
import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, cast

from . import _cpu

if TYPE_CHECKING:
    from ._cuda import _Module

_MODULE = f"{__package__}._cuda"
_NOTE = Path(_cpu.__file__).with_name("_no_cuda.txt")  # cmake/cuda.cmake writes it


def is_built() -> bool:
    return importlib.util.find_spec(_MODULE) is not None


@functools.cache
def extension() -> "_Module":
    """`fastrnn._cuda`, ready to run, or a RuntimeError that says what is missing."""
    if not is_built():
        raise RuntimeError(
            "this build of fastrnn has no CUDA: on Linux, with nvcc on the PATH, reinstall it with "
            f"FASTRNN_CUDA=ON set.{_why_left_out()}"
        )
    module = cast("_Module", importlib.import_module(_MODULE))
    try:
        module.device_count()
    except RuntimeError as error:
        raise RuntimeError(
            f"fastrnn needs an NVIDIA GPU and a driver: {error}. See what nvidia-smi reports"
        ) from error
    module.load_blas(_find_cublas())
    return module


def _why_left_out() -> str:
    if not _NOTE.exists():
        return ""
    note = _NOTE.read_text("utf-8", "replace").strip()
    shown = note if len(note) <= 3000 else f"{note[:1500]}\n[see {_NOTE}]\n{note[-1500:]}"
    return f"\nWhy it was left out: {shown}"


def _find_cublas() -> str:
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")
    except ImportError as error:
        raise RuntimeError(
            "fastrnn finds cuBLAS with cuda-pathfinder: pip install cuda-pathfinder"
        ) from error
    try:
        return str(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise RuntimeError(
            "fastrnn needs cuBLAS: install the CUDA toolkit, or pip install nvidia-cublas"
        ) from error
