"""The CUDA back end under test: on the emulator, and on a GPU if there is one."""

import functools
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as CPU_FEATURES

import emulator
import fastrnn
from fastrnn import _cupy, _gpu
from helpers import Backend, build

PERSISTENT = ["block", "cluster", "grid"]

# Plans that small problems would not get by themselves, each with a schedule for the emulator.
CUDA_ROUTES = {
    "planned": ({}, 2),
    "stepwise": ({"route": "stepwise", "chunk_rows": 5}, emulator.REVERSE),
    "block": ({"route": "block", "rows": 5}, emulator.FORWARD),
    "cluster": ({"route": "cluster", "slices": 4, "rows": 2, "laps": 2}, emulator.REVERSE),
    "grid": ({"route": "grid", "slices": 3, "rows": 3, "laps": 2, "chunk_rows": 1}, 3),
}


@functools.cache
def has_gpu():
    try:
        fastrnn.GRU(1, 1, device="cuda")
    except RuntimeError:
        return False
    return True


def cuda_devices():
    """Those to test, as parameters with the marker of their name."""
    present = {"emulated": not emulator.IS_LEFT_OUT, "gpu": has_gpu()}
    return [
        pytest.param(name, marks=getattr(pytest.mark, name)) for name in present if present[name]
    ]


class CudaBackend(Backend):
    def __init__(self, name):
        self.emulated, self.extension = name == "emulated", _gpu.extension()
        self.cupy = sys.modules["cupy"]

    def force(self, schedule=emulator.FORWARD, **plan):
        self.extension.override_plan(**plan)
        if self.emulated:
            emulator.configure(schedule)

    def has_hopper_memory(self):
        limit = "MaxSharedMemoryPerBlockOptin"
        return self.emulated or self.cupy.cuda.Device().attributes[limit] >= 227 << 10

    def layer(self, *arguments, **options):
        return build(*arguments, **options).to("cuda")

    def put(self, array):
        return self.cupy.asarray(array, blocking=True) if isinstance(array, np.ndarray) else array

    def get(self, array):
        assert _cupy.is_on_gpu(array)
        assert array.flags.c_contiguous
        return array.get()[()]


def has_bf16_products(backend):
    """Asks NumPy, not the code under test."""
    if isinstance(backend, CudaBackend):
        if not backend.emulated:
            pytest.skip("cuBLAS may keep more precision than it is asked for")
        return True
    return fastrnn.build_info()["isa"] == "avx512" and CPU_FEATURES["AVX512BF16"]


def has_integer_products(precision):
    """Whether the current instruction set rounds to that precision, by NumPy's account."""
    if CPU_FEATURES["ASIMDDP"]:
        return precision == "int8"
    isa = fastrnn.build_info()["isa"]
    return isa == "avx2" or (isa == "avx512" and CPU_FEATURES["AVX512VNNI"])
