"""Direct calls to the private extensions, which must stay inside the arrays that they are given.

Each test records a good call and repeats it with one thing wrong. Under sanitize.py, and on the
emulator, any stray access fails the test.
"""

import contextlib

import numpy as np
import pytest

import fastrnn
from fastrnn import _cpu
from fastrnn._call import Call
from helpers import (
    HOST,
    VIEWS,
    assert_same,
    build,
    comparison,
    each_cell,
    every_option,
    leaves,
    map_arrays,
    random_loss_problem,
    random_problem,
)

REFUSALS = TypeError, ValueError, MemoryError
INTEGERS = [-(2**63), -(2**31), -1, 0, 1, 7, 2**31 - 1, 2**31, 2**32 + 3, 2**63 - 1, 2**64]
SCALARS = {
    bool: [False, True],
    int: INTEGERS,
    float: [-1.0, 0.0, 1 - 2**-53, 1.0, 2.0, np.inf, np.nan],
    str: ["", "mean", "none", "per_step", "per_sequence"],
}


@pytest.fixture
def calls(backend, monkeypatch):
    """The native calls made so far, by name: the function and its arguments."""
    recorded, module = {}, getattr(backend, "extension", _cpu)

    def spy(name, function):
        def wrapper(*arguments):
            recorded[name] = function, arguments
            return function(*arguments)

        return wrapper

    owners = {module: ("loss", "linear_loss"), module.Layer: ("forward", "backward")}
    for owner, names in owners.items():
        for name in names:
            monkeypatch.setattr(owner, name, spy(name, getattr(owner, name)))
    return recorded


def other_shapes(array):
    for axis, size in enumerate(array.shape):
        for other in {0, size - 1, size + 1} - {size}:
            yield np.ones((*array.shape[:axis], other, *array.shape[axis + 1 :]), array.dtype)
    # One number may stand for any dloss.
    ranks = {array.shape[1:] or (1, 1), (*array.shape, 2), (1,) * 8, (1,) * 9}
    for shape in ranks | ({()} if array.dtype != np.float64 else set()):
        yield np.ones(shape, array.dtype)


def other_contents(array):
    with np.errstate(invalid="ignore"):
        yield from (array.astype(name) for name in ("f2", "f4", "f8", "i4", "i8", "u1", "?"))
    yield from (view(array) for view in VIEWS.values() if array.ndim)
    if array.dtype == np.int64:
        yield from (np.full_like(array, value) for value in INTEGERS[:-1])


def variants(tree, change):
    """Copies of nested arguments, each with one leaf replaced by one of `change(leaf)`."""
    if isinstance(tree, tuple):
        for i, branch in enumerate(tree):
            yield from ((*tree[:i], other, *tree[i + 1 :]) for other in variants(branch, change))
    elif isinstance(tree, dict):
        for key, branch in tree.items():
            yield from (tree | {key: other} for other in variants(branch, change))
    else:
        yield from change(tree)


def for_arrays(backend, change):
    """`change`, which takes a NumPy array, for any leaf."""

    def changed(leaf):
        if isinstance(leaf, np.ndarray):
            return change(leaf)
        return map(backend.put, change(np.asarray(backend.get(leaf)))) if is_array(leaf) else ()

    return changed


def is_array(leaf):
    return hasattr(leaf, "shape")


def other_values(leaf):
    if leaf is None or is_array(leaf):
        return [None, "text", [1], np.ones((3, 5), bool), np.ones((2, 3, 6), np.float32)]
    return SCALARS.get(type(leaf), [])


def try_everything(backend, function, arguments, compared=slice(None)):
    expected = function(*arguments)
    for wrong in variants(arguments, for_arrays(backend, other_shapes)):
        with pytest.raises(REFUSALS):
            function(*wrong)
    for change in (for_arrays(backend, other_contents), other_values):
        for wrong in variants(arguments, change):
            with contextlib.suppress(*REFUSALS):
                function(*wrong)
    again = function(*arguments)
    assert_same(*(map_arrays(backend.get, result[compared]) for result in (again, expected)))


