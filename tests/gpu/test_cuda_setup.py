"""What CUDA needs in order to run, and the programs that check and time it."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import emulator
import fastrnn
import gpu_check
from devices import has_gpu
from fastrnn import _cupy, _gpu, train
from helpers import run_python

ROOT = Path(__file__).parents[2]

load_extension = _gpu.extension.__wrapped__


def environment(**variables):
    paths = [*map(str, gpu_check.IMPORT_PATH), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables


def run_emulated(*arguments):
    process = run_python("-m", *arguments, env=environment())
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_without_the_build(monkeypatch):
    monkeypatch.setattr(_gpu, "is_built", lambda: False)
    monkeypatch.setattr(_gpu, "extension", load_extension)
    with pytest.raises(RuntimeError, match="FASTRNN_CUDA=ON"):
        fastrnn.GRU(4, 6, device="cuda")


def test_without_cupy(emulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="pip install cupy"):
        fastrnn.GRU(4, 6).to("cuda")


def test_without_cublas(emulated, monkeypatch):
    def find(name):
        raise FileNotFoundError(name)

    monkeypatch.setitem(sys.modules, "fastrnn._cuda", emulated)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(RuntimeError, match="pip install cuda-pathfinder"):
        load_extension()
    finder = SimpleNamespace(
        load_nvidia_dynamic_lib=find, DynamicLibNotFoundError=FileNotFoundError
    )
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", finder)
    with pytest.raises(RuntimeError, match="needs cuBLAS"):
        load_extension()


@pytest.mark.skipif(not _gpu.is_built(), reason="this installation has no CUDA")
@pytest.mark.skipif(has_gpu() or Path("/dev/nvidiactl").exists(), reason="there is a driver")
@pytest.mark.parametrize(("driver", "found"), [(None, "none"), (11080, "that for CUDA 11")])
def test_a_cuda_build_without_its_driver_runs_on_the_cpu(tmp_path, driver, found):
    if driver:
        code = f"int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}"
        command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
        subprocess.run(command, input=code, text=True, check=True)
    process = run_python("-m", "fastrnn", env=environment(LD_LIBRARY_PATH=str(tmp_path)))
    assert process.returncode == 0, process.stderr
    assert "cuda: True" in process.stdout
    assert re.search(rf"not checked: .* needs the driver for CUDA \d+ .* {found}", process.stdout)


@pytest.mark.parametrize(
    ("capability", "message"), [(70, "7.0, and fastrnn needs 7.5"), (86, "8.6, .* CUDAARCHS=86")]
)
def test_a_gpu_without_kernels_is_named(emulated, capability, message):
    emulator.configure(capability=capability)
    x = emulator.cupy.asarray(np.ones((2, 3, 4)))
    for call in (fastrnn.GRU(4, 6, device="cuda"), lambda x: fastrnn.sequence_loss(x[0], [0] * 3)):
        with pytest.raises(RuntimeError, match=f"cuda:0 has compute capability {message}"):
            call(x)


@pytest.mark.parametrize("first_is_used", [False, True])
def test_work_on_the_second_gpu_leaves_the_first_as_it_was(emulated, first_is_used):
    if first_is_used:
        emulator.cupy.empty(1, "float32")
    layer = fastrnn.GRU(4, 6, tokens=True, dropout=0.5, num_layers=2, device="cuda:1")
    y, _, tape = layer.forward([[0, 1]])
    for work in [
        lambda: layer.freeze()([[0, 1]]),
        lambda: layer.to("cpu"),
        lambda: fastrnn.sequence_loss(y, [[0, 1]]),
        lambda: train.Adam([layer]).step([layer.backward(tape, y)]),
    ]:
        with ThreadPoolExecutor() as new_thread:  # which starts on the first GPU
            new_thread.submit(work).result()
    assert [emulated.has_context(ordinal) for ordinal in (0, 1)] == [first_is_used, True]
    assert emulator.cupy.cuda.Device().id == (0 if first_is_used else 1)


def test_cuda_cases_fail_without_the_emulator_unless_it_is_left_out():
    code = "import emulator, pytest; emulator.is_built = lambda: False; exit(pytest.main())"
    test = (
        f"{ROOT}/tests/gpu/test_cuda_calls.py",
        "-k",
        "own_device or unknown_device",
        "-m",
        "not gpu",
    )
    for left_out, outcome in [("0", "run `make emulator`"), ("1", " skipped")]:
        process = run_python("-c", code, *test, env=environment(FASTRNN_NO_EMULATOR=left_out))
        assert outcome in process.stdout
        assert (process.returncode == 0) == (left_out == "1")


def test_a_part_of_the_gpu_check_that_runs_out_of_time_shows_its_failures(tmp_path, monkeypatch):
    started, report = tmp_path / "started", tmp_path / "report.xml"
    (tmp_path / "test_slow.py").write_text(
        "import time\ndef test_wrong(): 1 / 0\n"
        f"def test_slow(): open({str(started)!r}, 'w'); time.sleep(99)"
    )

    def wait_until_the_slow_test(processes, deadline):
        while not started.exists() and processes[0].poll() is None:
            time.sleep(0.01)
        monkeypatch.undo()

    monkeypatch.setattr(gpu_check, "wait", wait_until_the_slow_test)
    outcome = gpu_check.run([[sys.executable, "-m", "pytest", tmp_path, "--junitxml", report]], 0)
    assert outcome == "FAILED: out of time"
    assert "ZeroDivisionError" in report.read_text()


def test_only_needed_commands_fail_a_part_of_the_gpu_check():
    deadline = time.monotonic() + 60
    assert gpu_check.run([["true"], gpu_check.Optional(["false"])], deadline) == "passed"
    assert gpu_check.run([["false"], gpu_check.Optional(["true"])], deadline) == "FAILED"


def test_the_self_check_covers_each_route(emulated):
    output = run_emulated("emulator", "fastrnn")
    for route in ("stepwise", "block", "cluster", "grid"):
        for precision in ("float32", "tf32", "bf16"):
            assert f"cuda {route} {precision}: ok" in output


@pytest.mark.slow
def test_a_rehearsal_of_the_gpu_check(emulated):
    output = run_emulated("gpu_check", "--emulate")
    for part in list(gpu_check.SHARES)[1:]:
        assert f"{part}: passed" in output


def test_the_emulator_reports_an_access_outside_the_arrays(emulated):
    with pytest.raises(RuntimeError, match="out-of-bounds read"):
        emulated.probe(None, _cupy.device_named("cuda"))
