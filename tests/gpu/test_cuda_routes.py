"""The shapes, precisions and schedules that reach each branch of the CUDA kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
import fastrnn
from devices import PERSISTENT, CudaBackend
from fastrnn import reference
from helpers import (
    HOST,
    assert_close,
    assert_same,
    comparison,
    pairs,
    random_loss_problem,
    random_problem,
)

PRECISIONS = {"highest": 0, "tf32": 2.0**-11, "bf16": 2.0**-8}  # the rounding of an operand
SCHEDULES = [emulator.FORWARD, emulator.REVERSE, 2, 3]

each_persistent_route = pytest.mark.parametrize("name", PERSISTENT)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def check(cuda, layer, problem, name=None):
    """Forward and backward against the reference, on the route of this name."""
    got, expected = cuda.run(layer, **problem), HOST.run(reference.Layer(layer), **problem)
    taken = cuda.extension.last_routes()
    if name == "cluster" and taken[0] != name and not cuda.emulated:
        pytest.skip("this GPU has no such cluster")
    assert name is None or taken == (name, name)
    if rounding := PRECISIONS[layer.config["precision"]]:
        for path, ours, exact in pairs(got, expected):
            error = np.linalg.norm(ours - exact)
            assert error <= 4 * rounding * max(np.linalg.norm(exact), 1), path
    else:
        comparison(layer, problem)(got, expected)
    return got


@each_persistent_route
@each_precision
@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru"])
def test_every_option_stays_on_a_persistent_route(cuda, name, precision, cell):
    cuda.force(route=name, slices=4, rows=3)
    rates = {"dropout": 0.2, "recurrent_dropout": 0.3, "zoneout": 0.25}
    layer = cuda.layer(cell, 5, 29, 2, bidirectional=True, precision=precision, **rates)
    problem = random_problem(layer, 5, 7, "mask", resets=True, return_cells=cell == "lstm")
    check(cuda, layer, problem, name)


@pytest.mark.parametrize("cell", ["lstm-projected", "gru"])
@pytest.mark.parametrize("hidden", [70, 300])
def test_layer_norm_over_several_warps_on_any_schedule(cuda, cell, hidden):
    """The second size gives some threads two units."""
    layer = cuda.layer(cell, 3, hidden, layer_norm=True)
    problem, results = random_problem(layer, 2, 3), []
    for schedule in SCHEDULES[:3]:
        cuda.force(schedule, route="grid")
        results.append(check(cuda, layer, problem, "stepwise"))
        assert_same(results[-1], results[0])


@each_precision
@pytest.mark.parametrize(
    ("name", "cell", "hidden", "slices", "batch"),
    [
        ("block", "lstm", 128, 1, 2),  # weights in shared memory; several tiles for a warp
        ("block", "gru", 90, 1, 2),  # a tile that begins in registers and ends in shared memory
        ("block", "tanh", 250, 1, 1),  # the most units
        ("block", "lstm", 3, 1, 61),  # the most rows
        ("cluster", "lstm", 250, 8, 8),
        ("cluster", "gru", 41, 2, 10),
        ("grid", "tanh", 300, 8, 5),  # tiles that the warps do not divide
        ("grid", "lstm", 61, 8, 27),  # more terms than threads
    ],
)
def test_the_limits_of_a_block(cuda, name, precision, cell, hidden, slices, batch):
    if precision != "bf16" and hidden > 100 and not cuda.has_hopper_memory():
        pytest.skip("the weights do not fit this GPU's shared memory")
    cuda.force(route=name, slices=slices, rows=batch)
    layer = cuda.layer(cell, 3, hidden, precision=precision)
    check(cuda, layer, random_problem(layer, batch, 3), name)


@settings(max_examples=40)
@given(
    st.sampled_from(["tanh", "lstm", "gru"]),
    st.sampled_from(list(PRECISIONS)),
    st.integers(1, 110),
    st.integers(1, 20),
    st.fixed_dictionaries(
        {
            "route": st.sampled_from(PERSISTENT),
            "slices": st.integers(1, 8),
            "laps": st.none() | st.integers(1, 3),
            "rows": st.none() | st.integers(1, 20),
            "schedule": st.integers(0, 9),
        }
    ),
    st.dictionaries(st.sampled_from(["recurrent_dropout", "zoneout"]), st.sampled_from([0.1, 0.5])),
    st.booleans(),
)
def test_any_persistent_plan(cuda, cell, precision, hidden, batch, plan, rates, cells):
    cuda.force(**plan)
    layer = cuda.layer(cell, 3, hidden, precision=precision, reverse=bool(batch % 2), **rates)
    problem = random_problem(layer, batch, 3, "lengths", return_cells=cells and cell == "lstm")
    check(cuda, layer, problem)


@each_precision
@pytest.mark.parametrize(
    ("hidden", "batch"), [(128, 64), (256, 64), (512, 64), (650, 20), (1024, 1), (1024, 32)]
)
def test_real_sizes_on_the_planned_route(cuda, precision, hidden, batch):
    if cuda.emulated:
        if (hidden, precision) not in [(650, "highest"), (1024, "bf16")] or batch == 32:
            pytest.skip("too slow to emulate")
        cuda.force(route="grid")
        emulator.configure(multiprocessors=132)
    layer = cuda.layer("lstm", 8, hidden, precision=precision)
    check(cuda, layer, random_problem(layer, batch, 2 if cuda.emulated else 40, "lengths"))


@each_persistent_route
@pytest.mark.parametrize(("precision", "laps"), [("highest", 1), ("tf32", 3), ("bf16", 2)])
def test_the_schedule_changes_no_bit(cuda, name, precision, laps):
    """On a GPU these are repeats, which a race would also set apart."""
    layer = cuda.layer("lstm", 7, 45, tokens=True, precision=precision)
    problem, results = random_problem(layer, 4 + laps, 8), []
    for schedule in SCHEDULES:
        cuda.force(schedule, route=name, slices=2, rows=5, laps=laps)
        results.append(check(cuda, layer, problem, name))
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("name", ["stepwise", *PERSISTENT])
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_nan_stays_in_its_row_and_segment_on_tensor_cores(cuda, name, precision):
    cuda.force(route=name, slices=2, rows=3)
    layer = cuda.layer("lstm", 4, 9, precision=precision)
    problem = random_problem(layer, 3, 6, reset=np.tile(np.arange(6) == 4, (3, 1)))
    clean = cuda.run(layer, **problem)
    problem["x"][1, 2, 0] = clean["y"][1, 2:4] = np.nan
    result = cuda.run(layer, **problem)
    assert_same((result["y"], result["dx"][::2]), (clean["y"], clean["dx"][::2]))


@pytest.mark.parametrize("name", ["cluster", "grid"])
def test_a_refused_launch_falls_back_to_steps(emulated, name):
    cuda = CudaBackend("emulated")
    cuda.force(route=name, slices=2)
    emulator.configure(refuses=True)
    layer = cuda.layer("lstm", 4, 20, 2)
    check(cuda, layer, random_problem(layer, 3, 5), "stepwise")


@pytest.mark.parametrize("slices", [3, 11, 16])
@pytest.mark.parametrize("precision", ["highest", "bf16"])
def test_clusters_of_any_size(cuda, slices, precision):
    cuda.force(route="cluster", slices=slices)
    if cuda.emulated:
        emulator.configure(multiprocessors=16)
    layer = cuda.layer("gru", 3, 8 * slices - 1, precision=precision)
    check(cuda, layer, random_problem(layer, 3, 4), "cluster")
    assert [plan["slices"] for plan in cuda.extension.last_plans()] == [slices] * 2


@pytest.mark.parametrize("options", [{}, {"zoneout": 0.2, "precision": "bf16"}], ids=str)
def test_more_sheets_of_mail_than_a_thread_polls_at_once(cuda, options):
    """Each pass has ten, and the last is partly empty."""
    cuda.force(route="grid", slices=38, rows=31)
    if cuda.emulated:
        emulator.configure(multiprocessors=38)
    layer = cuda.layer("tanh", 3, 300, **options)
    check(cuda, layer, random_problem(layer, 31, 3), "grid")
    assert [(plan["slices"], plan["rows"]) for plan in cuda.extension.last_plans()] == [
        (38, 31)
    ] * 2


@each_persistent_route
@pytest.mark.parametrize("padding", ["lengths", "mask"])
def test_tasks_that_end_early_leave_zeros(cuda, name, padding):
    """Each takes two rows, and the second has no live step."""
    cuda.force(route=name, slices=2, rows=1, laps=2)
    layer = cuda.layer("gru", 3, 9, 2, bidirectional=True)
    lengths = np.array([2, 4, 0, 0, 7, 1, 3])
    given = {"lengths": lengths, "mask": np.arange(7) < lengths[:, None]}[padding]
    check(cuda, layer, random_problem(layer, 7, 7) | {padding: given}, name)


def test_the_grid_route_rounds_its_mail_without_a_bias(cuda, rng):
    """With W_hh = 1, each step would add to it."""
    cuda.force(route="grid", slices=2)
    layer = cuda.layer("relu", 1, 64, bias=False)
    layer.load_params({"weight_ih_l0": np.zeros((64, 1)), "weight_hh_l0": np.eye(64)})
    state = rng.uniform(1, 2, (1, 16, 64)).astype(np.float32)
    _, final = cuda.call(layer, np.zeros((16, 2, 1)), state)
    places = (final - state) * 2.0**23
    assert set(np.unique(places)) == {-1, 0, 1}
    assert abs(places.mean()) < 0.1


@pytest.mark.parametrize("tokens", [3, 700, 2**12 - 2, 2**12 - 1])
@pytest.mark.parametrize("schedule", SCHEDULES[:2])
def test_the_gradient_of_few_and_of_many_tokens_on_any_schedule(cuda, tokens, schedule):
    """The first layer has several tiles of rows, and the last two fill the sort's bits."""
    cuda.force(schedule, route="stepwise")
    layer = cuda.layer("lstm", tokens, 65 if tokens == 3 else 2, tokens=True)
    check(cuda, layer, random_problem(layer, 200 if tokens < 1000 else 9, 4, "lengths"))


