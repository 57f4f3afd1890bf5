"""Calls that meet a signal, a fork or the end of the interpreter, each in a process of its own."""

import multiprocessing

import pytest

import fastrnn
from helpers import assert_same, build, random_problem
from processes import on_linux, output

PRELUDE = """
import os, signal, sys, threading, time, numpy as np, fastrnn
from fastrnn import _cpu
if hasattr(signal, "alarm"):
    signal.alarm(60)
fastrnn.set_num_threads(2)
layer, x = fastrnn.LSTM(64, 128, seed=0), np.ones((16, 20, 64), np.float32)

def train():
    y, _, tape = layer.forward(x)
    return layer.backward(tape, y).x

expected = train()

def is_usable():
    return np.array_equal(train(), expected)

def train_in_the_background(count):
    started = threading.Barrier(count + 1)
    def forever():
        started.wait()
        while True:
            train()
            layer.freeze()(x)
            fastrnn.linear_sequence_loss(x, x[0], None, np.zeros((16, 20), int))
    for _ in range(count):
        threading.Thread(target=forever, daemon=True).start()
    started.wait()

def in_a_child(check):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(not check())
    return os.wait()[1] == 0

def thread_count():
    return len(os.listdir("/proc/self/task"))

# Takes no memory, and minutes to go through.
def endless(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)

def infer_for_long():
    layer(endless(4, 10**6, 64), return_sequences=False)

# Whether SIGINT ends the extension's call itself, and is not merely noticed after it.
def is_interrupted(call, owner=_cpu.Layer, name="forward", first=lambda: None):
    function, entered, returned = getattr(owner, name), threading.Event(), []
    def wrapper(*arguments):
        setattr(owner, name, function)
        entered.set()
        returned.extend(map(function, *zip(arguments)))  # no signal is handled between the two
        time.sleep(60)
    def handler(*_):
        first()
        raise KeyboardInterrupt
    setattr(owner, name, wrapper)
    signal.signal(signal.SIGINT, handler)
    sys.setswitchinterval(1000)  # so the sender runs only once the call has given up the GIL
    threading.Thread(target=lambda: (entered.wait(), signal.raise_signal(signal.SIGINT))).start()
    try:
        call()
    except KeyboardInterrupt:
        return not returned
"""


def holds(code):
    return output(code, PRELUDE) == "True"


@pytest.mark.parametrize(
    "call",
    [
        "infer_for_long",
        "lambda: fastrnn.sequence_loss(endless(10**6, 10**5), targets), _cpu, 'loss'",
        "lambda: fastrnn.linear_sequence_loss(rows, weight, None, targets), _cpu, 'linear_loss'",
    ],
    ids=["layer", "loss", "linear_loss"],
)
def test_ctrl_c_ends_a_long_call_and_leaves_everything_usable(call):
    assert holds(f"""
        rows, weight = endless(10**6, 64), np.ones((10**4, 64), np.float32)
        targets, results = np.zeros(10**6, int), []
        for plan in [{{"split": "rows"}}, {{"split": "units", "grain": 1}}]:
            _cpu.override_plan(**plan)
            results.append(is_interrupted({call}))
            _cpu.override_plan()
            results.append(is_usable())
        print(all(results))
    """)


def test_ctrl_c_ends_both_passes_inside_one_chunk_of_steps():
    """With very large weights, one chunk takes seconds."""
    assert holds("""
        _cpu.override_plan(chunk_rows=10**6, split="rows")
        fastrnn.set_num_threads(1)
        wide, sequence = fastrnn.RNN(1, 1024, dtype="float64", seed=0), endless(1, 5000, 1)
        y, _, tape = wide.forward(sequence)
        forward, backward = lambda: wide.forward(sequence), lambda: wide.backward(tape, y)
        print(is_interrupted(forward) and is_interrupted(backward, name="backward"))
    """)


def test_a_signal_handler_may_call_the_layer_that_it_interrupts():
    assert holds("""
        results = []
        interrupted = is_interrupted(infer_for_long, first=lambda: results.append(is_usable()))
        print(interrupted and results == [True])
    """)


@on_linux
def test_ctrl_c_works_in_a_child_that_a_second_thread_forked():
    assert holds("""
        fork = lambda: print(in_a_child(lambda: is_interrupted(infer_for_long)))
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
    """)


@on_linux
def test_a_fork_may_catch_other_threads_in_their_calls():
    assert holds("""
        train_in_the_background(3)
        print(all(in_a_child(lambda: is_usable() and thread_count() == 2) for _ in range(20)))
    """)


@on_linux
def test_children_of_a_pytorch_process_keep_to_its_thread_setting():
    """PyTorch's OpenMP workers, which fastrnn.torch has borrowed, do not exist in a child."""
    assert holds("""
        import torch, fastrnn.torch
        torch.set_num_threads(2)
        module = fastrnn.torch.LSTM(64, 128).requires_grad_(False)
        sequence = torch.randn(20, 32, 64)
        y = module(sequence)[0].numpy()

        def agrees():
            return np.array_equal(module(sequence)[0].numpy(), y)

        def in_a_worker(_):
            before = thread_count()
            return agrees() and thread_count() == before

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=in_a_worker, multiprocessing_context="fork"
        )
        long = lambda: module(torch.ones(64).expand(10**6, 4, 64), return_sequences=False)
        print(in_a_child(agrees) and all(loader) and is_interrupted(long) and agrees())
    """)


def test_a_spawned_process_gets_the_same_result():
    layer = build("lstm", 9, 35, 2)
    x = random_problem(layer, 13, 6)["x"]
    threads = (fastrnn.get_num_threads(),)
    with multiprocessing.get_context("spawn").Pool(1, fastrnn.set_num_threads, threads) as pool:
        assert_same(pool.apply(layer, (x,)), layer(x))
        assert_same(pool.apply(layer.freeze(), (x,)), layer.freeze()(x))


def test_the_interpreter_exits_while_daemon_threads_are_in_calls():
    assert holds("""
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # calls end while Python shuts down

        sys.modules["slow"] = SlowToGo()
        def forever(call):
            while True:
                call()

        loss = lambda: fastrnn.sequence_loss(x, targets)
        targets = np.zeros((16, 20), int)
        for call in infer_for_long, train, loss, lambda: layer(x):
            threading.Thread(target=forever, args=[call], daemon=True).start()
        print(all(is_usable() for _ in range(20)))
    """)


@on_linux
def test_idle_workers_sleep_until_the_interpreter_exits():
    assert holds("""
        from pathlib import Path
        before = set(os.listdir("/proc/self/task"))
        fastrnn.set_num_threads(8)
        train()
        workers = set(os.listdir("/proc/self/task")) - before

        def activity():
            texts = [Path(f"/proc/self/task/{worker}/status").read_text() for worker in workers]
            lines = [line for text in texts for line in text.splitlines()]
            return [line for line in lines if line.startswith("State") or "ctxt" in line]

        while sum("sleeping" in line for line in activity()) < len(workers):
            time.sleep(0.01)
        time.sleep(0.05)
        asleep = activity()
        time.sleep(0.3)
        print(len(workers) == 6 and activity() == asleep)
    """)
