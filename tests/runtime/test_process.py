"""What needs a fresh interpreter: imports, environment variables and peak memory."""

import math
import os

import pytest

from devices import CPU_FEATURES
from fastrnn import _cpu, _runtime
from helpers import run_python
from processes import PEAK_MEMORY, on_linux, output


def test_importing_needs_only_numpy_and_keeps_denormals():
    code = """
        import sys, numpy as np
        before = set(sys.modules)
        import fastrnn
        new = {name.partition(".")[0] for name in set(sys.modules) - before}
        new = {name for name in new if getattr(sys.modules[name], "__spec__", None)}
        print(*sorted(new - sys.stdlib_module_names - {"numpy"}))
        print((np.finfo(np.float32).tiny / np.float32(2)).view(np.uint32) != 0)
    """
    assert output(code).splitlines() == ["fastrnn", "True"]


def test_the_instruction_sets_are_those_that_numpy_finds():
    needs = {"avx512": ["AVX512DQ", "AVX512VL"], "avx2": ["AVX2", "FMA3"], "baseline": []}
    found = [isa for isa, names in needs.items() if all(map(CPU_FEATURES.get, names))]
    assert _cpu.available_isas() == found


@pytest.mark.parametrize("cap", [None, *_cpu.available_isas()])
def test_the_best_instruction_set_under_the_cap_is_chosen(cap):
    variables = {"FASTRNN_ISA": cap} if cap else {}
    chosen = output("import fastrnn; print(fastrnn.build_info()['isa'])", **variables)
    assert chosen == (cap or _cpu.available_isas()[0])


def test_an_unknown_cap_is_reported():
    process = run_python("-c", "import fastrnn", env=os.environ | {"FASTRNN_ISA": "avx3"})
    assert "FASTRNN_ISA" in process.stderr


def test_the_thread_count_respects_omp_num_threads():
    assert output("import fastrnn; print(fastrnn.get_num_threads())", OMP_NUM_THREADS="1") == "1"


@on_linux
def test_the_thread_count_respects_the_cpus_of_the_process():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import fastrnn
        print(fastrnn.get_num_threads())
    """
    assert output(code) == "1"


V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, math.inf),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/named/outside", {"cpu.max": "200000 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "80000 10000", "job/step/cpu.max": "40000 10000"}, 4),
        ("1:cpu:/", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "-1"}, math.inf),
        ("1:cpu:/docker/0a1b", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "150000"}, 2),
        ("2:cpuset:/\n1:cpu,cpuacct:/job", V1_PERIOD | {"cpu/job/cpu.cfs_quota_us": "300000"}, 3),
        ("2:cpuset:/job\n1:cpu:/", V1_PERIOD | {"cpu/job/cpu.cfs_quota_us": "300000"}, math.inf),
    ],
)
def test_the_quota_is_the_least_among_the_cgroups_of_the_process(tmp_path, groups, files, cores):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _runtime._cpu_quota(tmp_path) == cores


def test_the_thread_count_respects_the_quota(monkeypatch):
    monkeypatch.setattr(_runtime, "_cpu_quota", lambda: 1)
    assert _runtime._default_threads() == 1


@on_linux
def test_the_linear_loss_never_holds_all_logits():
    code = """
        fastrnn.set_num_threads(2)
        x, weight = np.ones((100, 200, 4), np.float32), np.ones((10_000, 4), np.float32)
        before = peak_megabytes()
        fastrnn.linear_sequence_loss_with_grad(x, weight, None, np.zeros((100, 200), int))
        print(peak_megabytes() - before)
    """
    assert float(output(code, PEAK_MEMORY)) < 80  # the logits would take 800


TRAINING_STEPS = {
    "numpy": """
        layer, x = fastrnn.LSTM(8, 32), np.ones((8, 50, 8), np.float32)

        def train(steps):
            y, _, tape = layer.forward(x[:, :steps])
            layer.backward(tape, y)
            layer.freeze()(x[:, :steps])
    """,
    "torch": """
        import torch, fastrnn.torch
        module, x = fastrnn.torch.LSTM(8, 32), torch.ones(50, 8, 8)

        def train(steps):
            torch.autograd.grad(module(x[:steps])[0].sum(), list(module.parameters()))
    """,
}


@on_linux
@pytest.mark.parametrize("front_end", TRAINING_STEPS)
def test_memory_levels_off_under_calls_of_random_length(front_end):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        peaks = []
        with ThreadPoolExecutor(4) as pool:
            for lengths in np.random.default_rng(0).integers(1, 51, (4, 500)):
                list(pool.map(train, lengths))
                peaks.append(peak_megabytes())
        print(np.diff(peaks).min())  # threads may meet at a new peak, but not in every round
    """
    growth = float(output(TRAINING_STEPS[front_end] + code, PEAK_MEMORY))
    assert growth < 2.5  # leaking only y would take 12
