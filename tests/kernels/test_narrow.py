"""The CPU's routes for narrow layers: batch rows in the lanes, and one sequence in one loop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrnn
from fastrnn import _cpu
from helpers import CELLS, assert_same, each_cell, inference_arguments, random_problem

OPTIONS = {
    "plain": ({}, {}),
    "stack": ({"num_layers": 3, "dropout": 0.3}, {}),
    "both-ways": ({"num_layers": 2, "bidirectional": True, "time_major": True}, {}),
    "last": ({"bidirectional": True, "bias": False}, {"return_sequences": False}),
    "reverse": ({"reverse": True}, {}),
}


def is_in_lanes(layer, batch, steps):
    return _cpu.describe_plan(layer._runner.native, [steps] * batch, True)["in_lanes"]


@pytest.mark.pairwise
@each_cell
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(("batch", "inputs", "hidden"), [(16, 1, 2), (75, 19, 10), (130, 3, 21)])
def test_the_plans_that_users_get(cpu, cell, option, batch, inputs, hidden):
    fastrnn.set_num_threads(1 + (batch > 100))
    config, call = OPTIONS[option]
    layer = cpu.layer(cell, inputs, hidden, **config)
    assert is_in_lanes(layer, batch, 7)
    cpu.check(layer, random_problem(layer, batch, 7, **call))


@given(
    cell=st.sampled_from(list(CELLS)),
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 33), st.integers(1, 2)),
    batch=st.integers(16, 70),
    steps=st.integers(1, 5),
    padding=st.sampled_from([None, None, "lengths", "mask"]),
    resets=st.booleans(),
    chunk_rows=st.sampled_from([1, 40, 999]),
)
def test_groups_in_lanes_mix_with_others(
    cpu, cell, sizes, batch, steps, padding, resets, chunk_rows
):
    _cpu.override_plan(split="rows", in_lanes=True, chunk_rows=chunk_rows)
    layer, call = cpu.layer(cell, *sizes), {"return_cells": True} if "lstm" in cell else {}
    cpu.check(layer, random_problem(layer, batch, steps, padding, resets, **call))


def test_a_nan_stays_in_its_lane(cpu):
    frozen = cpu.layer("lstm", 3, 5).freeze()
    call = inference_arguments(random_problem(frozen._layer, 32, 4))
    expected, _ = frozen(**call)
    call["x"][7, 1, 0], expected[7, 1:] = np.nan, np.nan
    assert_same(frozen(**call)[0], expected)


@pytest.mark.pairwise
@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru"])
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("hidden", [1, 13, 30, 45])
def test_one_sequence(cpu, cell, option, hidden):
    _cpu.override_plan(chunk_rows=5)
    config, call = OPTIONS[option]
    layer = cpu.layer(cell, 3, hidden, **config)
    cpu.check(layer, random_problem(layer, 1, 14, **call))
