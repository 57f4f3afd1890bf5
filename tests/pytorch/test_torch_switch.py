"""Under `enable()`, torch.nn's modules run on our kernels and behave as they do without it."""

import io
import itertools
import threading
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
import fastrnn.torch as fast
from fastrnn import _cpu, _usage
from helpers import run_python
from torch_helpers import (
    MODULES,
    WIDTH,
    B,
    H,
    T,
    assert_close,
    assert_same,
    build,
    build_cell,
    each_cell,
    each_module,
    original,
    randn,
    random_input,
    run,
    switched_on,
    tensors,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:LSTM with projections"
)


def plain(*arguments, **options):
    return original(build(*arguments, **options))


def layouts(results):
    """The strides of an axis of one element mean nothing."""
    return [
        (t.dtype, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        for t in tensors(results)
    ]


def assert_as_without(function, reason=None, close=assert_close):
    torch.manual_seed(1)
    expected, generator = function(), torch.get_rng_state()
    torch.manual_seed(1)
    with switched_on(reason):
        got = function()
    close(got, expected)
    assert torch.equal(torch.get_rng_state(), generator)
    return got, expected


@given(
    cell=st.sampled_from(list(MODULES)),
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    depth=st.sampled_from([(1, 0.0), (3, 0.0), (3, 0.4)]),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    form=st.sampled_from(["batched", "unbatched", "packed"]),
    with_state=st.booleans(),
    training=st.booleans(),
)
def test_results_layouts_and_random_numbers(
    cell, options, depth, lengths, form, with_state, training
):
    module = plain(cell, depth[0], dropout=depth[1], **options).train(training)
    x, state = random_input(module, None if form == "unbatched" else len(lengths), max(lengths))
    if form == "packed":
        x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
    got, expected = assert_as_without(lambda: run(module, *(x, state)[: 1 + with_state]))
    assert layouts(got[0]) == layouts(expected[0])


@each_module
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_float32_with_dropout_in_each_mode(cell, mode):
    module = plain(cell, dtype=torch.float32, dropout=0.5, batch_first=True)
    x, _ = random_input(module)
    with mode():
        got, expected = assert_as_without(lambda: module(x), close=torch.testing.assert_close)
    assert layouts(got) == layouts(expected)
    assert got[0].requires_grad == expected[0].requires_grad


@each_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_types_under_autocast(cell, dtype):
    module = plain(cell, dtype=torch.float32, dropout=0.5)
    x, state = random_input(module)
    calls = [
        (module, x),
        (module, x.to(dtype)),
        (module, pack_padded_sequence(x, [4, 4, 4])),
        (module, pack_padded_sequence(x, [5, 2, 1]), state),
    ]
    if "projected" not in cell:
        calls.append((build_cell(cell, torch.float32), x[0]))
    for (function, *arguments), grad in itertools.product(calls, (False, True)):
        with torch.autocast("cpu", dtype), torch.set_grad_enabled(grad):
            try:
                function(*arguments)
            except RuntimeError:  # oneDNN lacks some types on some processors
                continue
            got, expected = assert_as_without(
                lambda f=function, a=arguments: tensors(f(*a)),
                close=lambda *pair: torch.testing.assert_close(*pair, rtol=0.05, atol=0.05),
            )
        assert layouts(got) == layouts(expected)


class Subclass(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Subclass(WIDTH, H).double(),
        lambda: parametrizations.weight_norm(plain(), "weight_hh_l0"),
        lambda: torch.jit.script(Model().double()),
        lambda: torch.jit.trace(plain("gru"), randn(T, B, WIDTH)),
    ],
    ids=["subclass", "weight-norm", "scripted", "traced"],
)
def test_it_reaches_modules_however_they_were_made(make):
    module, x = make(), randn(T, B, WIDTH)
    assert_as_without(lambda: run(module, x))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_strided_input_may_be_written_before_backward(create_graph):
    def residual():
        hidden = 2 * x
        hidden += module(hidden)[0][..., :WIDTH]
        return torch.autograd.grad(
            hidden.sum(), [x, module.weight_ih_l0], create_graph=create_graph
        )

    module, x = (
        plain("lstm", 1, torch.float32, batch_first=True),
        randn(B, T, WIDTH, dtype=torch.float32),
    )
    assert_as_without(residual, close=torch.testing.assert_close)