def check_loss(cuda, problem):
    got = cuda.call(fastrnn.sequence_loss_with_grad, **problem)
    logits = problem["logits"]
    exact = reference.sequence_loss_with_grad(**problem)
    assert_close(got, exact, logits.dtype, logits.shape[-1], floor=0.1)
    return got


@pytest.mark.parametrize("classes", [130, 1030, 2100, 9001, 70001])
def test_the_loss_on_each_size_of_team(cuda, dtype, classes):
    """The last size overflows shared memory."""
    problem = random_loss_problem((2, 3), classes, dtype, reduction="none", label_smoothing=0.1)
    results = []
    for schedule in SCHEDULES[:3]:
        cuda.force(schedule)
        results.append(check_loss(cuda, problem))
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("reduction", ["mean", "per_sequence", "per_step"])
@pytest.mark.parametrize("schedule", SCHEDULES[:2])
def test_a_reduction_over_several_blocks(cuda, reduction, schedule):
    cuda.force(schedule)
    check_loss(cuda, random_loss_problem((2, 4500), 3, "float64", reduction=reduction))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("classes", [1, 7, 67, 5003])
def test_the_loss_on_16_bit_logits(cuda, half, classes):
    half = np.dtype(getattr(pytest.importorskip("ml_dtypes"), half, half))
    problem = random_loss_problem((3, 4), classes, "float32", reduction="sum", dloss=None)
    logits = problem.pop("logits").astype(half)
    loss, grad = cuda.call(fastrnn.sequence_loss_with_grad, logits, **problem)
    exact_loss, exact = reference.sequence_loss_with_grad(logits.astype(float), **problem)
    assert_close(loss, exact_loss, "float32", classes, floor=4)
    assert grad.dtype == half
    rounding = 2.0**-8 if half.name == "bfloat16" else 2.0**-11
    np.testing.assert_allclose(grad.astype(float), exact, rtol=1.01 * rounding, atol=1e-6)


