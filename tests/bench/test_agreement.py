"""When the benchmarks call two contenders' results equal."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import (
    agreement,
)
from benchmarks.rows import (
    Draw,
)


@settings(derandomize=True, deadline=None)
@given(st.integers(-12, 12), st.integers(0, 99), st.sampled_from([0.01, np.nan, np.inf]))
def test_agreement_allows_rounding_and_catches_one_element_at_any_scale(exponent, index, error):
    expected = Draw("float32").uniform(10.0**exponent, 100)
    found = expected * np.float32(1 + 1e-6)
    assert agreement.difference({"y": found}, {"y": expected}, "float32") is None
    found[index] += error * 10.0**exponent
    assert "1 of 100" in agreement.difference({"y": found}, {"y": expected}, "float32")


def test_at_corners_only_a_few_gradients_may_jump():
    ones = np.ones(10_000)
    expected, jumped = {"y": ones, "dx": ones}, np.r_[0, ones[1:]]
    assert agreement.corner_difference(expected | {"dx": jumped}, expected, "float32") is None
    assert "dx" in agreement.corner_difference(expected | {"dx": jumped}, expected, "float64")
    assert "dx" in agreement.corner_difference(expected | {"dx": 1.2 * ones}, expected, "float32")
    assert "y is" in agreement.corner_difference(expected | {"y": jumped}, expected, "float32")


def test_agreement_catches_missing_results_wrong_shapes_and_narrower_types():
    y = Draw("float64").uniform(1, 100)
    bfloat16 = (y.astype(np.float32).view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
    assert "dx" in agreement.difference({"y": y}, {"y": y, "dx": y}, "float64")
    assert "shape" in agreement.difference({"y": y[None]}, {"y": y}, "float64")
    assert agreement.difference({"y": y.astype(np.float32)}, {"y": y}, "float64")
    assert agreement.difference({"y": bfloat16}, {"y": y}, "float32")