def test_our_own_modules_leave_subclassed_weights_and_states_to_torch_nn():
    class Tagged(torch.Tensor):
        pass

    def per_sample(module):
        call_for_per_sample_grads(module, batch_size=B, batch_first=False)(x.detach())[
            0
        ].sum().backward()
        return module.weight_hh_l0.grad_sample

    x, h = random_input(build("gru"))
    assert_same(per_sample(build("gru")), per_sample(plain("gru")))
    assert type(build("gru")(x, h.as_subclass(Tagged))[0]) is Tagged
    assert type(fast.accelerate(build_cell("gru"))(x[0], h[0].as_subclass(Tagged))) is Tagged


def count_flops(module, x):
    with FlopCounterMode(display=False) as counter:
        module(x)[0].sum().backward()
    assert counter.get_total_flops() > 0
    return torch.tensor(counter.get_total_flops())


def tangent(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            module(forward_ad.make_dual(x, torch.ones_like(x)))[0]
        ).tangent


def per_sample_gradients(module, x):
    def loss(params, x):
        return torch.func.functional_call(module, params, x)[0].sum()

    params = {name: param.detach() for name, param in module.named_parameters()}
    return [torch.func.grad(loss)(params, sample) for sample in x.unbind(1)]


NOT_FOR_THE_KERNELS = [
    (count_flops, "dispatch mode"),
    (tangent, "forward-mode"),
    (per_sample_gradients, "torch.func"),
]


@pytest.mark.parametrize(("use", "reason"), NOT_FOR_THE_KERNELS)
def test_the_rest_runs_on_pytorchs_code(use, reason):
    module, x = plain("gru"), randn(T, B, WIDTH)
    assert_as_without(lambda: use(module, x), reason, assert_same)


@pytest.mark.parametrize("use", [use for use, _ in NOT_FOR_THE_KERNELS])
@pytest.mark.parametrize("batch_first", [False, True])
def test_our_own_modules_take_the_rest_too(use, batch_first):
    module, x = build("gru", batch_first=batch_first), randn(T, B, WIDTH)
    assert_close(use(module, x), use(original(module), x))
    with FlopCounterMode(display=False):
        assert module(x)[0].is_contiguous()


@pytest.mark.parametrize(
    ("options", "reason"), [({"dtype": torch.complex64}, "complex64"), ({"device": "meta"}, "Meta")]
)
def test_other_types_and_devices(options, reason):
    module = nn.RNN(WIDTH, H, **options)
    with switched_on(reason):
        assert module(torch.ones(T, B, WIDTH, **options))[0].shape == (T, B, H)


def bad_calls():
    module, cell = plain(), build_cell("gru")
    x, (h, c) = random_input(module)
    weights, rest = module._flat_weights, (True, 2, 0.0, False, False, False)
    yield lambda: module(x[:0])
    yield lambda: cell(x[0, :, :3])
    yield lambda: cell(x[0], h[0, :2])
    yield lambda: cell(x[0].float())
    yield lambda: build_cell("gru", torch.float32)(x[0].half())
    yield lambda: torch.lstm(x, (h.float(), c), weights, *rest)
    yield lambda: torch.lstm(x, (h,), weights, *rest)
    yield lambda: torch.lstm(x, (h[:1], c[:1]), weights, *rest)
    yield lambda: torch.lstm(x, (h, c), weights[:-1], *rest)
    yield lambda: torch.lstm(x, (h, c), weights, True, 2, 1.5, True, False, False)
    yield lambda: torch.lstm(
        x[0], torch.tensor([B], dtype=torch.int32), (h, c), weights, *rest[:-1]
    )


