"""Hypothesis strategies for whole problems: options, shapes, layouts and plans.

Each shrinks towards small sizes, dense arrays, the planner's own choice and no options.
"""

from functools import cache

import numpy as np
from hypothesis import strategies as st

import fastrnn
from devices import PERSISTENT, CudaBackend
from fastrnn import _cpu
from helpers import (
    ACTIVATIONS,
    CELLS,
    GATE_ACTIVATIONS,
    REDUCTIONS,
    VIEWS,
    build,
    every_option,
    for_cell,
    leaves,
    map_arrays,
    random_loss_problem,
    random_problem,
)

# Making a strategy costs more than drawing from it, so they are all kept.
between = cache(st.integers)
SEEDS = between(0, 2**32 - 1)


def choice(*values):
    """Shrinks to the first. A value that is repeated is more likely."""
    return st.sampled_from(values)


@cache
def chance(percent):
    return between(0, 99).map(lambda n: n >= 100 - percent)


@cache
def size(usual, rare):
    """Mostly small, to be quick, and now and then past a few vectors and tiles."""
    return chance(15).flatmap(lambda large: between(1, rare if large else usual))


@cache
def count(usual, rare):
    return st.builds(lambda n, empty: 0 if empty else n, size(usual, rare), chance(2))


CUDA_PLANS = st.fixed_dictionaries(
    {
        "schedule": between(0, 9),
        "route": choice(None, "stepwise", *PERSISTENT),
        "slices": choice(None, 2, 3, 4),
        "rows": st.none() | between(1, 9),
        "chunk_rows": st.none() | between(1, 40),
    }
)
CPU_PLANS = st.fixed_dictionaries(
    {
        "threads": size(3, 7),
        "split": choice(None, "rows", "units", "pipeline"),
        "pack": choice(None, False, True),
        "group_rows": st.none() | between(1, 12),
        "chunk_rows": st.none() | between(1, 40),
        "grain": choice(None, 1, 1, 2000),
        "share_packed": choice(None, True),
        "min_lines": choice(None, 1, 1),
    }
)


def plans(backend):
    return CUDA_PLANS if isinstance(backend, CudaBackend) else CPU_PLANS


def force_plan(backend, threads=None, **plan):
    if isinstance(backend, CudaBackend):
        backend.force(**plan)
    else:
        _cpu.override_plan(**plan)
        fastrnn.set_num_threads(threads)


ANY_CELL, DTYPES, RATES = (
    choice(*CELLS),
    choice("float32", "float64"),
    choice(0.1, 0.5, 0.1, 0.5, 1.0),
)
DIRECTIONS = choice({}, {}, {"reverse": True}, {"bidirectional": True})
FUNCTIONS = st.fixed_dictionaries(
    {},
    optional={
        "activation": choice(*ACTIVATIONS),
        "gate_activation": choice(*GATE_ACTIVATIONS),
        "peepholes": choice(True),
    },
)


@st.composite
def layer_options(draw):
    """Arguments for `Backend.layer`."""
    cell, rounds = draw(ANY_CELL), draw(chance(25))
    # The CPU rounds operands from 32 units on.
    hidden = 28 + draw(size(12, 42)) if rounds else draw(size(20, 70))
    options = {
        "cell": cell,
        "input_size": draw(size(20, 70)),
        "hidden_size": hidden,
        "num_layers": draw(size(1, 3)) + draw(chance(25)),
        **({"precision": "bf16"} if rounds else {"dtype": draw(DTYPES)}),
        **draw(DIRECTIONS),
    }
    for name, value in [("bias", False), ("time_major", True), ("tokens", True)]:
        if draw(chance(30)):
            options[name] = value
    if draw(chance(30)):
        options |= for_cell(cell, draw(FUNCTIONS))
    if cell == "lstm-projected" and hidden > 1:
        options["proj_size"] = draw(between(1, hidden - 1))
    for name in ["recurrent_dropout", "zoneout"] + ["dropout"] * (options["num_layers"] > 1):
        if draw(chance(25)):
            options[name] = draw(RATES)
    # A norm over a few values can magnify rounding errors hundreds of times (see test_options), and
    # its gradient for a single input is what remains when large terms cancel.
    narrowest = min(options["input_size"], options.get("proj_size", hidden))
    if "layer_norm" in every_option(cell)[0] and hidden > 8 and narrowest > 2 and draw(chance(25)):
        options["layer_norm"] = True
    return options


@cache
def call_options(has_cells):
    """Arguments for `random_problem`."""
    usually = chance(25).map(lambda rare: not rare)
    options = {
        "batch": count(8, 40),
        "steps": count(4, 9),
        "padding": choice(None, "lengths", "mask"),
        "seed": SEEDS,
        "resets": chance(30),
        "return_sequences": usually,
        "training": usually,
    }
    return st.fixed_dictionaries(options | ({"return_cells": chance(30)} if has_cells else {}))


