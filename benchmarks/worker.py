"""What runs inside a contender's own process: set-up, the first call, and the timed calls."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pkgutil
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from . import allocators, memory
from .contenders import Job
from .rows import Arrays, Draw, Row

# What caps each library's instruction set.
ISA_CAPS = {
    "avx2": {
        "FASTRNN_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels, and those that it compiles
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",  # PyTorch and OpenVINO
        "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    }
}
# These choose the kernels of their matrix products by themselves, whatever is set above.
UNCAPPED = ("jax", "keras", "tensorflow", "onnxruntime")
# A job and its baseline take this many rounds in each turn. Call by call, they would evict each
# other's weights from the cache.
ROUNDS = 4

Options = dict[str, Any]

_jobs: dict[str, Job] = {}  # The current row's, by variant.


def _end_with_the_parent() -> None:
    """A parent that is killed cannot close its pools."""
    multiprocessing.parent_process().join()
    os._exit(1)


def start(threads: int, isa_cap: str | None) -> None:
    """Set what the libraries read when they are imported."""
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    # XLA compiles each function once, for both allocators and for later runs like this one.
    cache = Path(__file__).parents[1] / "build" / "xla-cache" / f"{isa_cap or 'native'}-{threads}"
    os.environ.update(
        ISA_CAPS.get(isa_cap, {}),
        OMP_NUM_THREADS=str(threads),
        PJRT_NPROC=str(threads),  # JAX
        JAX_COMPILATION_CACHE_DIR=str(cache),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        TF_XLA_FLAGS=f'--tf_xla_persistent_cache_directory="{cache}"',
        TF_CPP_MIN_LOG_LEVEL="2",
        ORT_DISABLE_TELEMETRY="1",
    )
    # OpenVINO reports its own import, unless it cannot import this package.
    sys.modules["openvino_telemetry"] = None
    # The same cores for all: this also holds back a library's helper threads.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def call(function: str, *arguments: Any) -> Any:
    result = pkgutil.resolve_name(function)(*arguments)
    _wait_until_idle()
    return result


def build(name: str, function: str, options: Options, row: Row, dtype: str, threads: int) -> None:
    _jobs[name] = pkgutil.resolve_name(function)(row, row.inputs(Draw(dtype)), threads, **options)


def first_results(name: str) -> Arrays | str:
    """Or why they cannot be compared."""
    job = _jobs[name]
    results = {name: np.asarray(value) for name, value in job.results(job.run()).items()}
    _wait_until_idle()
    return job.unchecked or results


def peak_memory(function: str, options: Options, row: Row, dtype: str, threads: int) -> float:
    inputs = row.inputs(Draw(dtype))
    job = pkgutil.resolve_name(function)(row, inputs, threads, **options)
    return memory.peak_megabytes(job.run)


def screen(name: str, seconds: float) -> float:
    """A rough time, from two calls at least."""
    with _timing():
        times = _time_calls(_jobs[name].run, 0) + _time_calls(_jobs[name].run, seconds)
    return statistics.median_low(times)


def measure(name: str, seconds: float) -> tuple[list[float], list[float]]:
    """Warm up, then time single calls of the job, and of its baseline if it has one.

    Freeing a call's results is part of its time.
    """
    job = _jobs[name]
    runs, rounds = ([job.run, job.baseline], ROUNDS) if job.baseline else ([job.run], 1)
    times: tuple[list[float], list[float]] = [], []
    with _timing():
        if job.restart:  # A whole job is long enough to run once, with no warm-up.
            job.restart()
            return _time_calls(job.run, 0), []
        for _ in range(rounds):
            for run, samples in zip(runs, times, strict=False):
                _time_calls(run, seconds / rounds / 5)
                samples += _time_calls(run, seconds / rounds * 4 / 5)
    return times


def release() -> None:
    _jobs.clear()
    allocators.trim()  # Or each warm process would stay as large as its largest row.


@contextmanager
def _timing() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _wait_until_idle()


def _time_calls(run: Callable[[], Any], seconds: float) -> list[float]:
    clock, times = time.perf_counter, []
    deadline = clock() + seconds
    while True:
        begin = clock()
        run()
        end = clock()
        times.append(end - begin)
        if end >= deadline:
            return times


def _wait_until_idle() -> None:
    """Thread pools spin after their last task, and would take cores from the next contender."""
    nap = 0.012  # Longer than a scheduler tick, which is when other threads' time is counted.
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
