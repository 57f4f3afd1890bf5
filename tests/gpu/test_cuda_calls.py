"""Where arrays may be, bad values on the device, copies between devices, streams and graphs."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import emulator
import fastrnn
from devices import PERSISTENT, CudaBackend
from fastrnn import _cupy, reference, train
from helpers import (
    HOST,
    assert_close,
    assert_same,
    build,
    comparison,
    leaves,
    map_arrays,
    pairs,
    random_loss_problem,
    random_problem,
)

LOSSES = {None: "sequence_loss_with_grad", 6: "linear_sequence_loss_with_grad"}
each_loss = pytest.mark.parametrize("hidden", LOSSES, ids=["logits", "linear"])


def call_with_host_arrays(cuda, function, problem, on_host):
    placed = {k: v if k in on_host else map_arrays(cuda.put, v) for k, v in problem.items()}
    return map_arrays(cuda.get, function(**placed))


@pytest.mark.parametrize("padding", ["lengths", "mask"])
@pytest.mark.parametrize("on_host", ["x", "lengths mask reset", "x lengths mask reset"])
def test_tokens_and_padding_may_stay_on_the_host(cuda, padding, on_host):
    """The tokens take a copy through pinned memory or, as under capture, two launches."""
    layer = cuda.layer("gru", 4, 3, tokens=True, time_major=True)
    problem = random_problem(layer, 700, 6, padding, resets=True)
    problem = {k: problem[k] for k in ("x", padding, "reset")}
    expected = cuda.call(layer, **problem)
    problem["reset"] = np.asfortranarray(problem["reset"])

    def call(**arguments):
        with (
            emulator.capture() if cuda.emulated and padding == "mask" else contextlib.nullcontext()
        ):
            return layer(**arguments)

    assert_same(call_with_host_arrays(cuda, call, problem, on_host.split()), expected)


@each_loss
@pytest.mark.parametrize(
    "on_host", ["targets", "weights dloss", "lengths", "targets weights lengths dloss"]
)
def test_the_criterion_may_stay_on_the_host(cuda, hidden, on_host):
    cuda.force(chunk_rows=4)
    problem = random_loss_problem((7, 5), 9, "float32", hidden, reduction="none", time_major=True)
    got = call_with_host_arrays(cuda, getattr(fastrnn, LOSSES[hidden]), problem, on_host.split())
    assert_close(got, getattr(reference, LOSSES[hidden])(**problem), "float32", terms=50)
    problem["weights"][...] = 0
    got = call_with_host_arrays(cuda, getattr(fastrnn, LOSSES[hidden]), problem, on_host.split())
    assert not any(array.any() for array in leaves(got).values())


@pytest.mark.parametrize(("precision", "rounding"), [("tf32", 2.0**-11), ("bf16", 2.0**-8)])
@pytest.mark.parametrize(("classes", "hidden"), [(9, 6), (67, 16)])
def test_the_linear_loss_at_a_lower_precision(cuda, precision, rounding, classes, hidden):
    cuda.force(chunk_rows=4)
    problem = random_loss_problem((7, 5), classes, "float32", hidden, reduction="none")
    problem["precision"] = precision
    got = cuda.call(fastrnn.linear_sequence_loss_with_grad, **problem)
    for path, ours, exact in pairs(got, reference.linear_sequence_loss_with_grad(**problem)):
        error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
        assert error < 4 * rounding, path
        assert error > rounding / 100 or not cuda.emulated, path


def test_a_large_product_with_odd_sides(cuda):
    problem = random_loss_problem((16, 16), 1029, "float32", 260)
    got = cuda.call(fastrnn.linear_sequence_loss_with_grad, **problem)
    for path, ours, exact in pairs(got, reference.linear_sequence_loss_with_grad(**problem)):
        assert np.linalg.norm(ours - exact) < 1e-5 * np.linalg.norm(exact), path


def message_of(function, *arguments, **options):
    with pytest.raises((TypeError, ValueError)) as error:
        function(*arguments, **options)
    return error.type, str(error.value)


@pytest.mark.parametrize(
    "bad",
    [{"x": [[0, 4]]}, {"lengths": [3]}, {"lengths": [-1]}, {"mask": [[1, 2]]}, {"reset": [1]}],
    ids=str,
)
def test_a_layers_host_arrays_get_the_cpus_errors(cuda, bad):
    layer, arguments = build("gru", 4, 6, tokens=True), {"x": [[0, 1]]} | bad
    assert message_of(layer.to("cuda"), **arguments) == message_of(layer, **arguments)


@each_loss
@pytest.mark.parametrize(
    "bad", [{"targets": [[0, 7]]}, {"weights": [[1, -1]]}, {"lengths": [3]}], ids=str
)
def test_a_losss_host_arrays_get_the_cpus_errors(cuda, hidden, bad):
    problem = random_loss_problem((1, 2), 7, "float32", hidden, ragged=False)
    problem |= {"targets": [[0, 1]]} | bad
    loss = getattr(fastrnn, LOSSES[hidden])
    assert message_of(cuda.call, loss, **problem) == message_of(loss, **problem)


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("length", [-1, 6, 2**40])
def test_a_bad_length_on_the_device_gives_nan_in_its_row(cuda, tokens, length):
    layer = cuda.layer("lstm", 4, 6, 2, bidirectional=True, tokens=tokens)
    problem = random_problem(layer, 3, 5, "lengths")
    expected = cuda.run(layer, **problem)["y"]
    problem["lengths"][1], expected[1] = length, np.nan
    assert_same(cuda.run(layer, **problem)["y"], expected)


@pytest.mark.parametrize("token", [-1, 4, 2**32, 2**62])
def test_a_bad_token_on_the_device_gives_nan_in_its_row(cuda, token):
    layer = cuda.layer("gru", 4, 6, tokens=True)
    problem = random_problem(layer, 3, 5)
    expected = cuda.run(layer, **problem)["y"]
    problem["x"][1, 2], expected[1, 2:] = token, np.nan
    assert_same(cuda.run(layer, **problem)["y"], expected)


@each_loss
@pytest.mark.parametrize(
    ("name", "value"),
    [("targets", 7), ("targets", -(2**40)), ("lengths", 6), ("lengths", -1), ("weights", -1)],
)
def test_a_bad_criterion_on_the_device_gives_nan_in_its_row(cuda, hidden, name, value):
    problem = random_loss_problem((3, 5), 7, "float32", hidden, reduction="per_sequence")

    def run():
        loss, grads = cuda.call(getattr(fastrnn, LOSSES[hidden]), **problem)
        return loss, grads.x if hidden else grads

    clean = run()
    problem[name][1] = value
    for got, expected in zip(run(), clean, strict=True):
        assert np.isnan(got[1]).any()
        assert_same(got[::2], expected[::2])


def test_views_and_other_types_on_the_device(cuda):
    layer = cuda.layer("lstm", 4, 6, bidirectional=True)
    problem = random_problem(layer, 3, 5, "mask")
    expected = cuda.run(layer, **problem)
    arguments = map_arrays(cuda.put, problem) | {
        "x": cuda.put(problem["x"][::-1].repeat(2, axis=1))[::-1, ::2],
        "dy": cuda.put(problem["dy"].T.astype(np.float64, order="C")).T,
        "mask": cuda.put(problem["mask"].astype(np.int32)),
    }
    assert_same(cuda.run(layer, **arguments), expected)


def test_other_mixes_of_places_are_refused(cuda):
    on_cpu, x, targets = build("gru", 4, 6), np.zeros((3, 5, 4), np.float32), np.zeros((3, 5), int)
    on_gpu, moved = on_cpu.to("cuda"), cuda.put(x)
    spoilt = on_cpu.to("cuda")
    spoilt.params["bias_hh_l0"] = on_cpu.params["bias_hh_l0"]
    for name, call in [
        ("x", lambda: on_gpu(x)),
        ("x", lambda: on_cpu(moved)),
        ("state", lambda: on_gpu(moved, np.zeros((1, 3, 6)))),
        ("dy", lambda: on_gpu.backward(on_gpu.forward(moved)[2], np.zeros((3, 5, 6)))),
        ("bias_hh_l0", lambda: spoilt(moved)),
        ("targets", lambda: fastrnn.sequence_loss(x, cuda.put(targets))),
        ("out", lambda: fastrnn.sequence_loss_with_grad(moved, targets, out=x)),
        ("x", lambda: fastrnn.linear_sequence_loss(x, moved[0], None, targets)),
        ("x", lambda: train.Linear(4, 2, device="cuda")(x)),
        ("target", lambda: train.mse_loss_with_grad(moved, x)),
    ]:
        with pytest.raises(TypeError, match=rf"\b{name}\b"):
            call()


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:99", 0, None])
def test_an_unknown_device(cuda, device):
    with pytest.raises(ValueError, match="device"):
        fastrnn.GRU(4, 6, device=device)


def test_a_layer_runs_on_its_own_device_whichever_is_current(emulated):
    cuda, original = CudaBackend("emulated"), build("lstm", 4, 6)
    x = np.ones((3, 5, 4))
    here, layer = cuda.put(x), original.to("cuda:1")
    with cuda.cupy.cuda.Device(1):
        there = cuda.put(x)
    for y, _ in (layer(there), layer.freeze()(there)):
        assert y.device.id == 1
        assert_close(_cupy.to_host(y), original(x)[0], "float32", terms=30)
    assert {param.device.id for param in layer.freeze().params.values()} == {1}
    assert_same(layer.to("cpu").params, original.params)
    with pytest.raises(ValueError, match="x must be on cuda:1, got cuda:0"):
        layer(here)
    assert cuda.cupy.cuda.Device().id == 0


def test_layers_move_copy_and_load(cuda):
    on_cpu = fastrnn.LSTM(4, 6, 2, dropout=0.5, seed=3)
    on_gpu = fastrnn.LSTM(4, 6, 2, dropout=0.5, seed=3, device="cuda")
    assert_same(map_arrays(cuda.get, on_gpu.params), on_cpu.params)
    problem = random_problem(on_cpu, 3, 5) | {"seed": None}
    twins = [on_cpu.to("cuda"), copy.deepcopy(on_gpu), pickle.loads(pickle.dumps(on_gpu))]
    back, expected = on_gpu.to("cpu"), HOST.run(on_cpu, **problem)
    assert_same(HOST.run(back, **problem), expected)
    for twin in twins:
        assert twin.config == on_gpu.config
        comparison(twin, problem)(cuda.run(twin, **problem), expected)

    source = build("lstm", 4, 6, 2)
    on_gpu.load_params(source.params)
    on_cpu.load_params(on_gpu.params)
    assert_same(on_cpu.params, source.params)
    frozen = on_gpu.freeze()
    frozen.params["weight_hh_l0"][...] = 0
    assert_same(cuda.call(frozen, problem["x"]), cuda.call(on_gpu, problem["x"]))


@pytest.mark.parametrize("name", PERSISTENT)
def test_a_frozen_layer_packs_again_only_for_another_plan(cuda, name):
    layer = cuda.layer("lstm", 4, 20, 2, bidirectional=True)
    frozen = layer.freeze()
    for batch, slices in (3, 2), (3, 2), (9, 3), (1, 3), (1, 2):
        cuda.force(route=name, slices=slices, rows=batch)
        x = random_problem(layer, batch, 3)["x"]
        assert_same(cuda.call(frozen, x), expected := cuda.call(layer, x))
        assert cuda.extension.last_routes()[0] == name
    frozen._params["weight_hh_l1"][...] = 0  # only a new packing would see this
    assert_same(cuda.call(frozen, x), expected)
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(cuda.call, frozen, x).result()[0] != expected[0]).any()


@pytest.mark.parametrize("captured", [0, 1])
def test_a_captured_call_shares_no_packed_weights_with_another(emulated, captured):
    cuda = CudaBackend("emulated")
    cuda.force(route="cluster")
    frozen, x = cuda.layer("gru", 4, 20).freeze(), cuda.put(np.ones((2, 3, 4), np.float32))
    ys = []
    for call in range(2):
        with emulator.capture() if call == captured else contextlib.nullcontext():
            ys.append(frozen(x)[0])
        frozen._params["weight_hh_l0"][...] = 0
    assert (cuda.get(ys[0]) != cuda.get(ys[1])).any()


def test_to_onnx_takes_a_layer_on_the_device(cuda):
    pytest.importorskip("onnx")
    from fastrnn.convert import to_onnx

    layer = build("gru", 4, 6, 2)
    assert to_onnx(layer.to("cuda")) == to_onnx(layer.to("cuda").freeze()) == to_onnx(layer)


def test_training_equals_the_cpus(cuda, rng):
    """The emulator has a second GPU, which is not the current one."""
    device = "cuda:1" if cuda.emulated else "cuda"
    tokens, target = rng.integers(9, size=(3, 5)), rng.standard_normal((3, 5, 2))

    def losses(device, put):
        options = {"seed": 0, "dtype": "float64", "device": device}
        layers = train.Embedding(9, 4, **options), fastrnn.GRU(4, 6, **options)
        table, rnn, head = layers = *layers, train.Linear(6, 2, **options)
        optimisers = train.Adam(layers, 0.01), train.RMSProp(layers, 0.01)
        for step in range(4):
            x, table_tape = table.forward(put(tokens) if step % 2 else tokens)
            h, _, rnn_tape = rnn.forward(x)
            y, head_tape = head.forward(h)
            loss, dy = train.mse_loss_with_grad(y, put(target))
            grads = [head.backward(head_tape, dy)]
            grads.insert(0, rnn.backward(rnn_tape, grads[0].x))
            grads.insert(0, table.backward(table_tape, grads[0].x))
            train.clip_grad_norm(grads, 0.1)
            optimisers[step // 2].step(grads)
            yield float(_cupy.to_host(loss))

    expected, place = list(losses("cpu", np.asarray)), _cupy.device_named(device)
    np.testing.assert_allclose(list(losses(device, place.put)), expected, rtol=1e-9)


def test_an_embedding_gives_nan_for_a_bad_token_on_the_device(cuda):
    y = cuda.call(train.Embedding(3, 2, device="cuda"), np.array([-1, 2, 3]))
    assert np.isnan(y).tolist() == [[True] * 2, [False] * 2, [True] * 2]


def test_threads_may_share_a_layer(cuda):
    layer = cuda.layer("lstm", 4, 20, 2)
    problems = [random_problem(layer, 3, steps) for steps in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        results = tuple(pool.map(lambda problem: cuda.run(layer, **problem), problems))
    assert_same(results, tuple(cuda.run(layer, **problem) for problem in problems))


each_mask = pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])


def training_step(layer, x, **options):
    y, _, tape = layer.forward(x, lengths=[5, 2, 4], **options)
    loss, dy = fastrnn.sequence_loss_with_grad(y, np.ones((3, 5), int))
    return y, loss, layer.backward(tape, dy).params


@each_mask
def test_under_capture_nothing_waits_and_drawn_seeds_advance(emulated, option):
    cuda = CudaBackend("emulated")
    layer, x = cuda.layer("lstm", 4, 6, 2, **{option: 0.5}), cuda.put(np.ones((3, 5, 4)))
    drawn = copy.deepcopy(layer._rng).bit_generator.random_raw()
    with emulator.capture():
        captured = training_step(layer, x), training_step(layer, x, seed=5)
    expected = training_step(layer, x, seed=drawn + 1), training_step(layer, x, seed=5)
    assert_same(*map_arrays(cuda.get, (captured, expected)))


@pytest.mark.parametrize("name", ["stepwise", "block", "cluster", "grid"])
@pytest.mark.parametrize("seed", [5, None])
@each_mask
def test_a_captured_graph_replays_on_new_input(cuda, name, seed, option, rng):
    if cuda.emulated:
        pytest.skip("the emulator has no graphs")
    cuda.force(route=name, slices=2)
    cupy, layer = cuda.cupy, cuda.layer("lstm", 4, 20, 2, **{option: 0.5})
    x, pool = cuda.put(np.zeros((3, 5, 4), np.float32)), cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.using_allocator(pool.malloc):
            training_step(layer, x, seed=seed)
            stream.begin_capture()
            results = training_step(layer, x, seed=seed)
            graph = stream.end_capture()
        x[...] = cuda.put(rng.standard_normal(x.shape))
        replays = []
        for _ in range(2):
            graph.launch(stream)
            replays.append(map_arrays(cuda.get, results))
        if seed is None:
            assert not np.array_equal(replays[0][0], replays[1][0])
        else:
            expected = map_arrays(cuda.get, training_step(layer, x, seed=seed))
            assert_same(tuple(replays), (expected, expected))
