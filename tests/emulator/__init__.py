"""The CUDA back end on the host: its kernels under an emulator, and stand-ins for CuPy and for
PyTorch's GPU.

`make emulator` builds it. `python -m emulator MODULE ...`, from tests/, runs a program on it.
"""

import contextlib
import os
import sys

from fastrnn import _gpu

from . import cupy
from .library import controls, extension, is_built

# For runs that go without it on purpose. In any other, its tests fail if it is not built.
IS_LEFT_OUT = os.environ.get("FASTRNN_NO_EMULATOR") == "1"

FORWARD, REVERSE = 0, 1  # any larger schedule is the seed of a random one


@contextlib.contextmanager
def capture():
    """Inside, the stream says that it is being captured. The kernels still run at once."""
    cupy._state.capturing = True
    controls().emulator_set_capturing(True)
    try:
        yield
    finally:
        cupy._state.capturing = False
        controls().emulator_set_capturing(False)


def configure(
    schedule=FORWARD,
    multiprocessors=8,
    shared_bytes=227 << 10,
    clusters=True,
    refuses=False,
    capability=90,
):
    """With `refuses`, the device turns down every cluster and cooperative launch."""
    machine = multiprocessors, shared_bytes, clusters, refuses, capability
    controls().emulator_configure(schedule, *machine)


def install(monkeypatch):
    """Make the emulator what `device="cuda"` means, with no GPU used yet."""
    configure()
    controls().emulator_reset_devices()
    monkeypatch.setattr(_gpu, "extension", extension)
    monkeypatch.setattr(_gpu, "is_built", is_built)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return extension()
