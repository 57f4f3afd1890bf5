"""Whether two contenders computed the same thing."""

from __future__ import annotations

import numpy as np

from .rows import Arrays, OnGpu, Row

# Room for another order of summation, but not for products in a narrower type.
TOLERANCE = {"float32": 5e-4, "float64": 1e-10}
# Of `relative_error`, by precision.
GPU_TOLERANCE = {"highest": 1e-4, "tf32": 1e-2, "bf16": 5e-2, "fp16": 1e-2}
# Of `relative_error`: room for rounding that training has grown, not for a gradient 1% off.
JOB_TOLERANCE = 2e-3
# Of `relative_error`: room for a few units that rounding puts on the other side of a corner.
CORNER_TOLERANCE = {"float32": 0.02, "float64": 1e-10}


def narrow_tolerance(row: Row) -> float:
    """Room for bfloat16's eight bits, but not for another function."""
    return 0.1


def gpu_tolerance(row: OnGpu) -> float:
    return GPU_TOLERANCE[row.precision]


def relative_error(found: Arrays, exact: Arrays) -> float:
    """The error's norm over the exact result's, in the worst array."""
    norm = np.linalg.norm
    return float(
        np.max([norm(found[name] - wanted) / norm(wanted) for name, wanted in exact.items()])
    )


def _difference_in_form(found: Arrays, expected: Arrays) -> str | None:
    if found.keys() != expected.keys():
        return f"only one of them has {', '.join(sorted(found.keys() ^ expected.keys()))}"
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            return f"{name} has shape {found[name].shape}, not {wanted.shape}"
    return None


def difference(found: Arrays, expected: Arrays, dtype: str) -> str | None:
    """The first way in which the results differ, in words, or None."""
    if form := _difference_in_form(found, expected):
        return form
    for name, wanted in expected.items():
        # Each element is held to its own size plus the typical one, since sums cancel.
        typical = float(np.sqrt(np.mean(np.square(wanted))))
        allowed = TOLERANCE[dtype] * (np.abs(wanted) + typical)
        error = np.abs(found[name] - wanted)
        wrong = np.count_nonzero(~((error <= allowed) & np.isfinite(error)))
        if wrong:
            return f"{name} is off by up to {error.max():.2g} in {wrong} of {wanted.size} elements"
    return None


def corner_difference(found: Arrays, expected: Arrays, dtype: str) -> str | None:
    """The same where an activation has corners. Gradients jump there, so they go by norms."""
    if form := _difference_in_form(found, expected):
        return form
    outputs = [name for name in expected if not name.startswith("d")]
    for name, wanted in expected.items():
        if not (error := relative_error(found, {name: wanted})) <= CORNER_TOLERANCE[dtype]:
            return f"{name} is off by {error:.2g} of its norm"
    return difference({n: found[n] for n in outputs}, {n: expected[n] for n in outputs}, dtype)


def job_difference(found: Arrays, expected: Arrays, dtype: str) -> str | None:
    """The same for whole jobs, by norms: Adam blows up the rounding of single tiny gradients."""
    if form := _difference_in_form(found, expected):
        return form
    for name, wanted in expected.items():
        error = relative_error(found, {name: wanted})
        if not error <= (0 if wanted.dtype.kind == "i" else JOB_TOLERANCE):
            return f"{name} is off by {error:.2g} of its norm"
    return None
