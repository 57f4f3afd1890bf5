"""`fastrnn.torch.Scan`: what it takes."""

import collections
import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_scans import B, H, T, V, W, assert_fuses, fused, loop, with_gradients

import fastrnn.torch as fast
from torch_helpers import assert_close, build_cell, each_cell, randn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


FUNCTIONS = [
    "a * ((a > 0) * (a == a)) + torch.sigmoid(input=a).sum(axis=1, keepdims=True) + F.hardswish(a)",
    "a @ F.normalize(W) + torch.dropout(a, 0.5, False)",
    "torch.add(a, other=V) * torch.mul(a, other=a) + torch.dropout(a, 0.5, train=False)",
    "torch.lerp(a * 1e12, a, 1.0) + torch.erfc(a + 6).log() / 50",
    "F.leaky_relu(a, 0.2) + F.relu6(8 * a) + F.hardtanh(a, -0.5, 0.5)",
    "F.hardsigmoid(4 * a) / 1e4",  # PyTorch rounds its slope to float32
    "F.selu(a) + F.mish(a) + F.softsign(a) + F.logsigmoid(a) + F.gelu(a, approximate='tanh')",
    "F.prelu(a, V) + F.prelu(a, V[:1]) + F.glu(torch.cat([a, a * V], 1))",
    "F.softplus(30 * a, 2, 5) / 30 + torch.logaddexp(a, V) + torch.special.expit(a)",
    "torch.lerp(a, V, 0.3) + torch.addcmul(a, a, V, value=2) + torch.add(a, V, alpha=3)",
    "a.clamp(V - 1, V) + a.clamp_min(0) + torch.max(a, -a) + a.masked_fill(a > 0, 2) + a.sign()",
    "(a * a + 1).rsqrt() + 2 / (a.square() + 1) + (a.abs() + 1) ** -0.5 + a**3 - (1 - a)",
    "a.where((a > 0) & ~(a > 1), V) + (a != 0).to(a.dtype) + (a <= V).type_as(a)",
    "a / (a.std(1, keepdim=True) + 1) + a.var(-1, correction=0)[:, None] + a.sum(1).unsqueeze(1)",
    "F.layer_norm(a.view(B, 2, 2), [2], V[:2], V[2:]).flatten(1) + F.rms_norm(a, (H,), V)",
    "torch.addmm(V, a, W) + (W @ a.T).T + a.mm(W.t()) + (a @ V)[:, None]",
    "torch.bmm(a.view(B, 2, 2).transpose(0, 1), W.view(2, 2, 4)).sum(0)",
    "torch.einsum('...i,ij->...j', a, W) + (a.view(B, 2, 1, 2) @ W[:2].view(2, 2, 2)).view(B, H)",
    "torch.stack(a.split([1, 3], 1)[1].unbind(1) + (a[..., 0],), 1) + a.flip(1) + a.roll(1, 1)",
    "torch.cat([a[:, :2], torch.ones_like(a[:, :1]), V[:B, None]], 1) + a[:, :2].repeat(1, 2)",
    "F.relu((a * 2).add_(V).mul_(a), inplace=True) + F.dropout(a, 0.5, False)",
    "a * np.float64(0.5) + a.new_full((B, H), 2) * torch.tensor(3.0) * a.shape[1] + a.data",
]


@pytest.mark.parametrize("text", FUNCTIONS)
def test_functions(text):
    def cell(x, h):
        return eval(text, globals() | {"a": x + h, "np": np, "F": F, "V": V}) / 8

    assert_fuses(cell, randn(T, B, H), randn(B, H))


