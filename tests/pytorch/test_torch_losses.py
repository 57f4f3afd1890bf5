"""fastrnn.torch's losses against the same thing written with PyTorch's operations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastrnn.torch as fast
from fastrnn import _cpu
from helpers import REDUCTIONS, each_tensorflow_value
from torch_helpers import B, H, T, assert_close, assert_same, randn, tensors, with_gradients

V = 11


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def unfused(logits, targets, weights, lengths, batch_first, reduction, label_smoothing):
    losses = F.cross_entropy(
        logits.movedim(-1, 1), targets, reduction="none", label_smoothing=label_smoothing
    )
    live = torch.arange(T) < lengths[:, None]
    weights = weights * (targets != -100) * (live if batch_first else live.T)
    losses = losses * weights
    if reduction in ("none", "sum"):
        return losses if reduction == "none" else losses.sum()
    axes = {"mean": (0, 1), "per_sequence": int(batch_first), "per_step": int(not batch_first)}
    return losses.sum(axes[reduction]) / weights.sum(axes[reduction]).clamp(min=1e-30)


@given(
    reduction=st.sampled_from(REDUCTIONS),
    batch_first=st.booleans(),
    label_smoothing=st.sampled_from([0.0, 0.2]),
    trained=st.sets(st.integers(0, 2), min_size=1),
    seed=st.integers(0, 100),
)
def test_equal_the_unfused_loss_under_any_upstream_gradient(trained, seed, **options):
    torch.manual_seed(seed)
    grid = (B, T) if options["batch_first"] else (T, B)
    linear = [randn(*grid, H), randn(V, H), 10 * randn(V).detach()]
    for index, tensor in enumerate(linear):
        tensor.requires_grad_(index in trained)
    targets = torch.randint(V, grid[::-1]).masked_fill(torch.rand(grid[::-1]) < 0.2, -100).T
    weights = torch.rand(grid, dtype=torch.float64) * (torch.rand(grid) < 0.8)
    options["lengths"] = torch.randint(T + 1, (B,))
    logits = F.linear(*linear)
    before = [tensor.detach().clone() for tensor in (logits, *linear)]

    expected = with_gradients(unfused(logits, targets, weights, **options), linear)
    plain = fast.sequence_loss(logits, targets, weights, **options)
    fused = fast.linear_sequence_loss(*linear, targets, weights, **options)
    for loss in (plain, fused, plain, fused):
        got = with_gradients(loss, linear)
        assert_close(got, expected)
        for grad in got[1]:
            grad.zero_()  # it belongs to the caller, and the next pass must not depend on it
    assert_same([logits, *linear], before)
    with torch.no_grad():
        assert_close(fast.linear_sequence_loss(*linear, targets, weights, **options), fused)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(reduction):
    targets = torch.randint(V, (B,))
    assert torch.autograd.gradcheck(
        lambda logits: fast.sequence_loss(logits, targets, reduction=reduction), randn(B, V)
    )
    assert torch.autograd.gradcheck(
        lambda x, weight: fast.linear_sequence_loss(x, weight, None, targets, reduction=reduction),
        (randn(B, H), randn(V, H)),
    )


@each_tensorflow_value
def test_values_that_tensorflow_printed(logits, expected):
    loss = fast.sequence_loss(torch.tensor([logits]), [[1, 1, 1]], [[1, 1, 1]])
    assert loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("values", "target", "weight"),
    [([-torch.inf, 0.0], 1, 1), ([torch.nan, 1.0], -100, 1), ([torch.nan, 1.0], 0, 0)],
)
def test_zero_loss_and_gradient(values, target, weight):
    logits = torch.tensor([values], requires_grad=True)
    results = with_gradients(fast.sequence_loss(logits, [target], [weight]), logits)
    assert_same(tensors(results), [torch.zeros(()), torch.zeros(1, 2)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_give_a_float32_loss(dtype):
    x, weight, targets = randn(T, B, H, dtype=dtype), randn(V, H).float(), torch.randint(V, (T, B))
    with torch.autocast("cpu", dtype):
        logits = F.linear(x, weight)
        plain = fast.sequence_loss(logits, targets.int())
        fused = fast.linear_sequence_loss(x, weight, None, targets)
    for loss, scores in ((plain, logits.float()), (fused, F.linear(x.float(), weight))):
        expected = F.cross_entropy(scores.flatten(0, 1), targets.flatten())
        torch.testing.assert_close(with_gradients(loss, x), with_gradients(expected, x))


@pytest.mark.parametrize(("positions", "classes"), [(1, 7), (19, 7000), (70, 7000), (70, 50)])
def test_bfloat16_weights_get_the_gradients_of_their_values(positions, classes):
    x, weight = randn(positions, 37, dtype=torch.bfloat16), randn(classes, 37, dtype=torch.bfloat16)
    targets = torch.randint(classes, (positions,))
    ours = fast.linear_sequence_loss(x, weight, None, targets, precision="highest")
    expected = F.cross_entropy(F.linear(x.float(), weight.float()), targets)
    torch.testing.assert_close(*(with_gradients(loss, [x, weight]) for loss in (ours, expected)))


@pytest.mark.parametrize(("half", "precision"), [(None, "highest"), (torch.bfloat16, "bf16")])
def test_the_linear_loss_follows_autocast(half, precision):
    x, weight, targets = randn(200, 128).float(), randn(100, 128).float(), torch.randint(9, (200,))
    run = partial(fast.linear_sequence_loss, x, weight, None, targets, reduction="none")
    with torch.autocast("cpu", half, enabled=half is not None):
        chosen, exact = run(), run(precision="highest")
    assert torch.equal(chosen, run(precision=precision))
    assert torch.equal(exact, run())


def test_changing_the_targets_before_backward_raises_or_changes_nothing():
    logits, targets = randn(B, V), torch.randint(1, V, (B,))
    expected = with_gradients(F.cross_entropy(logits, targets), logits)
    mean, each = (fast.sequence_loss(logits, targets, reduction=r) for r in ("mean", "none"))
    targets.zero_()
    assert_close(with_gradients(mean, logits), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        each.sum().backward()


@pytest.mark.parametrize("classes", [1, 3, 33, 700])
@pytest.mark.parametrize("steps", [1, 5, 40])
@pytest.mark.parametrize("label_smoothing", [0, 0.2])
def test_transposed_logits_get_a_gradient_in_their_own_layout(cpu, classes, steps, label_smoothing):
    scores, targets = randn(B, classes, steps), torch.randint(classes, (B, steps))
    targets[1, ::3] = -100
    logits = scores.transpose(1, 2)
    expected = 0.3 * F.cross_entropy(scores, targets, label_smoothing=label_smoothing)
    loss = 0.3 * fast.sequence_loss(logits, targets, label_smoothing=label_smoothing)
    assert_close(with_gradients(loss, scores), with_gradients(expected, scores))
    assert torch.autograd.grad(loss, logits)[0].transpose(1, 2).is_contiguous()


def test_a_gradient_that_was_formed_early_serves_a_retained_graph():
    logits, targets = randn(B, V), torch.randint(V, (B,))
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, targets), logits)
    loss = fast.sequence_loss(logits, targets)
    for factor, retain in ((1, True), (2, True), (3, False)):
        (grad,) = torch.autograd.grad(factor * loss, logits, retain_graph=retain)
        assert_close(grad, factor * expected)
        grad.zero_()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [1, 2, 3]}, ValueError, "batch_first must be True or False with lengths"),
        ({"reduction": "per_step"}, ValueError, "batch_first must be .* reduction='per_step'"),
        ({"time_major": True}, TypeError, "no option 'time_major'"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"reduction": None}, TypeError, "reduction must be a name"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing must lie between 0 and 1"),
        ({"targets": torch.full((B, T), V)}, ValueError, "targets must lie between 0 and 10"),
        ({"targets": torch.zeros(B, T)}, TypeError, "targets must hold integers, got float32"),
        ({"targets": None}, TypeError, "targets must hold integers, got None"),
        ({"weights": torch.ones(V)}, ValueError, r"weights must have shape \(3, 5\)"),
        ({"weights": -torch.ones(B, T)}, ValueError, "weights must not be negative"),
        ({"weights": randn(B, T)}, ValueError, "weights must not require a gradient"),
        ({"logits": torch.zeros(B, T, V).long()}, TypeError, "logits must be .* got torch.int64"),
        ({"logits": torch.zeros(())}, ValueError, "logits must have shape"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    good = {"logits": randn(B, T, V), "targets": torch.zeros(B, T, dtype=torch.int64)}
    with pytest.raises(error, match=message):
        fast.sequence_loss(**good | arguments)


@pytest.mark.parametrize(("positions", "early"), [(H - 1, [1, 0, 0]), (H, [1, 1, 1])])
def test_calls_form_the_weight_gradient_early_only_while_memory_allows(
    positions, early, monkeypatch
):
    """Early, a call takes one product less. Either way it gives the same bits."""
    linear_loss, asked = _cpu.linear_loss, []
    monkeypatch.setattr(_cpu, "linear_loss", lambda *a: asked.append(a[5]) or linear_loss(*a))
    linear = randn(positions, H), randn(V + 1, H), randn(V + 1)
    for _ in range(2):  # `backward` frees the place, though the losses are still alive
        asked.clear()
        losses = [0.3 * fast.linear_sequence_loss(*linear, [1] * positions) for _ in early]
        assert asked == early
        first, *others = (with_gradients(loss, linear) for loss in losses)
        assert_same(others, [first] * 2)