def test_the_arithmetic_of_training_with_one_argument_wrong():
    def ones(*shape):
        return np.ones(shape, np.float32)

    tokens, averages = np.array([2, 0, 2]), (ones(3, 5), ones(3, 5))
    for function, *arguments in [
        (_cpu.product, ones(3, 5), ones(5, 9), ones(9)),
        (_cpu.product, ones(11, 5), ones(5, 1), ones(1)),
        (_cpu.copy, ones(3, 5)),
        (_cpu.look_up, ones(4, 5), tokens),
        *((lambda *a, n=n: _cpu.sums_by_token(*a, n), ones(3, 5), tokens) for n in (1, 4)),
        (_cpu.update, ones(3, 5), ones(3, 5), *averages, 0.9, 0.9, 0.1, 0.1),
        (_cpu.scale, ones(3, 5), 0.5),
        (_cpu.sum_of_squares, ones(3, 5)),
    ]:
        function(*arguments)
        changes = for_arrays(HOST, other_shapes), for_arrays(HOST, other_contents), other_values
        for change in changes:
            for wrong in variants(tuple(arguments), change):
                with contextlib.suppress(*REFUSALS):
                    function(*wrong)


def train(backend, cell, tokens, padding):
    config, call = every_option(cell)
    layer = backend.layer(cell, 4, 6, bidirectional=True, tokens=tokens, **config)
    return backend.run(layer, **random_problem(layer, 3, 5, padding, bool(padding), **call))


@pytest.mark.parametrize(
    ("cell", "tokens", "padding"),
    [("lstm-projected", False, "lengths"), ("gru-reset-before", True, "mask")],
)
def test_a_layer_with_one_argument_wrong(backend, calls, cell, tokens, padding):
    train(backend, cell, tokens, padding)
    (backward, given), forward = calls["backward"], calls["forward"]
    try_everything(backend, *forward, compared=slice(2))  # a tape has unwritten bytes
    # It finds these two on the tape.
    read = [a._replace(mask=None, reset=None) if isinstance(a, Call) else a for a in given]
    try_everything(backend, backward, tuple(read))


def test_a_packed_batch_with_one_argument_wrong(backend, rng):
    layer = backend.layer("lstm", 4, 6, bidirectional=True)
    native, device = layer._runner.native, layer._runner.device
    call = Call(batch_sizes=np.array([3, 3, 2, 1]), order=np.array([2, 0, 1]), keep_tape=True)
    x = backend.put(rng.standard_normal((9, 4), np.float32))
    with device.current():
        y, _, tape = native.forward(layer.params, x, None, call, device)
        for change in (other_shapes, other_contents):
            for other in variants(call, for_arrays(backend, change)):
                with contextlib.suppress(*REFUSALS):
                    assert native.forward(layer.params, x, None, other, device)[0].shape == y.shape
                with contextlib.suppress(*REFUSALS):
                    native.backward(
                        layer.params, tape, x.shape, y, None, None, other, True, True, (), device
                    )
        for wrong in ([3, 2, 3, 1], [4, 3, 2, 0], [3, 3, 2, 2]):
            with pytest.raises(ValueError, match="batch_sizes"):
                native.forward(
                    layer.params, x, None, call._replace(batch_sizes=np.array(wrong)), device
                )
        with pytest.raises(ValueError, match="order must name each row once"):
            native.forward(layer.params, x, None, call._replace(order=np.array([2, 0, 2])), device)


