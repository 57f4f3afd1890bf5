"""The forms that arguments may take, and what a tape promises."""

import numpy as np
import pytest

import fastrnn
from fastrnn import reference
from helpers import (
    HOST,
    VIEWS,
    assert_layer_gradients_match_differences,
    assert_same,
    build,
    comparison,
    dense,
    each_cell,
    inference_arguments,
    leaves,
    map_arrays,
    random_problem,
)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("options", [{}, {"tokens": True, "time_major": True}], ids=["x", "tokens"])
@pytest.mark.parametrize("padding", ["lengths", "mask"])
def test_views_equal_dense_copies(backend, view, options, padding):
    layer = backend.layer("lstm", 4, 6, 2, bidirectional=True, **options)
    views = map_arrays(VIEWS[view], random_problem(layer, 3, 5, padding, resets=True))
    assert_same(backend.run(layer, **views), backend.run(layer, **map_arrays(dense, views)))


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, *(lambda a, t=t: a.astype(t) for t in ("int64", "uint8", "f2", "f8"))],
    ids=["list", "int64", "uint8", "float16", "float64"],
)
def test_numbers_of_any_type_are_cast(convert):
    layer = build("lstm", 4, 6)
    problem = random_problem(layer, 3, 5, "mask", resets=True)
    problem = map_arrays(lambda a: a if a.dtype == bool else np.abs(a).round(), problem)
    assert_same(HOST.run(layer, **map_arrays(convert, problem)), HOST.run(layer, **problem))


@pytest.mark.parametrize("integer", ["uint8", "int16", "int32", "uint64"])
def test_tokens_and_lengths_of_any_integer_type(integer):
    layer = build("gru", 4, 6, tokens=True)
    problem = random_problem(layer, 3, 5, "lengths")
    narrow = {name: problem[name].astype(integer) for name in ("x", "lengths")}
    assert_same(HOST.run(layer, **problem | narrow), HOST.run(layer, **problem))


@pytest.mark.parametrize("cell", ["lstm", "lstm-projected"])
@pytest.mark.parametrize("given", ["y", "h", "c", "nothing"])
def test_a_missing_gradient_counts_as_zeros(backend, cell, given):
    layer = backend.layer(cell, 4, 6, 2)
    problem = random_problem(layer, 3, 5)
    full = dict(zip("yhc", [problem.pop("dy"), *problem.pop("dstate")], strict=True))

    def run(stand_in):
        dy, dh, dc = (array if name == given else stand_in(array) for name, array in full.items())
        return backend.run(layer, **problem, dy=dy, dstate=(dh, dc))

    assert_same(run(lambda _: None), run(np.zeros_like))


def test_half_a_state_is_completed_with_zeros(backend):
    layer = backend.layer("lstm-projected", 4, 6, 2)
    problem = random_problem(layer, 3, 5)
    h, c = problem["state"]
    for state in [(h, None), (None, c), (None, None)]:
        backend.check(layer, problem | {"state": state})


@each_cell
def test_no_bias_and_no_state_equal_zeros(backend, cell):
    without, zeroed = backend.layer(cell, 11, 13, bias=False), backend.layer(cell, 11, 13)
    zeroed.load_params({name: without.params.get(name, 0 * p) for name, p in zeroed.params.items()})
    for batch in range(1, 10):
        problem = random_problem(without, batch, 10)
        zeros = map_arrays(np.zeros_like, problem.pop("state"))
        expected = backend.run(zeroed, **problem, state=zeros)
        expected["dparams"] = {name: expected["dparams"][name] for name in without.params}
        comparison(without, problem)(backend.run(without, **problem), expected)


@each_cell
def test_tapes_can_be_reused_and_interleaved(backend, cell):
    layer = backend.layer(cell, 4, 6, 2, dropout=0.3)
    problems = [random_problem(layer, 3, 5, seed=seed) for seed in range(2)]
    expected = [backend.run(layer, **problem) for problem in problems]
    tapes = [backend.call(layer.forward, p["x"], p["state"], seed=p["seed"])[2] for p in problems]
    for i in [0, 1, 1, 0]:
        grads = backend.call(layer.backward, tapes[i], problems[i]["dy"], problems[i]["dstate"])
        assert_same((grads.params, grads.x), (expected[i]["dparams"], expected[i]["dx"]))