@cache
def loss_options():
    """Arguments for `random_loss_problem`."""
    axis = count(6, 20)
    return st.fixed_dictionaries(
        {
            "grid": chance(67).flatmap(lambda has_steps: st.tuples(*[axis] * (1 + has_steps))),
            "classes": size(40, 300),
            "hidden": st.none() | size(20, 70),
            "dtype": DTYPES,
            "seed": SEEDS,
            "reduction": choice(*REDUCTIONS),
            "label_smoothing": choice(0.0, 0.0, 0.3, 1.0),
            "ignore_index": choice(-100, -1, 0),
            "ragged": st.booleans(),
            "time_major": st.booleans(),
        }
    )


def _windowed(array, axes):
    """Inside a larger array, off its vector boundaries, with leading axes in either direction."""
    margins = [(before, after) for before, after, _ in axes]
    padded = np.pad(array, margins, constant_values=np.nan if array.dtype.kind == "f" else 1)
    window = padded[tuple(slice(m[0], m[0] + n) for n, m in zip(array.shape, margins, strict=True))]
    window = np.flip(window, [i for i, (*_, flipped) in enumerate(axes[:-1]) if flipped])
    window[...] = array
    return window


# The margins before and after an axis, and whether it is flipped.
WINDOW_AXES = choice(*[(a, b, f) for f in (False, False, True) for a in range(4) for b in range(4)])
ANY_VIEW = choice(*VIEWS)
# Types that hold the same values.
OTHER_TYPES = {"f": choice("f8"), "i": choice("i2", "i4", "q"), "b": choice("u1", "i8", "f4")}


@st.composite
def layouts(draw, problem, keep_types=()):
    """How other programs might hand the arrays over: by path, a type and a view or a window."""
    chosen = {}
    for path, array in leaves(problem).items():
        if np.ndim(array) and draw(chance(50)):
            retyped = path[1:] not in keep_types and draw(chance(20))
            chosen[path] = (
                draw(OTHER_TYPES[array.dtype.kind]) if retyped else array.dtype.name,
                [draw(WINDOW_AXES) for _ in array.shape] if draw(chance(50)) else draw(ANY_VIEW),
            )
    return chosen


def laid_out(problem, layouts):
    arrays, changed = leaves(problem), {}
    for path, (dtype, view) in layouts.items():
        array = arrays[path].astype(dtype)
        changed[id(arrays[path])] = (
            VIEWS[view](array) if view in [*VIEWS] else _windowed(array, view)
        )
    return map_arrays(lambda array: changed.get(id(array), array), problem)


def _invalid(name, value, on_host):
    """Values that cannot stand where this one does."""
    if isinstance(value, tuple):
        first, second = value
        yield (first,)
        yield from ((bad, second) for bad in _invalid(name, first, on_host))
        yield from ((first, bad) for bad in _invalid(name, second, on_host))
        return
    shape = value.shape
    yield np.ones((*shape, 2, 2), value.dtype)
    if name not in ("x", "logits", "weight"):  # their sizes are what the others must match
        for axis, size in enumerate(shape):
            for other in (size + change for change in (-1, 1, 17) if size + change >= 0):
                yield np.ones((*shape[:axis], other, *shape[axis + 1 :]), value.dtype)
    # A device holds no text, and checks no values.
    if value.size:
        yield np.asarray(value).astype("c8")
    if value.size and on_host:
        yield from (np.asarray(value).astype(kind) for kind in ("U3", "O"))
    if value.size and on_host and name in ("lengths", "mask", "reset"):
        for position in (0, value.size // 2, -1):
            for number in (-1, 2**32, -(2**63)):
                bad = value.astype(np.int64)
                bad.flat[position] = number
                yield bad


@st.composite
def invalid_arguments(draw, problem, names, backend):
    """One time in five, one of these names with an invalid value."""
    if not draw(chance(20)):
        return {}
    name = draw(choice(*(name for name in names if problem.get(name) is not None)))
    values = list(_invalid(name, problem[name], not isinstance(backend, CudaBackend)))
    return {name: values[draw(between(0, len(values) - 1))]}


def independent(cases):
    """Hypothesis follows each new case with six near copies, unless it is in a unique list."""
    return st.lists(cases, min_size=1, max_size=1, unique_by=id).map(lambda only: only[0])


@st.composite
def layer_cases(draw, backend):
    options = draw(layer_options())
    call = draw(call_options("lstm" in options["cell"]))
    call |= {name: None for name in ("state", "dy", "dstate") if draw(chance(15))}
    problem = random_problem(build(**options), **call)
    names = "x", "state", "dy", "dstate", "lengths", "mask", "reset"
    return {
        "layer": options,
        "call": call,
        "plan": draw(plans(backend)),
        "layouts": draw(layouts(problem)),
        "invalid": draw(invalid_arguments(problem, names, backend)),
    }


@st.composite
def loss_cases(draw, backend):
    call = draw(loss_options())
    problem = random_loss_problem(**call)
    names = "logits", "x", "weight", "bias", "targets", "weights", "lengths", "dloss"
    return {
        "call": call,
        "plan": draw(plans(backend)),
        "layouts": draw(layouts(problem, keep_types=("logits", "weight"))),
        "invalid": draw(invalid_arguments(problem, names, backend)),
    }
