"""Fixtures that choose where and how the kernels run."""

import os

# The reference's products are small, and BLAS threads that spin would only slow the suite down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Nor should PyTorch's spin on a core that another worker needs, or XLA optimise what runs once.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import emulator
import fastrnn
import selection
from devices import CUDA_ROUTES, CudaBackend, cuda_devices
from fastrnn import _cpu
from helpers import Backend

# Fixtures here only choose a back end, so the examples of one test may share them.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("medium", settings.get_profile("quick"), max_examples=500)
settings.register_profile(
    "thorough",
    settings.get_profile("quick"),
    derandomize=False,
    max_examples=20_000,
    print_blob=True,
)
settings.load_profile("quick")

# Plans that small problems would not get by themselves. All but "planned" run on three threads.
ROUTES = {
    "planned": {},
    "rows-packed": {"split": "rows", "pack": True, "grain": 1},
    "rows-shared": {"split": "rows", "pack": True, "share_packed": True, "grain": 1},
    "rows-unpacked": {"split": "rows", "pack": False, "grain": 1},
    "units-packed": {"split": "units", "pack": True, "grain": 1, "min_lines": 1},
    "units-unpacked": {"split": "units", "pack": False, "grain": 1, "min_lines": 1},
    "pipeline": {"split": "pipeline", "group_rows": 4, "chunk_rows": 3, "grain": 1},
    "rows-in-pieces": {"split": "rows", "group_rows": 2, "chunk_rows": 5, "grain": 1},
    "units-in-pieces": {"split": "units", "group_rows": 3, "chunk_rows": 1, "grain": 1},
}


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run N cases of each test at most")
    parser.addoption("--every-case", action="store_true", help="run pairwise tests in full")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that any case can be asked for
def pytest_collection_modifyitems(config, items):
    if not config.getoption("every_case"):
        items[:] = selection.pairwise(items)
    if count := config.getoption("sample"):
        items[:] = selection.sample(items, count)


@pytest.fixture(autouse=True)
def _restore_process_settings():
    isa, threads = _cpu.isa(), fastrnn.get_num_threads()
    yield
    _cpu.set_isa(isa)
    _cpu.override_plan()
    fastrnn.set_num_threads(threads)


def pytest_generate_tests(metafunc):
    """Each back end has routes of its own, so the two are chosen together."""
    isas, devices, wanted = _cpu.available_isas(), cuda_devices(), metafunc.fixturenames
    if "cuda" in wanted:
        metafunc.parametrize("cuda", devices, indirect=True)
    elif "backend" in wanted and "route" in wanted:
        pairs = [(isa, route) for isa in isas for route in ROUTES]
        pairs += [pytest.param(*d.values, r, marks=d.marks) for d in devices for r in CUDA_ROUTES]
        metafunc.parametrize(("backend", "route"), pairs, indirect=True)
    elif "backend" in wanted:
        metafunc.parametrize("backend", isas + devices, indirect=True)
    elif "route" in wanted:
        metafunc.parametrize("route", ROUTES, indirect=True)


@pytest.fixture
def emulated(monkeypatch):
    """The emulated extension, which `_gpu.extension()` returns during the test."""
    if emulator.IS_LEFT_OUT:
        pytest.skip("FASTRNN_NO_EMULATOR=1")
    if not emulator.is_built():
        pytest.fail("run `make emulator`, or set FASTRNN_NO_EMULATOR=1", pytrace=False)
    yield emulator.install(monkeypatch)
    emulator.extension().override_plan()


def _cuda_backend(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    backend = CudaBackend(request.param)
    request.addfinalizer(backend.extension.override_plan)
    return backend


@pytest.fixture
def cuda(request):
    """The emulator and the GPU in turn."""
    return _cuda_backend(request)


@pytest.fixture
def backend(request):
    """Each back end in turn. Tests build layers and call losses through it."""
    if request.param not in _cpu.available_isas():
        return _cuda_backend(request)
    _cpu.set_isa(request.param)
    return Backend()


@pytest.fixture(params=_cpu.available_isas())
def cpu(request):
    """Each instruction set in turn, for tests of what only the CPU has."""
    _cpu.set_isa(request.param)
    return Backend()


@pytest.fixture
def route(request):
    """Each planner route in turn."""
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else None
    if isinstance(backend, CudaBackend):
        plan, schedule = CUDA_ROUTES[request.param]
        backend.force(schedule, **plan)
    elif plan := ROUTES[request.param]:
        _cpu.override_plan(**plan)
        fastrnn.set_num_threads(3)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def sizes(request):
    """(inputs, hidden, batch, steps), which differ from case to case but not among devices."""
    case = {name: v for name, v in request.node.callspec.params.items() if name != "backend"}
    rng = np.random.default_rng(selection.checksum((request.function.__name__, case)))
    # Fewer units or rows would not fill the routes, and would upset a layer norm.
    return rng.integers([3, 16, 3, 2], [40, 70, 20, 7], endpoint=True).tolist()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
