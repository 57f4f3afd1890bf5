"""Random cells under `Scan` agree with the plain loop, in results and in two derivatives."""

import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrnn.torch as fast
from random_steps import ACTIVATIONS, ARRAY_FUNCTIONS, RandomStep
from torch_device import opened

OPS = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ARRAY_FUNCTIONS},
    **{name: getattr(F, name) for name in ACTIVATIONS},
    sigmoid=torch.sigmoid,
    detach=torch.detach,
    layer_norm=lambda a: F.layer_norm(a, a.shape[-1:], eps=0.01),
    rms_norm=lambda a: F.rms_norm(a, a.shape[-1:], eps=0.01),
)
few = settings(max_examples=max(settings().max_examples // 15, 1))
seeds = st.integers(0, 2**32)


def by_rows(cell, xs, states, constant, live, reset, reverse):
    """The meaning of padding and resets, one row at a time."""
    ys, finals = [], []
    for row in range(xs.shape[1]):
        segments, state = reset[:, row].cumsum(0).tolist(), states
        steps = live[:, row].nonzero()[:, 0].tolist()[:: -1 if reverse else 1]
        current = segments[steps[0]] if reverse and steps else 0
        y = [0 * states[0][row]] * len(xs)
        for t in steps:
            if segments[t] != current:
                state, current = [torch.zeros_like(part) for part in state], segments[t]
            state = cell(xs[t], state, constant)
            y[t] = state[0][row]
        ys.append(torch.stack(y))
        finals.append([part[row] for part in state])
    return torch.stack(ys, 1), [torch.stack(parts) for parts in zip(*finals, strict=True)]


def derivatives(results, leaves, order):
    found = list(results)
    for _ in range(order):
        loss = sum((part + 0.3).sin().sum() for part in results) + 0 * sum(map(torch.sum, leaves))
        results = torch.autograd.grad(loss, leaves, create_graph=order > 1)
        found += results
    return [part.detach() for part in found]


def check(
    seed, put=lambda tensor: tensor, running=torch.enable_grad, dtype=torch.float64, strict=True
):
    step, generator = RandomStep(seed), torch.Generator().manual_seed(seed)
    reverse, batch_first, has_reset = (torch.rand(3, generator=generator) < 0.5).tolist()
    grid = step.steps, step.batch
    live, reset = torch.rand(2, *grid, generator=generator) < torch.tensor(
        [[[0.7]], [[0.3 * has_reset]]]
    )
    lengths = live.sum(0)
    options = {"reset": reset} if has_reset else {}
    if seed % 3 == 0:
        options["mask"] = live
    elif seed % 3 == 1:
        options["lengths"], live = lengths, torch.arange(step.steps)[:, None] < lengths
    else:
        live = torch.ones_like(live)
    options = {name: v.T if batch_first and v.dim() == 2 else v for name, v in options.items()}

    def run(put, fused):
        xs, constant, states, params = step.arrays()
        leaves = [
            put(torch.tensor(a, dtype=dtype)).requires_grad_()
            for a in (xs, constant, *states, *params)
        ]
        xs, constant, *rest = leaves
        states, params = rest[: len(states)], rest[len(states) :]

        def cell(x, state, constant):
            state = step(OPS, params, x, state, constant)[1]
            return state if strict or x.sum() > -1e9 else None

        if fused:
            scan = fast.Scan(cell, batch_first, reverse, strict)
            y, final = scan(xs.transpose(0, 1) if batch_first else xs, states, constant, **options)
            y = y.transpose(0, 1) if batch_first else y
        else:
            y, final = by_rows(cell, xs, states, constant, live, reset, reverse)
        return derivatives([y, *final], leaves, 2 if dtype is torch.float64 else 1)

    expected = run(lambda tensor: tensor, False)
    with running():
        found = run(put, True)
    tolerance = 1e-8 if dtype is torch.float64 else 2e-3
    scale = max(1, *(part.abs().max().item() for part in expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale, check_device=False)


@given(seeds)
def test_a_random_cell(seed):
    check(seed)


@few
@given(seed=seeds)
def test_each_route(route, seed):
    check(seed)


@few
@given(seed=seeds)
def test_each_instruction_set_in_float32(cpu, seed):
    check(seed, dtype=torch.float32)


@few
@given(seed=seeds)
def test_on_cuda(cuda, seed):
    with opened(cuda) as device:
        check(seed, device.put, device)


@few
@given(seeds)
def test_the_plain_loop_has_the_same_meaning(seed):
    with pytest.warns(UserWarning, match="branches"):
        check(seed, strict=False)
