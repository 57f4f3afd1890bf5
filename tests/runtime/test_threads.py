"""The task pool: repeatable results, concurrent callers, fork and the GIL."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastrnn
from fastrnn import _cpu
from helpers import HOST, assert_same, build, each_cell, random_problem


@pytest.fixture
def threaded():
    _cpu.override_plan(grain=1)
    fastrnn.set_num_threads(3)


@each_cell
@pytest.mark.pairwise
def test_a_call_repeats_bit_for_bit(backend, route, cell, sizes):
    layer = backend.layer(cell, *sizes[:2], 2, bidirectional=True, dropout=0.2)
    problem = random_problem(layer, *sizes[2:], padding="lengths")
    first = backend.run(layer, **problem)
    for _ in range(1 if getattr(backend, "emulated", False) else 3):  # it has one schedule
        assert_same(backend.run(layer, **problem), first)


@pytest.mark.parametrize("split", ["rows", "units", "pipeline"])
@pytest.mark.parametrize("threads", [1, 2, 5, 17])
def test_any_number_of_threads(split, threads):
    fastrnn.set_num_threads(threads)
    _cpu.override_plan(split=split, grain=1, min_lines=1)
    assert fastrnn.get_num_threads() == fastrnn.build_info()["threads"] == threads
    layer = build("lstm", 9, 70, 2)
    HOST.check(layer, random_problem(layer, 11, 4))


@pytest.mark.parametrize("split", ["rows", "units", "pipeline"])
def test_a_caller_that_has_stopped_sharing_gets_the_same_bits(threaded, split):
    _cpu.override_plan(split=split, grain=1, min_lines=1, chunk_rows=20)
    layer = build("lstm", 9, 70, 2)
    problem = random_problem(layer, 5, 30)
    shared = HOST.run(layer, **problem)
    _cpu.stop_sharing(True)
    try:
        assert_same(HOST.run(layer, **problem), shared)
    finally:
        _cpu.stop_sharing(False)


def test_four_threads_share_one_layer(threaded, rng):
    layer = build("lstm", 4, 18, 2, dropout=0.2)
    frozen = layer.freeze()
    problems = [random_problem(layer, 3, steps, "lengths") for steps in range(1, 21)]

    def run(i):
        return HOST.run(layer, **problems[i]), frozen(problems[i]["x"])

    serial = [run(i) for i in range(len(problems))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: assert_same(run(i), serial[i]), rng.integers(20, size=2000)))


def test_the_thread_count_may_change_during_calls(threaded):
    layer = build("gru", 4, 40)
    problem = random_problem(layer, 9, 6)

    def run(i):
        fastrnn.set_num_threads(1 + i % 4)
        HOST.check(layer, problem)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(40)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_result(threaded):
    layer = build("lstm", 9, 35, 2)
    problem = random_problem(layer, 13, 6)
    expected = HOST.run(layer, **problem)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(HOST.run(layer, **problem), expected), daemon=True
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("name", ["call", "frozen", "forward", "backward", "loss", "linear_loss"])
def test_python_runs_while_a_kernel_does(name, monkeypatch):
    """Python is told never to switch threads, so the watcher runs only if the GIL is given up.

    NumPy gives it up too, for large arrays, so only time inside the extension counts.
    """
    layer, x = build("lstm", 256, 256), np.ones((20, 20, 256), np.float32)
    frozen, tape, targets = layer.freeze(), layer.forward(x)[2], np.zeros((20, 20), int)
    call = {
        "call": lambda: layer(x),
        "frozen": lambda: frozen(x),
        "forward": lambda: layer.forward(x),
        "backward": lambda: layer.backward(tape, x),
        "loss": lambda: fastrnn.sequence_loss_with_grad(x, targets),
        "linear_loss": lambda: fastrnn.linear_sequence_loss_with_grad(x, x[0], None, targets),
    }[name]
    in_kernel, seen, done = False, threading.Event(), threading.Event()

    def flagged(function):
        def wrapper(*arguments, **options):
            nonlocal in_kernel
            in_kernel = True
            result = function(*arguments, **options)
            in_kernel = False
            return result

        return wrapper

    for owner in [_cpu, *(value for value in vars(_cpu).values() if isinstance(value, type))]:
        for key in vars(owner).keys() & {"forward", "backward", "loss", "linear_loss"}:
            monkeypatch.setattr(owner, key, flagged(getattr(owner, key)))

    def watch():
        while not done.wait(1e-4):
            if in_kernel:
                seen.set()

    watcher, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(2000):
            call()
            if seen.is_set():
                break
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert seen.is_set()