@pytest.mark.parametrize("call", list(bad_calls()))
def test_bad_arguments_raise_pytorchs_own_errors(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call()
    with fast.enable(), pytest.raises(expected.type) as got:
        call()
    assert str(got.value) == str(expected.value)


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
def test_a_failure_of_the_kernels_is_not_swallowed(error, monkeypatch):
    def fail(*arguments):
        raise error("in the kernels")

    monkeypatch.setattr(_cpu.Layer, "forward", fail)
    with fast.enable(), pytest.raises(error, match="in the kernels"):
        plain()(randn(T, B, WIDTH))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(WIDTH, H), nn.GRUCell(H, H)

    def forward(self, x):
        return self.cell(self.lstm(x)[0][-1])


@pytest.mark.filterwarnings("ignore")
def test_captured_graphs_run_without_fastrnn(tmp_path):
    model, x = Model().eval(), torch.randn(T, B, WIDTH)
    with fast.enable():
        torch.jit.trace(model, x).save(tmp_path / "traced.pt")
        exported = torch.export.export(model, (x,))
        torch.export.save(exported, tmp_path / "exported.pt2")
        assert "fastrnn" not in str(exported.run_decompositions().graph)
        torch.save((x, model(x)), tmp_path / "expected.pt")
    script = """if True:
        import sys, torch
        x, y = torch.load("expected.pt")
        torch.testing.assert_close(torch.jit.load("traced.pt")(x), y)
        torch.testing.assert_close(torch.export.load("exported.pt2").module()(x), y)
        assert "fastrnn" not in sys.modules
    """
    process = run_python("-c", script, cwd=tmp_path)
    assert process.returncode == 0, process.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "line", [lambda model: fast.enable(), fast.accelerate], ids=["switch", "modules"]
)
@pytest.mark.parametrize("make", [Model, lambda: nn.GRU(WIDTH, H)])
def test_onnx_export_is_as_without_us(line, make):
    def exported(model):
        torch.onnx.export(model, (torch.ones(T, B, WIDTH),), file := io.BytesIO(), dynamo=False)
        return [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]

    onnx, model = pytest.importorskip("onnx"), make().eval()
    expected = exported(model)
    with fast.disable():
        line(model)
        assert exported(model) == expected


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_torch_compile(allow_rnn):
    graphs, model, x = [], Model().double(), randn(T, B, WIDTH)
    expected = run(model, x)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with torch._dynamo.config.patch(allow_rnn=allow_rnn), fast.enable():
        assert_close(run(compiled, x), expected)
    assert graphs or not allow_rnn
    assert not any("fastrnn" in graph.print_readable(False) for graph in graphs)


def test_settings_nest_and_nothing_warns():
    module, x = plain(), randn(T, B, WIDTH)
    _usage._counts.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with fast.enable():
            with fast.disable():
                assert not fast.is_enabled()
                module(x)
            with fast.enable(precision="bf16"):
                module(x)
            assert fast.is_enabled()
            module(x)
    assert not fast.is_enabled()
    module(x)
    assert fastrnn.usage() == [("torch.nn.LSTM(4, 7)", 2, None)]
    with pytest.raises(ValueError, match="precision must be one of"):
        fast.enable(precision="int4")
    assert not fast.is_enabled()


def test_precision_reaches_the_kernels():
    torch.manual_seed(0)
    module, x = nn.GRU(64, 64), torch.randn(20, 8, 64)
    layer = fastrnn.GRU(64, 64, time_major=True, precision="bf16", params=module.state_dict())
    with switched_on(precision="bf16"), torch.no_grad():
        torch.testing.assert_close(module(x)[0], torch.from_numpy(layer(x.numpy())[0]))


def test_it_holds_for_other_threads_and_may_be_thrown_meanwhile():
    module, x, stop, results = plain("gru"), randn(T, B, WIDTH), threading.Event(), []

    def serve():
        while not stop.is_set():
            results.append(module(x)[0].detach())

    _usage._counts.clear()
    (thread := threading.Thread(target=serve)).start()
    for _ in range(30):
        with fast.enable():
            count = len(results)
            while len(results) < count + 2 and thread.is_alive():
                stop.wait(0.001)
    stop.set()
    thread.join()
    assert fastrnn.usage()[0].calls >= 30
    assert_close(results, [module(x)[0].detach()] * len(results))


def test_usage_is_bounded():
    _usage._counts.clear()
    with fast.enable(), torch.no_grad():
        for width in range(1, 301):
            nn.RNNCell(width, 1)(torch.ones(1, width))
    assert len(fastrnn.usage()) == 257
    assert sum(entry.calls for entry in fastrnn.usage()) == 300


@each_cell
def test_the_profiler_names_our_calls(cell):
    module, step, x = plain(cell), build_cell(cell), randn(T, B, WIDTH)
    with fast.enable(), torch.profiler.profile() as profile:
        run(module, x), run(step, x[0])
        fast.sequence_loss(x, torch.zeros(T, B, dtype=torch.int64))
    kind = module.mode.partition("_")[0].lower()
    endings = "", "_backward", "_cell", "_cell_backward"
    expected = {"fastrnn::cross_entropy", *(f"fastrnn::{kind}{ending}" for ending in endings)}
    assert expected <= {event.name for event in profile.events()}


def test_a_missing_private_function_is_a_clear_error():
    process = run_python(
        "-c", "import torch; del torch._C._any_requires_grad; import fastrnn.torch"
    )
    assert "ImportError: fastrnn.torch needs torch._C._any_requires_grad" in process.stderr