@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.expm1,
        torch.log,
        torch.log1p,
        torch.sqrt,
        torch.erf,
        torch.erfc,
        torch.relu,
        torch.abs,
        F.softplus,
        F.logsigmoid,
        F.elu,
        lambda a: a.clamp(0, 1),
        lambda a: a.maximum(-a),
    ],
)
def test_extreme_arguments(cpu, dtype, function):
    sizes = [0, 1e-30, 1e-7, 0.3, 1, 17, 41, 86, 88.5, 700, 1e30, math.inf, math.nan]
    xs = torch.tensor([sizes, [-size for size in sizes]], dtype=getattr(torch, dtype))[:, None]
    y, _ = fused(lambda x, h: function(x), xs, torch.zeros_like(xs[0]))
    info = torch.finfo(xs.dtype)
    torch.testing.assert_close(y, function(xs), rtol=8 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.abs,
        F.hardtanh,
        F.logsigmoid,
        F.leaky_relu,
        lambda a: a.clamp(0, 1),
        lambda a: a.maximum(a * a),
    ],
)
def test_slopes_at_corners(function):
    xs = torch.tensor([[[0.0, 1, -1]]] * 2, dtype=torch.float64, requires_grad=True)
    assert_fuses(lambda x, h: function(x) + h, xs, randn(1, 3))


def test_the_curvature_of_elu_at_its_corner():
    xs = torch.tensor([[[0.0, 1, -1]]] * 2, dtype=torch.float64, requires_grad=True)

    def derivatives(run):
        y, _ = run(lambda x, h: F.elu(x, 0.5) + h, xs, torch.zeros_like(xs[0]))
        (slopes,) = torch.autograd.grad(y.sum(), xs, create_graph=True)
        return slopes, torch.autograd.grad(slopes.sum(), xs)

    assert_close(derivatives(fused), derivatives(loop))


@each_cell
def test_the_cells_of_torch_nn(cell):
    step = build_cell(cell)
    state = (randn(B, 7), randn(B, 7)) if cell == "lstm" else randn(B, 7)
    assert_fuses(step, randn(T, B, H), state, params=list(step.parameters()))


def test_our_own_cells():
    cell = fast.accelerate(build_cell("gru"))
    assert_fuses(cell, randn(T, B, H), randn(B, 7), params=list(cell.parameters()))


def test_what_the_loop_does_not_differentiate_gives_no_nan_and_no_gradient():
    def cell(x, state, limit, gain):
        h, norm = state[0], state[0].square().sum(1, keepdim=True).sqrt()
        return torch.tanh(gain * x.sqrt() + h / (norm + 0.1)) * (h < limit), norm * unused

    def derivatives(run):
        y, (h, _) = run(
            cell, xs, (torch.zeros_like(limit), torch.zeros_like(limit[:, :1])), limit, gain
        )
        first = torch.autograd.grad(
            y.sum(), [gain, limit, unused], create_graph=True, allow_unused=True
        )
        assert first[1:] == (None, None)
        return h.detach_(), first[0], torch.autograd.grad(first[0].square().sum(), gain)

    xs, limit, gain, unused = torch.rand(T, B, H).double(), randn(B, H) + 9, randn(B, H), randn(1)
    xs[:, :, 0] = 0
    assert_close(derivatives(fused), derivatives(loop))


def test_a_cell_with_more_values_than_registers():
    def cell(x, h):
        return (x + (w * torch.sigmoid(h[..., None] * w - w)).sum(1)) / 8

    w = randn(16, 16)
    assert_fuses(cell, randn(T, B, 16), randn(B, 16), params=[w])


def test_a_number_for_each_row_with_lengths():
    xs = randn(T, B)
    _, totals = fused(lambda x, h: h + x, xs, torch.zeros_like(xs[0]), lengths=[2, 0, T])
    assert_close(totals, torch.stack([xs[:2, 0].sum(), xs[:0, 1].sum(), xs[:, 2].sum()]))


def test_computed_weights_constants_and_states_of_any_shape():
    linear = nn.utils.parametrizations.orthogonal(nn.Linear(H, H, dtype=torch.float64))
    State = collections.namedtuple("State", "h total")

    def cell(x, state, gate, scale):
        h = torch.tanh(linear(state.h) * gate.sigmoid() + x * scale)
        return State(h, state.total + h.sum((1, 2)))

    state, constants = State(randn(B, 2, H), randn(B)), (randn(B, 1, H), randn())
    assert_fuses(cell, randn(T, B, 2, H), state, *constants, params=list(linear.parameters()))
    assert type(fused(cell, randn(T, B, 2, H), state, *constants)[1]) is State


def elman(x, h):
    return torch.tanh(x + h @ W)


