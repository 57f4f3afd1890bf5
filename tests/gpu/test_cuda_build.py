"""With FASTRNN_CUDA unset, the package builds whatever the state of the CUDA toolchain.

CMake and nvcc are the real ones, but our sources compile to empty objects.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest

from fastrnn import _gpu

ROOT = Path(__file__).parents[2]
PYBIND11 = pybind11.get_cmake_dir()
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="there is no nvcc")

LAUNCHER = """
case "$*" in *csrc/*) ;; *) exec "$@";; esac
echo "$*" >>commands
while [ "$1" != -o ]; do shift; done
"""
EMPTY_OBJECT = 'as /dev/null -o "$2"'


class Machine:
    """Its GPU is an H100 until a test writes another `nvidia-smi`."""

    def __init__(self, folder):
        self.folder, self.package = folder, folder / "fastrnn"
        self.script("nvidia-smi", "echo 9.0")
        path = [folder, os.environ["PATH"], Path(sys.executable).parent]
        self.variables = {"PATH": os.pathsep.join(map(str, path))}
        self.compile("CXX", EMPTY_OBJECT)
        self.compile("CUDA", EMPTY_OBJECT)

    def script(self, name, text):
        (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / name).chmod(0o755)
        return str(self.folder / name)

    def compile(self, language, text):
        launcher = self.script(language, LAUNCHER + text)
        self.variables[f"CMAKE_{language}_COMPILER_LAUNCHER"] = launcher

    def install(self, **variables):
        python = f"-DPython_EXECUTABLE={sys.executable}"
        for arguments in [
            ["-S", ROOT, "-B", "build", "-GNinja", python, f"-Dpybind11_DIR={PYBIND11}"],
            ["--build", "build"],
            ["--install", "build", "--prefix", "."],
        ]:
            subprocess.run(
                ["cmake", *arguments], cwd=self.folder, env=self.variables | variables, check=True
            )
        assert any(self.package.glob("_cpu*.so"))

    def error(self, **variables):
        """What asking for CUDA raises afterwards."""
        self.install(**variables)
        assert not any(self.package.glob("_cuda*"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_gpu, "is_built", lambda: False)
            patch.setattr(_gpu, "_NOTE", self.package / _gpu._NOTE.name)
            with pytest.raises(RuntimeError, match="has no CUDA") as error:
                _gpu.extension.__wrapped__()
        return " ".join(str(error.value).split())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "report", ["7.0", "Driver/library version mismatch\nNVML library version: 580.9"]
)
def test_an_old_gpu_or_a_broken_nvidia_smi(machine, report):
    machine.script("nvidia-smi", f"echo '{report}'")
    assert machine.error().endswith(" ".join(report.split()))


def test_a_bad_cudacxx(machine):
    assert "/no/such/nvcc" in machine.error(CUDACXX="/no/such/nvcc")


@needs_nvcc
def test_an_nvcc_that_rejects_the_host_compiler(machine):
    machine.script("nvcc", f'exec {NVCC} -Xcompiler -U__GNUC__,-D__GNUC__=99 "$@"')
    assert "unsupported GNU version" in machine.error()


@needs_nvcc
def test_a_bad_cudaarchs(machine):
    assert "compute_999" in machine.error(CUDAARCHS="999")


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize(
    ("compiler", "message"),
    [("echo internal compiler error; exit 1", "internal compiler"), ('echo [ >"$2"', "ld")],
    ids=["compiling", "linking"],
)
def test_a_failure_after_the_trial_compile(machine, compiler, message):
    machine.compile("CUDA", compiler)
    assert f" {message} " in machine.error()


@pytest.mark.slow
@needs_nvcc
def test_an_nvcc_older_than_the_gpu_builds_ptx(machine):
    machine.script("nvidia-smi", "echo 8.6; echo 7.5; echo 7.0; echo 99.0")
    machine.install()
    assert any(machine.package.glob("_cuda*.so"))
    assert not (machine.package / _gpu._NOTE.name).exists()
    commands = (machine.folder / "build/cuda/commands").read_text()
    assert "code=[compute_86,sm_86]" in commands
    assert "code=[compute_90]" in commands
    assert "code=[compute_75,sm_75]" in commands
    assert "_70" not in commands


def test_a_required_cuda_build_fails(machine):
    with pytest.raises(subprocess.CalledProcessError):
        machine.install(FASTRNN_CUDA="ON", CUDACXX="/no/such/nvcc")
