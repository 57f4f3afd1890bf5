"""Any options, shapes, layouts and plan against the reference, with bad arguments in between."""

import copy
import functools

import numpy as np
import pytest
from hypothesis import Phase, assume, find, given, note, seed, settings
from hypothesis import strategies as st

import test_losses
from fastrnn import reference
from helpers import (
    HOST,
    assert_same,
    comparison,
    epsilon,
    inference_arguments,
    pairs,
    random_loss_problem,
    random_problem,
)
from random_cases import force_plan, independent, laid_out, layer_cases, loss_cases

SLACK = 2  # the usual tolerances are statistical, and a long run reaches far into their tails
MOST_MAGNIFIED = 32  # past this a case proves little, and counts as discarded


@pytest.fixture
def backend(backend, request):
    """Each gets other cases, even where the cases are the same in each run."""
    if settings().derandomize:
        seed(request.node.name)(request.function)
    return backend


def assert_refused(run, problem, invalid):
    for name in invalid:
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            run(problem | invalid)


def magnifications(layer, compute):
    """For each result, how many times the reference magnifies errors of this layer's size.

    Usually about 1, but not for a relu whose input is all but zero, or after several layer norms.
    """
    oracle, rng = reference.Layer(layer), np.random.default_rng(0)
    eps = 4 * epsilon(layer)  # enough to cross any kink that rounding could
    params, exact, largest = oracle.params, compute(oracle), {}
    for _ in range(4):
        noise = {name: eps * p * rng.standard_normal(p.shape) for name, p in params.items()}
        for sign in (-1, 1):
            oracle.params = {name: p + sign * noise[name] for name, p in params.items()}
            for path, moved, value in pairs(compute(oracle), exact):
                change = np.abs(moved - value).max(initial=0) / np.abs(value).max(initial=1)
                largest[path] = max(largest.get(path, 1), change / eps)
    return largest


def assert_as_close_as_can_be(got, compute, layer, problem):
    close = comparison(layer, problem)
    magnified = functools.cache(lambda: magnifications(layer, compute))
    for path, ours, exact in pairs(got, compute(reference.Layer(layer))):
        try:
            close(ours, exact)
        except AssertionError:
            note(f"{path} is magnified {magnified()[path]:.1f} times")
            assume(magnified()[path] <= MOST_MAGNIFIED)
            comparison(layer, problem, SLACK * magnified()[path])(ours, exact)


@given(data=st.data())
def test_any_layer(backend, data):
    case = data.draw(independent(layer_cases(backend)))
    force_plan(backend, **case["plan"])
    layer = backend.layer(**case["layer"])
    problem = random_problem(layer, **case["call"])
    assert_refused(lambda bad: backend.run(layer, **bad), problem, case["invalid"])

    problem = laid_out(problem, case["layouts"])
    call, untouched = inference_arguments(problem), copy.deepcopy(problem)
    trained = backend.run(layer, **problem)
    inferred = backend.call(layer, **call), backend.call(layer.freeze(), **call)
    assert_same(problem, untouched)
    assert_as_close_as_can_be(trained, lambda oracle: HOST.run(oracle, **problem), layer, problem)
    assert_as_close_as_can_be(inferred, lambda oracle: (oracle(**call),) * 2, layer, problem)


@given(data=st.data())
def test_leaving_out_the_states_gradient_changes_no_other(backend, data):
    case = data.draw(independent(layer_cases(backend)))
    force_plan(backend, **case["plan"])
    layer = backend.layer(**case["layer"])
    problem = random_problem(layer, **case["call"])
    upstream = problem.pop("dy"), problem.pop("dstate")
    _, _, tape = backend.call(layer.forward, **problem)
    full = backend.call(layer.backward, tape, *upstream)
    partial = backend.call(layer.backward, tape, *upstream, state_grad=False)
    assert partial.state is None
    assert_same((partial.params, partial.x), (full.params, full.x))


@given(data=st.data())
def test_any_loss(backend, data):
    case = data.draw(independent(loss_cases(backend)))
    force_plan(backend, **case["plan"])
    problem = random_loss_problem(**case["call"])
    assert_refused(lambda bad: test_losses.run(backend, bad), problem, case["invalid"])
    test_losses.check(backend, laid_out(problem, case["layouts"]), SLACK)


def test_the_cases_are_varied():
    drawn = []
    collect = given(st.data())(lambda data: drawn.append(data.draw(independent(layer_cases(HOST)))))
    settings(max_examples=60)(collect)()
    sizes = {(case["layer"]["input_size"], case["layer"]["hidden_size"]) for case in drawn}
    assert len(sizes) > 40


def test_a_failure_shrinks_to_a_small_case():
    def fails(case):
        call = case["call"]
        return case["layer"]["hidden_size"] > 4 and call["batch"] > 1 and call["padding"] == "mask"

    search = settings(max_examples=1000, phases=[Phase.generate, Phase.shrink])
    case = find(independent(layer_cases(HOST)), fails, settings=search)
    assert case["layer"] == {
        "cell": "tanh",
        "input_size": 1,
        "hidden_size": 5,
        "num_layers": 1,
        "dtype": "float32",
    }
    assert (case["call"]["batch"], case["call"]["steps"], case["layouts"]) == (2, 1, {})