@each_cell
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("padding", [None, "lengths", "mask"])
def test_a_tape_owns_what_it_needs(backend, cell, tokens, padding):
    layer = backend.layer(cell, 4, 16, tokens=tokens)
    problem = map_arrays(backend.put, random_problem(layer, 3, 5, padding, bool(padding)))
    arguments = inference_arguments(problem)
    y, state, tape = layer.forward(**arguments)
    before = backend.call(layer.backward, tape, problem["dy"], problem["dstate"])
    for array in leaves((arguments, y, state)).values():
        array[...] = 1
    assert_same(backend.call(layer.backward, tape, problem["dy"], problem["dstate"]), before)


@each_cell
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("return_sequences", [False, True])
def test_results_are_fresh_writable_arrays(cell, steps, return_sequences):
    layer = build(cell, 4, 6)
    problem = random_problem(layer, 3, steps, return_sequences=return_sequences)
    results = list(leaves(HOST.run(layer, **problem)).values())
    others = [*layer.params.values(), *leaves(problem).values()]
    for i, result in enumerate(results):
        assert result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in others + results[:i])


@each_cell
def test_the_input_gradient_can_be_skipped(backend, cell):
    layer = backend.layer(cell, 4, 6, 2, bidirectional=True)
    problem = random_problem(layer, 3, 5)
    _, _, tape = backend.call(layer.forward, problem["x"])
    full = backend.call(layer.backward, tape, problem["dy"])
    partial = backend.call(layer.backward, tape, problem["dy"], input_grad=False)
    assert partial.x is None
    assert_same((partial.params, partial.state), (full.params, full.state))


@each_cell
def test_training_false_turns_dropout_off(backend, cell):
    layer = backend.layer(cell, 4, 6, 2, dropout=0.5)
    problem = random_problem(layer, 3, 5)
    expected = backend.run(backend.layer(cell, 4, 6, 2), **problem)
    assert_same(backend.run(layer, **problem, training=False), expected)


@each_cell
def test_dropout_gradients_match_finite_differences(cell):
    layer = build(cell, 2, 3, 3, dropout=0.4, dtype="float64")
    assert_layer_gradients_match_differences(layer, random_problem(layer, 4, 5))


def test_a_layers_seed_fixes_its_stream_of_masks(backend, rng):
    x = rng.standard_normal((3, 5, 4))
    layers = [backend.layer("lstm", 4, 6, 2, dropout=0.5, seed=seed) for seed in (7, 7, 8)]
    first, twin, other = ([backend.call(layer.forward, x)[0] for _ in range(2)] for layer in layers)
    assert_same(tuple(first), tuple(twin))
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(first[0], other[0])


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1, np.uint64(5)])
def test_any_64_bit_seed_gives_the_reference_masks(backend, seed):
    layer = backend.layer("gru", 4, 6, 2, dropout=0.5)
    backend.check(layer, random_problem(layer, 3, 5) | {"seed": seed})


@each_cell
def test_streaming_one_step_at_a_time_equals_one_call(backend, cell):
    layer = backend.layer(cell, 4, 21, 2)
    problem = random_problem(layer, 1, 6)
    frozen, state, outputs = layer.freeze(), problem["state"], []
    for t in range(6):
        y, state = backend.call(frozen, problem["x"][:, t : t + 1], state)
        outputs.append(y)
    expected = reference.Layer(layer)(problem["x"], problem["state"])
    comparison(layer, problem)((np.concatenate(outputs, axis=1), state), expected)


def test_a_frozen_layer_made_directly_leaves_the_layer_trainable():
    layer, x = fastrnn.GRU(3, 4), np.ones((2, 5, 3), np.float32)
    frozen = fastrnn.FrozenLayer(layer)
    y = layer.forward(x)[0]
    layer.params["weight_ih_l0"][...] = 0
    np.testing.assert_allclose(frozen(x)[0], y, rtol=1e-5, atol=1e-6)
