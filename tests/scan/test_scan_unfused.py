"""What `fastrnn.torch.Scan` cannot take runs as the loop would, and says why."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_scans import B, H, T, V, W, assert_fuses, fused, loop, with_gradients

import fastrnn.torch as fast
from torch_helpers import assert_close, build_cell, randn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dy: -dy)


class Counting(nn.Module):
    def __init__(self, in_tensor):
        super().__init__()
        self.count = torch.zeros(()) if in_tensor else 0

    def forward(self, x, h):
        self.count += 1
        return h + x + self.count


class Keeping(nn.Module):
    def __init__(self, in_list):
        super().__init__()
        self.gate = [] if in_list else None

    def forward(self, x, h):
        gate = torch.sigmoid(x + h)
        if isinstance(self.gate, list):
            self.gate.append(gate)
        else:
            self.gate = gate
        return gate * h


def clockwork():
    t = 0

    def cell(x, h):
        nonlocal t
        t += 1
        return h + x if t % 4 else h

    return cell


def hooked():
    cell = nn.RNNCell(H, H, dtype=torch.float64)
    cell.register_forward_hook(lambda *_: None)
    return cell


def with_a_gradient_hook(x, h):
    (h := h + x).register_hook(lambda dy: dy.clamp(-0.1, 0.1))
    return h


UNFUSED = [
    (lambda: lambda x, h: torch.sin(x + h), r"we lack \(sin\)"),
    (lambda: lambda x, h: h + x if x.sum() > -100 else h, "branches"),
    (lambda: lambda x, h: h * V[0].item() + x, "into Python"),
    (lambda: lambda x, h: h + torch.from_numpy(x.detach().numpy()), "into Python"),
    (lambda: lambda x, h: Reversed.apply(h) + x, "gradient rule"),
    (lambda: with_a_gradient_hook, "register_hook"),
    (lambda: lambda x, h: h + torch.no_grad()(torch.tanh)(x), "switches gradients"),
    (lambda: lambda x, h: F.dropout(h, 0.5) + x, "random"),
    (lambda: lambda x, h: h + x * torch.randn(H), "random"),
    (lambda: lambda x, h: h @ F.dropout(W, 0.5) + x, "random"),
    (lambda: lambda x, h: h + x * torch.rand(H, generator=torch.Generator()), "random"),
    (lambda: lambda x, h: h - x.mean(0), "mixes the rows"),
    (lambda: lambda x, h: h.roll(1, 0) + x, "mixes the rows"),
    (lambda: lambda x, h: h + x[0], "mixes the rows"),
    (lambda: lambda x, h: h @ x.T @ x / 9, "both change"),
    (lambda: lambda x, h: torch.addmm(h + x, W[:B], W), "two that do not"),
    (lambda: lambda x, h: torch.where(x > 0, input=h, other=x), "form that we lack"),
    (lambda: lambda x, h: h + x.float(), "float32"),
    (lambda: lambda x, h: h + x[:, torch.arange(H)], "indexes"),
    (lambda: lambda x, h: ((a := h + x)[:, :2].mul_(2), a)[1], "writes"),
    (lambda: lambda x, h: ((a := h + x).view(B, H), a.mul_(2))[0], "writes"),
    (lambda: Counting(False), "second step"),
    (lambda: Counting(True), "writes"),
    (lambda: Keeping(False), "changes 'gate'"),
    (lambda: Keeping(True).forward, "changes 'gate'"),
    (clockwork, "changes 't'"),
    (lambda: lambda x, h: h if random.random() < 0.1 else h + x, "random"),
    (lambda: lambda x, h: h if np.random.rand() < 0.1 else h + x, "random"),  # noqa: NPY002
    (hooked, "hook"),
    (lambda: hooked().__call__, "hook"),
]


@pytest.mark.parametrize(("build", "cause"), UNFUSED)
def test_what_cannot_be_fused_runs_as_the_loop_and_says_why(build, cause):
    def run(through):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)  # noqa: NPY002
        xs, h = randn(T, B, H), randn(B, H)
        return with_gradients(through(build(), xs, h), [xs, h]), torch.rand(1)

    with pytest.raises(NotImplementedError, match=cause):
        run(fused)
    with pytest.warns(UserWarning, match=cause) as warnings:
        found = run(lambda cell, *arguments: fast.Scan(cell)(*arguments))
    assert [warning.filename for warning in warnings] == [__file__]
    assert_close(found, run(loop))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_a_hook_sets_and_a_state_in_a_list_are_fused():
    cell = nn.utils.weight_norm(build_cell("lstm"), "weight_hh")
    state = [randn(B, 7), randn(B, 7)]
    assert_fuses(cell, randn(T, B, H), state, params=list(cell.parameters()))


def test_a_cell_in_int8_stays_in_int8():
    cell = fast.freeze(nn.GRUCell(64, 64), precision="int8")
    xs, h = torch.randn(T, B, 64), torch.zeros(B, 64)
    with pytest.warns(UserWarning, match="frozen with a precision"):
        assert torch.equal(fast.Scan(cell)(xs, h)[0], loop(cell, xs, h)[0])


def test_a_cell_that_returns_an_output_too_is_told_so():
    with pytest.raises(TypeError, match="next state and nothing else"):
        fused(lambda x, h: (h + 1, h + 1), randn(T, B, H), randn(B, H))


def test_it_warns_once_and_a_written_input_stays_written(recwarn):
    scan, xs = fast.Scan(lambda x, h: h + x.mul_(2)), torch.ones(T, B, H)
    for _ in range(2):
        scan(xs, torch.zeros(B, H))
    assert len(recwarn) == 1
    assert (xs == 4).all()


def test_halves_and_autocast_run_as_the_loop():
    cell, xs = nn.GRUCell(H, H), torch.randn(T, B, H)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        assert_close(fast.Scan(cell)(xs, xs[0]), loop(cell, xs, xs[0]))
    with pytest.warns(UserWarning, match="bfloat16"):
        fast.Scan(cell.bfloat16())(xs.bfloat16(), xs[0].bfloat16())