@pytest.mark.parametrize("hidden", [None, 4], ids=["logits", "linear"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_with_one_argument_wrong(backend, calls, hidden, reduction):
    problem = random_loss_problem((3, 5), 7, "float32", hidden, reduction=reduction)
    if hidden:
        backend.call(fastrnn.linear_sequence_loss_with_grad, **problem)
    else:
        backend.call(fastrnn.sequence_loss_with_grad, **problem, out=problem["logits"].copy())
    try_everything(backend, *calls["linear_loss" if hidden else "loss"])


@each_cell
def test_summands_add_up_to_the_parameters_gradients(backend, calls, cell, dtype):
    config, call = every_option(cell)
    layer = backend.layer(cell, 4, 19, 2, bidirectional=True, dtype=dtype, **config)
    problem = random_problem(layer, 7, 13, "mask", resets=True, **call)
    expected = backend.run(layer, **problem)["dparams"]
    backward, (*arguments, _, device) = calls["backward"]
    summands = backend.get(backward(*arguments, None, device)[0])

    on_cpu, wanted = layer.to("cpu")._runner, [True] * len(expected)
    arguments = (summands,) * 4, True, wanted, on_cpu.device  # more rows than one chunk takes
    got = dict(zip(expected, on_cpu.native.sum_up(*arguments), strict=True))
    comparison(layer, problem)({name: grad / 4 for name, grad in got.items()}, expected)
    for wrong in [(), (None,), (summands[:, 1:],), (summands, summands[1:]), (summands[:0],)]:
        with pytest.raises(REFUSALS):
            on_cpu.native.sum_up(wrong, *arguments[1:])


def test_a_single_step_with_one_argument_wrong(backend, rng):
    layer = backend.layer("lstm", 4, 6)
    device = layer._runner.device
    native = device.extension.Layer(**layer._description.native, single_step=True)
    x, h, c = (backend.put(rng.standard_normal((3, n), np.float32)) for n in (4, 6, 6))
    with device.current():
        _, state, _ = native.forward(tuple(layer.params.values()), x, (h, c), Call(), device)
        expected = layer(x[:, None], (h[None], c[None]))[1]
        assert_same(*map_arrays(backend.get, (state, tuple(part[0] for part in expected))))
        arguments = layer.params, x, (h, c), Call(), device
        try_everything(backend, native.forward, arguments)


def damaged(tape, rng):
    """Each of the first words in turn, where a header would be, and then stretches anywhere."""
    for start in range(0, 128, 4):
        for value in (0, 1, 2, 1000, 2**31 - 1, -1):
            copy = tape.copy()
            copy[start : start + 4].view(np.int32)[0] = value
            yield copy
    for start in [0, *np.geomspace(64, tape.size - 1, 30, dtype=int)]:
        for filler in (0, 1, 255, rng.integers(256, size=tape.size - start)):
            copy = tape.copy()
            copy[start:] = filler
            yield copy


@pytest.mark.parametrize(("tokens", "padding"), [(False, None), (True, None), (True, "mask")])
def test_a_damaged_tape_is_refused_or_stays_in_bounds(backend, calls, tokens, padding, rng):
    train(backend, "lstm", tokens, padding)
    backward, (layer, params, tape, *rest) = calls["backward"]

    def shapes(tape):
        return {path: a.shape for path, a in leaves(backward(layer, params, tape, *rest)).items()}

    expected = shapes(tape)
    for wrong in damaged(backend.get(tape), rng):
        with contextlib.suppress(ValueError):
            assert shapes(backend.put(wrong)) == expected


def test_any_change_to_the_header_of_a_cpu_tape_is_refused():
    layer = build("gru", 4, 6)
    _, _, tape = layer.forward(np.ones((3, 5, 4)))
    for byte in range(96):
        tape._data[byte] ^= 2
        with pytest.raises(ValueError, match="tape is damaged"):
            layer.backward(tape)
        tape._data[byte] ^= 2


def test_a_tape_at_an_odd_address_is_refused(backend, calls):
    train(backend, "gru", True, None)
    backward, (layer, params, tape, *rest) = calls["backward"]
    moved = backend.put(np.insert(backend.get(tape), 0, 0))[1:]
    with pytest.raises(ValueError, match="tape must be aligned"):
        backward(layer, params, moved, *rest)


@each_cell
def test_a_tape_of_another_instruction_set_is_refused(cell):
    best, *others = _cpu.available_isas()
    _cpu.set_isa(best)
    layer = build(cell, 48, 48)  # whole vectors in every set, so that the sizes may agree
    _, _, tape = layer.forward(np.ones((3, 5, 48)))
    for isa in others:
        _cpu.set_isa(isa)
        with pytest.raises(ValueError, match="tape"):
            layer.backward(tape)


def test_any_size_builds_a_layer_or_is_refused(backend):
    module = getattr(backend, "extension", _cpu)
    sizes = {"input_size": 4, "hidden_size": 6, "num_layers": 2, "proj_size": 3}
    for other in variants(sizes, lambda _: [*INTEGERS, 2**12, 2**26]):
        with contextlib.suppress(*REFUSALS):
            layer = module.Layer(cell="lstm", dtype="float64", bidirectional=True, **other)
            assert min(layer.tape_size(True)) > 0
