"""Very long, very wide, very large and very small."""

import numpy as np
import pytest

import fastrnn
from fastrnn import reference
from helpers import (
    CELLS,
    assert_close,
    assert_same,
    each_cell,
    leaves,
    map_arrays,
    random_problem,
)

SATURATING = [cell for cell in CELLS if cell != "relu"]


def assert_halves_make_the_whole(whole, halves, sequence_axis, state, dh0):
    first, second = halves
    local = {
        name: np.concatenate([first[name], second[name]], sequence_axis) for name in ("y", "dx")
    }
    local |= {"state": state, "dh0": dh0}
    assert_close({name: whole[name] for name in local}, local, "float32", terms=30)
    total = {name: grad + second["dparams"][name] for name, grad in first["dparams"].items()}
    assert_close(whole["dparams"], total, "float32", terms=65536)


@pytest.fixture(params=["tanh", "lstm", "gru"])
def costly_cell(request, backend):
    if getattr(backend, "emulated", False) and request.param != "tanh":
        pytest.skip("the emulator is slow, and all cells share their loops over rows and steps")
    return request.param


def test_a_very_long_sequence_equals_two_chained_halves(backend, costly_cell):
    layer = backend.layer(costly_cell, 3, 5)
    problem = random_problem(layer, 1, 65536)
    x, dy = np.split(problem["x"], 2, axis=1), np.split(problem["dy"], 2, axis=1)
    _, middle = backend.call(layer, x[0], problem["state"])
    second = backend.run(layer, x[1], middle, dy[1], problem["dstate"])
    first = backend.run(layer, x[0], problem["state"], dy[0], second["dh0"])
    whole = backend.run(layer, **problem)
    assert_halves_make_the_whole(whole, (first, second), 1, second["state"], first["dh0"])


def test_a_very_large_batch_equals_two_half_batches(backend, costly_cell):
    layer = backend.layer(costly_cell, 3, 5)
    problem = random_problem(layer, 65536, 2)

    def run(rows):
        states = map_arrays(lambda s: s[:, rows], {k: problem[k] for k in ("state", "dstate")})
        return backend.run(layer, x=problem["x"][rows], dy=problem["dy"][rows], **states)

    halves = run(slice(32768)), run(slice(32768, None))
    state, dh0 = (np.concatenate([half[k] for half in halves], -2) for k in ("state", "dh0"))
    if costly_cell == "lstm":
        state, dh0 = tuple(state), tuple(dh0)
    assert_halves_make_the_whole(run(slice(None)), halves, 0, state, dh0)


@pytest.mark.parametrize("cell", SATURATING)
@pytest.mark.parametrize("size", [50, 1e4, 1e30])
def test_huge_preactivations_saturate_the_gates(backend, dtype, cell, size, rng):
    layer = backend.layer(cell, 4, 19, dtype=dtype)
    bias = layer.params["bias_ih_l0"]
    bias[...] = backend.put(rng.choice([-size, size], bias.shape))
    problem = random_problem(layer, 3, 5)
    assert all(np.isfinite(array).all() for array in leaves(backend.run(layer, **problem)).values())
    backend.check(layer, problem)


def test_tanh_is_accurate_over_its_whole_range(backend, dtype):
    """The error is relative: an absolute bound would say nothing about small activations."""
    layer = backend.layer("tanh", 1, 1, bias=False, dtype=dtype)
    layer.params["weight_ih_l0"][...] = 1
    x = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 20, 4000), [np.inf]])
    x = np.concatenate([x, -x]).astype(dtype).reshape(-1, 1, 1)
    y, _ = backend.call(layer, x)
    np.testing.assert_allclose(y, reference.Layer(layer)(x)[0], rtol=4 * np.finfo(dtype).eps)


def test_relu_has_no_gradient_at_zero(backend):
    layer = backend.layer("relu", 4, 6, bias=False)
    result = backend.run(layer, np.zeros((3, 5, 4)), dy=np.ones((3, 5, 6)))
    assert not result["dx"].any()


@pytest.mark.parametrize("cell", ["gru", "gru-reset-before"])
def test_a_saturated_update_gate_keeps_the_state(backend, dtype, cell, rng):
    layer = backend.layer(cell, 4, 6, dtype=dtype)
    layer.params["bias_ih_l0"][6:12] = 100
    ones = np.ones((1, 3, 6), dtype)
    assert_same(backend.call(layer, rng.standard_normal((3, 100, 4)), ones)[1], ones)


@each_cell
@pytest.mark.pairwise
def test_a_nan_spreads_along_its_row_only(backend, route, cell):
    layer = backend.layer(cell, 4, 6, 2)
    problem = random_problem(layer, 3, 5)
    clean = backend.run(layer, **problem)
    problem["x"][1, 2, 3], clean["y"][1, 2:] = np.nan, np.nan
    result = backend.run(layer, **problem)
    assert_same((result["y"], result["dx"][::2]), (clean["y"], clean["dx"][::2]))


def test_calls_leave_denormals_switched_on(backend, route):
    def denormals_work():
        # Compared as bits: a processor that treats denormals as zeros compares them so too.
        return (np.finfo(np.float32).tiny / np.float32(2)).view(np.uint32) != 0

    layer = backend.layer("lstm", 4, 6)
    x, targets = np.ones((3, 5, 4), np.float32), np.zeros((3, 5), int)
    for call in [
        lambda: backend.call(layer, x),
        lambda: backend.call(layer.freeze(), x),
        lambda: backend.run(layer, x),
        lambda: backend.call(fastrnn.sequence_loss_with_grad, x, targets),
        lambda: backend.call(fastrnn.linear_sequence_loss_with_grad, x, x[0], None, targets),
    ]:
        call()
        assert denormals_work()


@pytest.mark.huge
def test_more_than_two_to_the_31_logits(rng):
    """Needs 9 GB of memory."""
    rows, classes = 2**15 + 4, 2**16
    logits, targets = np.zeros((rows, classes), np.float32), rng.integers(classes, size=rows)
    logits[-4:] = rng.standard_normal((4, classes))
    expected = fastrnn.sequence_loss_with_grad(logits[-4:], targets[-4:], reduction="none")
    loss, dlogits = fastrnn.sequence_loss_with_grad(logits, targets, reduction="none", out=logits)
    assert_same((loss[-4:], dlogits[-4:]), expected)


@pytest.mark.huge
def test_more_than_two_to_the_31_logits_on_a_device(cuda, rng):
    """Needs 5 GB. The other rows are ignored, which spares the emulator their arithmetic."""
    rows, classes = 2**15 + 4, 2**16
    logits, targets = cuda.cupy.empty((rows, classes), "float16"), np.full(rows, -100)
    logits[-4:] = cuda.put(rng.standard_normal((4, classes)))
    targets[-4:] = rng.integers(classes, size=4)
    expected = cuda.call(
        fastrnn.sequence_loss_with_grad, logits[-4:], targets[-4:], reduction="none"
    )
    loss, dlogits = fastrnn.sequence_loss_with_grad(logits, targets, reduction="none", out=logits)
    assert_same(map_arrays(cuda.get, (loss[-4:], dlogits[-4:])), expected)
