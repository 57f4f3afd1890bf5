"""The benchmarks' command line."""

import dataclasses
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import options, workloads


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers())
def test_random_shapes_repeat_and_stay_in_bounds(seed):
    shapes = list(itertools.islice(workloads.random_recurrent_shapes(seed), 30))
    rows = options.parse(["--random", "30", f"--seed={seed}", "--cells", "lstm"]).rows
    assert [dataclasses.astuple(row)[2:] for row in rows] == shapes
    for row in rows:
        assert 4 <= row.hidden <= 1500
        assert 0 < row.forward_flops <= workloads.MAX_FORWARD_FLOPS


@pytest.mark.parametrize(
    "arguments",
    [
        "--rows nope",
        "--shape 1,2,3",
        "--shape 1,2,0,4,1",
        "--peers openvino",
        "--threads 0",
        "--budget nan",
        "--random 2 loss",
        "--options zoneout",
        "--options return_cells --cells gru --seed 0 options",
        "--precision bf16 loss",
        "--precision int8 train",
        "--precision fp16 train",
        "--precision int8 gpu-infer",
        "--rehearse",
        "--precision bf16 --dtype float64",
        "--shape 1,2,3,4,5 --seed 0 jobs",
        "--dtype float64 jobs",
        "--framework jax train",
        "--first-step jobs",
        "--json no/such/folder.json",
        "--chart chart.txt",
    ],
)
def test_a_bad_option_is_named_before_anything_runs(arguments, capsys):
    with pytest.raises(SystemExit):
        options.parse(arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
