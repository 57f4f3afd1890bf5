"""Too little memory or stack, and how memory grows with a problem."""

import pytest

from processes import PEAK_MEMORY, on_linux, output

pytestmark = on_linux

CAPPED = """
import resource, threading, numpy as np, fastrnn
from pathlib import Path
fastrnn.set_num_threads(2)
layer, x = fastrnn.LSTM(8, 64, seed=0), np.ones((64, 50, 8), np.float32)
expected = layer(x)[0]

def allow(megabytes):
    used = int(Path("/proc/self/status").read_text().split("VmSize:")[1].split()[0]) << 10
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))

def view(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)

def outcome(call):
    try:
        call()
    except (MemoryError, RuntimeError, ValueError) as error:
        return f"{type(error).__name__.removeprefix('_Array')}: {error}"
    return "ok"
"""

TOO_LARGE = {
    "layer(view(1000, 10**6, 8))": "MemoryError: cannot allocate a buffer of 2.6",
    "layer(view(1000, 10**6, 8), return_sequences=False)": "MemoryError: cannot allocate",
    "layer.forward(view(100, 10**4, 8), return_sequences=False)": "MemoryError: cannot allocate",
    "layer.freeze()(view(2**28, 2**28, 8))": "MemoryError: cannot allocate",
    "layer(view(1, 2**31, 8))": "ValueError: x must have fewer than 2**31 rows and steps",
    "layer(view(2**31, 0, 8))": "ValueError: x must have fewer than 2**31 rows and steps",
    "layer(view(2**31 - 1, 0, 8))": "MemoryError: cannot allocate",
    "fastrnn.sequence_loss_with_grad(view(10**5, 10**5), np.zeros(10**5, int))": "MemoryError: can",
    "fastrnn.LSTM(8, 10**5)": "MemoryError: Unable to allocate",
    "fastrnn.LSTM(2**26, 2**26)": "MemoryError: Unable to allocate",
    "fastrnn.LSTM(8, 2**26 + 1)": "ValueError: hidden_size must lie between 1 and 67108864",
    "fastrnn.LSTM(8, 8, 4097)": "ValueError: num_layers must lie between 1 and 4096",
}


def test_a_size_that_overflows_or_does_not_fit_raises_and_harms_nothing():
    code = f"""
        allow(500)
        for call in {list(TOO_LARGE)}:
            print(outcome(lambda: eval(call)))
            assert np.array_equal(layer(x)[0], expected)
    """
    for line, start in zip(output(code, CAPPED).splitlines(), TOO_LARGE.values(), strict=True):
        assert line.startswith(start)


def test_memory_may_run_out_anywhere_in_a_call():
    """As the cap rises, the failure moves through results, scratch, threads and their scratch."""
    code = """
        big = fastrnn.LSTM(8, 256, 2, bidirectional=True, seed=0)
        def train():
            y, _, tape = big.forward(x[:, :4])
            return big.backward(tape, y).x
        fastrnn.set_num_threads(8)
        results, failures = [], 0
        for megabytes in range(1, 200, 3):
            allow(megabytes)
            failures += outcome(lambda: results.append(train())) != "ok"
            if len(results) == 5:
                break
        allow(4000)
        print(failures > 0, [np.array_equal(result, train()) for result in results].count(True))
    """
    assert output(code, CAPPED) == "True 5"


def test_cached_blocks_give_way_under_a_memory_cap():
    code = """
        allow(240)
        for steps in (4000, 5000, 6000, 7000, 9000):  # y takes 64 to 150 MB
            print(outcome(lambda: layer(view(64, steps, 8), lengths=np.ones(64, int))))
    """
    assert output(code, CAPPED).splitlines() == ["ok"] * 5


@pytest.mark.parametrize("precision", ["highest", "bf16"])
def test_a_thread_with_a_small_stack_works_or_is_told_so(precision):
    """The sizes close in on the least that is accepted, which must then be enough."""
    code = f"""
        layer = fastrnn.LSTM(70, 70, layer_norm=True, precision="{precision}")
        def train():
            for x in view(8, 50, 70), view(3, 1, 70):
                y, _, tape = layer.forward(x)
                layer.backward(tape, y)
                fastrnn.linear_sequence_loss_with_grad(y, y[0], None, np.zeros(y.shape[:2], int))
        for kilobytes in range(128, 513, 8):
            threading.stack_size(kilobytes << 10)
            thread = threading.Thread(target=lambda: print(outcome(train)))
            thread.start()
            thread.join()
    """
    outcomes = output(code, CAPPED).splitlines()
    assert "threading.stack_size" in outcomes[0]
    assert outcomes[-1] == "ok"
    assert all(line == "ok" or "KiB of stack" in line for line in outcomes)


@pytest.mark.parametrize(
    "call",
    [
        "layer.backward(layer.forward(view(16, 200 * scale, 32))[2])",
        "layer.backward(layer.forward(view(16 * scale, 200, 32))[2])",
        "fastrnn.sequence_loss_with_grad(view(500, 10**4 * scale), np.zeros(500, int))",
    ],
    ids=["steps", "batch", "classes"],
)
def test_ten_times_the_size_takes_at_most_ten_times_the_memory(call):
    code = f"""
        fastrnn.set_num_threads(2)
        layer, before = fastrnn.LSTM(32, 128), peak_megabytes()
        for scale in (1, 10):
            {call}
            print(peak_megabytes() - before)
    """
    small, both = map(float, output(code, CAPPED + PEAK_MEMORY).split())
    assert both - small < 10 * (small + 4)  # the small call may reuse a few megabytes