@pytest.mark.parametrize("shift", range(4))
def test_the_loss_into_an_out_of_another_alignment(cuda, shift):
    problem = random_loss_problem((2, 3), 37, "float32")
    expected = check_loss(cuda, problem)
    space = cuda.put(np.full((2, 3, 41), 7, np.float32))
    logits, out = cuda.put(problem.pop("logits")), space[:, :, shift : shift + 37]
    fastrnn.sequence_loss_with_grad(logits, **problem, out=out)
    margins = (0, 0), (0, 0), (shift, 4 - shift)
    assert_same(cuda.get(space), np.pad(expected[1], margins, constant_values=7))


def probe(cuda, values):
    gpu = fastrnn._cupy.device_named("cuda")
    with gpu.current():
        return cuda.get(cuda.extension.probe(cuda.put(values), gpu))


def test_the_primitives_match_the_emulators(cuda, request, rng):
    values = rng.standard_normal((32, 8)).astype(np.float32)
    values[:6, 0] = 1 + 2.0 ** -np.array([8, 11, 11, 7, 10, 24]) * [1, 1, 3, 1.5, 0.5, 1]  # ties
    got = probe(cuda, values)
    request.getfixturevalue("emulated")
    expected = probe(CudaBackend("emulated"), values)
    assert_same(got[:, :6], expected[:, :6])
    np.testing.assert_allclose(got[:, 6:], expected[:, 6:], rtol=2e-6, atol=1e-5)

    x = values[:, 0]
    assert_same(got[:, 2], x.astype(np.float16).astype(np.float32))
    assert_same(got[:, 3], x[np.arange(32) ^ 5])
    functions = np.stack([np.exp(x), 1 / (1 + np.exp(-x)), np.tanh(x)], axis=1)
    np.testing.assert_allclose(got[:, 6:9], functions, rtol=1e-6)
