"""Machines with 16 to 128 cores: right results, and what their plans alone can show."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrnn
from fastrnn import _cpu, reference
from helpers import HOST, assert_close, build, random_loss_problem, random_problem

many_threads = pytest.mark.parametrize("threads", [16, 48, 128])
MEGABYTE = 2**20


def native_lstm(inputs, hidden, layers=1, bidirectional=False, tokens=False):
    """A layer without parameters, so it may be of any size."""
    sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": layers}
    return _cpu.Layer(cell="lstm", bidirectional=bidirectional, tokens=tokens, **sizes)


@pytest.mark.parametrize("cell", ["lstm", "gru-reset-before"])
@pytest.mark.parametrize(
    ("threads", "batch", "steps", "inputs", "hidden", "kind"),
    [
        (2, 37, 21, 9, 41, ("rows", False)),
        (5, 203, 7, 30, 70, ("rows", False)),
        (3, 150, 14, 2100, 90, ("rows", True)),
        (2, 1, 23, 40, 333, ("units", False)),
        (4, 9, 5, 130, 650, ("units", False)),
        (2, 1, 300, 60, 64, ("pipeline", False)),
    ],
)
def test_the_plans_that_users_get(cpu, cell, threads, batch, steps, inputs, hidden, kind):
    fastrnn.set_num_threads(threads)
    layer = build(cell, inputs, hidden)
    problem = random_problem(layer, batch, steps, "lengths" if batch > 9 else None)
    lengths = list(problem.get("lengths", [steps] * batch))
    plan = _cpu.describe_plan(layer._runner.native, lengths, True)
    assert (plan["threads"], plan["split"], plan["share_packed"]) == (threads, *kind)
    cpu.check(layer, problem)


@many_threads
@pytest.mark.parametrize("split", ["rows", "units"])
def test_results_with_far_more_threads_than_cores(threads, split):
    fastrnn.set_num_threads(threads)
    _cpu.override_plan(split=split, grain=1, min_lines=1)
    layer = build("lstm-projected", 9, 70, 2, bidirectional=True, tokens=threads == 48)
    HOST.check(layer, random_problem(layer, 150, 3, "lengths"))
    for name, hidden in [("sequence_loss_with_grad", None), ("linear_sequence_loss_with_grad", 9)]:
        problem = random_loss_problem((40, 7), 70, "float32", hidden)
        got, expected = (getattr(module, name)(**problem) for module in (fastrnn, reference))
        assert_close(got, expected, "float32", terms=400)


@many_threads
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    ("inputs", "hidden", "batch", "bidirectional"),
    [
        (16, 32, 4096, False),
        (65, 128, 512, False),
        (256, 256, 256, True),
        (300, 300, 600, False),
        (650, 650, 64, False),
        (1024, 1024, 64, True),
        (1500, 1500, 20, False),
        (2048, 2048, 256, False),
    ],
)
def test_large_problems_keep_every_thread_busy(
    threads, training, ragged, inputs, hidden, batch, bidirectional, rng
):
    fastrnn.set_num_threads(threads)
    lengths = rng.integers(50, 101, batch).tolist() if ragged else [100] * batch
    plan = _cpu.describe_plan(native_lstm(inputs, hidden, 2, bidirectional), lengths, training)
    # The bound on copies of the gradients leaves some of 128 threads without a shard.
    least = 0.55 if training and threads == 128 and plan["split"] == "rows" else 0.8
    by_rows = [plan["shard_positions"] * (1 + bidirectional)]
    for tasks in by_rows if plan["split"] == "rows" else [plan["step_areas"], plan["chunk_areas"]]:
        assert len(tasks) <= threads
        assert sum(tasks) / (threads * max(tasks)) > least


@given(
    threads=st.integers(16, 128),
    inputs=st.sampled_from([1, 65, 1000, 20_000, 250_000]),
    hidden=st.integers(4, 4096),
    layers=st.integers(1, 8),
    bidirectional=st.booleans(),
    tokens=st.booleans(),
    batch=st.sampled_from([1, 20, 128, 512, 4096]),
    training=st.booleans(),
)
def test_copies_for_many_threads_stay_bounded(threads, batch, training, **shape):
    fastrnn.set_num_threads(threads)
    layer = native_lstm(**shape)
    plan = _cpu.describe_plan(layer, [30] * batch, training)
    shapes, directions = layer.param_shapes(), 1 + shape["bidirectional"]
    largest = max(
        4 * (np.prod(shapes[f"weight_ih_l{i}"]) + np.prod(shapes[f"weight_hh_l{i}"]))
        for i in range(shape["layers"])
    )
    copies = len(plan["shard_positions"]) - 1
    if training:
        assert copies * directions * largest <= 256 * MEGABYTE  # of the gradients
    if copies and not plan["share_packed"]:
        assert largest <= 2 * MEGABYTE  # each thread packs the weights for itself
