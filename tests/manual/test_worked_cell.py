"""The cell of docs/adding-a-cell.md builds, and computes what the page says."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest

from helpers import run_python

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "adding-a-cell.md").read_text("utf-8")

CHECK = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import numpy as np
from fastrnn import Layer
from helpers import assert_layer_gradients_match_differences, random_problem
{python}
layer, rng = UpdateGate(3, 5, dtype="float64"), np.random.default_rng(0)
layer.load_params({{name: rng.uniform(-1, 1, p.shape) for name, p in layer.params.items()}})
w, u, b, c = layer.params.values()
x, h = rng.standard_normal((2, 4, 3)), np.zeros((2, 5))
for t in range(4):
    z, n = np.split(x[:, t] @ w.T + b + h @ u.T + c, 2, axis=1)
    z = 1 / (1 + np.exp(-z))
    h = (1 - z) * np.tanh(n) + z * h
np.testing.assert_allclose(layer(x)[1][0], h, atol=1e-12)

options = dict(bidirectional=True, layer_norm=True, zoneout=0.3, recurrent_dropout=0.3, seed=0)
layer = UpdateGate(2, 4, dtype="float64", **options)
assert_layer_gradients_match_differences(layer, random_problem(layer, 3, 4, "mask", resets=True))
"""


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    csrc = shutil.copytree(ROOT / "csrc", tmp_path_factory.mktemp("cell") / "csrc")
    (csrc / "cells" / "update_gate.h").write_text(block("cpp"), "utf-8")
    include, old, new = (line[1:] for line in block("diff").splitlines())
    listed = (csrc / "cells" / "cells.h").read_text("utf-8")
    assert old in listed
    listed = listed.replace(old, new).replace("#include", f"{include}\n#include", 1)
    (csrc / "cells" / "cells.h").write_text(listed, "utf-8")
    return csrc


def compile_together(csrc, files, *options):
    """As one file and unoptimised, which takes a fraction of a real build's time."""
    text = "".join(f'#include "{file}"\n' for file in files)
    command = ["c++", "-std=c++20", *options, f"-I{csrc}", "-xc++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_it_runs_on_the_cpu(sources, tmp_path):
    package = shutil.copytree(ROOT / "python" / "fastrnn", tmp_path / "fastrnn")
    folders = ("api", "core", "platform", "cpu", "bindings")
    files = [file for folder in folders for file in sorted((sources / folder).rglob("*.cpp"))]
    files = [file for file in files if file.parent.name != "windows"]
    compile_together(
        sources,
        [file for file in files if not file.name.startswith(("bf16", "integer", "cuda"))],
        *("-shared", "-fPIC", "-DFASTRNN_TABLE=kTable_baseline", "-o", package / "_cpu.so"),
        *(f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))),
    )
    paths = f"import sys; sys.path[:0] = {[str(tmp_path), str(ROOT / 'tests' / 'support')]}"
    process = run_python("-c", paths + CHECK.format(python=block("python")))
    assert process.returncode == 0, process.stderr


def test_cudas_kernels_take_it(sources):
    kernels = [f"cuda/rnn/{name}.cu" for name in ("persistent_forward", "persistent_backward")]
    compile_together(sources, kernels, "-fsyntax-only", f"-I{ROOT / 'tests' / 'emulator'}")
