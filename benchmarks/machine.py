"""Facts about the machine and the installed libraries, to print beside the figures."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from . import worker
from .processes import Process
from .runner import Settings

_distributions = cache(metadata.packages_distributions)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(packages: Iterable[str], settings: Settings, on_gpu: bool = False) -> dict[str, Any]:
    process = Process(settings.threads, settings.isa_cap)
    try:
        function = f"{__package__}.contenders.{'on_gpu' if on_gpu else 'ours'}:machine"
        measured = process.call(worker.call, function, settings.dtype, settings.threads)
    finally:
        process.close()
    versions = {package: _version(package) for package in packages}
    return {"cpu": _cpu_name(), **measured, **asdict(settings), "versions": versions}


def _version(package: str) -> str:
    # Its distribution may have another name, as onnxruntime-gpu and tensorflow-cpu have.
    names = _distributions().get(package)
    return metadata.version(names[0]) if names else "(version unknown)"


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return found[1] if found else platform.machine()
