"""The extension takes a program only if it cannot leave its own memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrnn import _cpu
from fastrnn._arrays import HOST
from fastrnn._call import Call
from fastrnn._scan import functions, graph
from fastrnn._scan.listing import listing_of
from fastrnn._scan.step import Step, input_leaf, state_leaves

DECLARED = "input,2,output,3,state,3,value,3,value,1,matrix,3,2,vector,3,"
CARRY = "stage,3,load,0,{},0,store,0,{},0,"
FORWARD, BACKWARD = CARRY.format(5, 6), CARRY.format(7, 8)


def listing(before="", step=FORWARD, after="", declared=DECLARED):
    return f"{declared}before,{before}step,{step}after,before,step,{BACKWARD}after,{after}"


def layer(text):
    return _cpu.Layer(program=text, guard_params=False)


def test_a_listing_runs():
    text = listing("product,1,9,0,1,", FORWARD + "stage,3,load,0,9,0,tanh,1,0,store,1,3,0,")
    x, weight, bias = (np.ones(shape, "f") / 4 for shape in ((1, 2, 2), (3, 2), 3))
    y, _, _ = layer(text).forward((weight, bias), x, None, Call(), HOST)
    np.testing.assert_allclose(y, np.full((1, 2, 3), np.tanh(0.375)), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("nonsense", "lacks a statement"),
        (listing()[:-1], "lacks a statement"),
        (listing() + "jump,", "unknown statement"),
        (listing(declared="input,2,output,3,"), "no state"),
        (listing(declared=DECLARED + "value,0,"), "out of range"),
        (listing(declared=DECLARED + "value,99999999999999999999,"), "lacks a number"),
        (listing(step=""), "does not carry"),
        (listing(before=FORWARD), "not there"),
        (listing(step="stage,3,load,0,5,1,"), "out of range"),
        (listing(step="stage,3,load,128,5,0,"), "out of range"),
        (listing(step="stage,3,load,0,12,0,"), "out of range"),
        (listing(step="stage,3,load,0,9,0,"), "not there"),
        (listing(step="stage,3,store,0,6,0,"), "empty register"),
        (listing(step=CARRY.format(5, 11)), "must not"),
        (listing(step=CARRY.format(5, 5)), "must not"),
        (listing(before="product,1,10,0,-1,"), "another shape"),
        (listing(before="row_sum,1,9,"), "wide"),
        (listing(before="product,1,9,0,1,outer_sum,9,1,0,"), "out of place"),
        (listing(after="column_sum,9,1,"), "not there"),
    ],
)
def test_a_malformed_one_is_refused(text, fault):
    with pytest.raises(ValueError, match=fault):
        layer(text)


def real_words():
    x, (h, c) = input_leaf(5), state_leaves([9, 1])
    sums = [graph.product(a, graph.Node("matrix", 18, (), n)) for a, n in ((x, "w"), (h, "u"))]
    normed = functions.standardised(sums[0] + sums[1], 0.1) * graph.Node("vector", 18, (), "g")
    new = graph.take(normed, 0, 9).apply("tanh") * graph.take(normed, 9, 9) + c
    step = Step.of(x, new, [new, graph.row_sum(new)])
    return listing_of(step, frozenset(step.names)).text.split(",")[:-1]


WORDS = real_words()


@settings(max_examples=10 * settings().max_examples)
@given(
    st.lists(
        st.tuples(st.integers(0, len(WORDS) - 1), st.integers(-1, 40) | st.sampled_from(WORDS)),
        max_size=2,
    )
)
def test_a_damaged_one_is_refused_or_runs(changes):
    """Under a sanitizer, that also shows that it keeps to its memory."""
    words = dict(enumerate(WORDS)) | dict(changes)
    try:
        native = layer("".join(f"{word}," for word in words.values()))
    except ValueError:
        assert changes
        return
    params = {name: np.ones(shape, "f") for name, shape in native.param_shapes().items()}
    x, call = np.ones((3, 4, int(words[1])), "f"), Call(np.array([4, 0, 2]), keep_tape=True)
    y, _, tape = native.forward(params, x, None, call, HOST)
    grads, dx, _ = native.backward(params, tape, x.shape, y, None, None, call, True, True, (), HOST)
    assert (list(grads), dx.shape) == (list(params), x.shape)