@pytest.mark.parametrize("shape", [(T, H), (T, 1, H), (2, H, H), (1, B, H)])
def test_unbatched_and_short_inputs(shape):
    assert_fuses(elman, randn(*shape), randn(*shape[1:]))


def test_no_steps_and_only_the_last():
    xs, h = randn(T, B, H), randn(B, H)
    y, final = fused(elman, xs[:0], h)
    assert (y.shape, final) == ((0, B, H), h)
    last, final = fused(elman, xs, h, lengths=[2, 0, T], return_sequences=False)
    assert_close(
        [last, final],
        [torch.stack([loop(elman, xs[:2], h)[1][0], h[1], loop(elman, xs, h)[1][2]])] * 2,
    )


def test_a_change_that_no_guard_could_see():
    rate, scan = [0.5], fast.Scan(lambda x, h: rate[0] * h + x, strict=True)
    xs, h = randn(T, B, H), randn(B, H)
    for rate[0] in 0.5, 0.25, 1:
        assert_close(scan(xs, h), loop(scan.cell, xs, h))


def dual(function, xs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(xs, xs.cos()))).tangent


def total(function):
    return lambda xs: function(xs).sin().sum()


TRANSFORMS = {
    "forward over forward": lambda f, xs: torch.func.jacfwd(torch.func.jacfwd(total(f)))(xs),
    "forward over hessian": lambda f, xs: torch.func.jvp(
        lambda xs: torch.func.jvp(torch.func.grad(total(f)), (xs,), (xs,))[1], (xs,), (xs,)
    ),
    "batched forward": lambda f, xs: torch.autograd.functional.hessian(
        total(f), xs, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "dual": dual,
    "hessian": lambda f, xs: torch.func.hessian(total(f))(xs),
    "vmap": lambda f, xs: torch.func.vmap(f)(torch.stack([xs, 2 * xs])),
    "vmap of grad": lambda f, xs: torch.func.vmap(torch.func.grad(total(f)))(
        torch.stack([xs, 2 * xs])
    ),
    "third": lambda f, xs: torch.func.grad(
        total(torch.func.grad(total(torch.func.grad(total(f)))))
    )(xs),
    "batched": lambda f, xs: torch.autograd.functional.hessian(total(f), xs, vectorize=True),
    "checkpoint": lambda f, xs: with_gradients(checkpoint(f, xs, use_reentrant=False), [xs]),
    "inference": lambda f, xs: torch.inference_mode()(f)(xs),
    "compile": lambda f, xs: with_gradients(torch.compile(f, backend="aot_eager")(xs), [xs]),
    "in place": lambda f, xs: with_gradients(f(xs).mul_(2), [xs]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    xs, scan = randn(T, B, H), fast.Scan(lambda x, h, w: torch.tanh(x + h @ w), strict=True)
    found = TRANSFORMS[transform](lambda xs: scan(xs, xs[0], W * xs[1, 0])[0], xs)
    assert_close(
        found, TRANSFORMS[transform](lambda xs: loop(scan.cell, xs, xs[0], W * xs[1, 0])[0], xs)
    )


def test_it_copies_pickles_and_exports():
    scan, xs = fast.Scan(nn.GRUCell(H, H), reverse=True), torch.randn(T, B, H)
    expected = scan(xs, xs[0])
    exported = torch.export.export(scan, (xs, xs[0].clone())).module()
    for other in copy.deepcopy(scan), pickle.loads(pickle.dumps(scan)), exported:
        torch.testing.assert_close(other(xs, xs[0]), expected)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"state": None}, TypeError, "must be a tensor or a flat tuple"),
        ({"xs": [1, 2]}, TypeError, "xs must be"),
        ({"lengths": [1, 2]}, ValueError, "lengths must have shape"),
        ({"lengths": [1, 2, 9]}, ValueError, "between 0 and"),
        ({"lengths": [1.5, 2, 3]}, TypeError, "integers"),
        ({"mask": torch.ones(B, T)}, ValueError, "mask must have shape"),
        ({"mask": torch.full((T, B), 2)}, ValueError, "0/1"),
        ({"mask": torch.ones(T, B), "lengths": [1, 2, 3]}, ValueError, "not both"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        fast.Scan(elman)(**{"xs": randn(T, B, H), "state": randn(B, H)} | options)
