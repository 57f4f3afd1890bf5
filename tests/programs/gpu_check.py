"""`make gpu-check`: everything that needs a real GPU, offline, with the packages already there."""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORT_PATH = [ROOT / "tests", ROOT / "tests/support", ROOT / "tests/programs", ROOT]
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"
# Seconds that are kept for each part, within nine minutes. Earlier parts may use all the rest.
SHARES = {
    "build": 170,
    "self-check": 30,
    "bench": 100,
    "stand-ins": 20,
    "suite": 150,
    "sanitize": 70,
}
GRACE = 5  # seconds in which an interrupted command may report
SANITIZERS = ["memcheck", "racecheck"]


class Optional(list):
    """A command whose failure is left to the parts that need its work."""


def stop(processes):
    """Interrupted, pytest prints the failures so far, and Python where it was."""
    running = [process for process in processes if process.poll() is None]
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        for process in running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)
        wait(running, time.monotonic() + GRACE)


def wait(processes, deadline):
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def run(commands, deadline, environment=None):
    """Runs them at the same time, and returns what became of them."""
    # A shell's background job ignores SIGINT, and so would the commands.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    processes, needed = [], []
    try:
        for command in commands:
            processes.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
            )
            if not isinstance(command, Optional):
                needed.append(processes[-1])
        wait(processes, deadline)
        codes = [process.poll() for process in needed]
    except FileNotFoundError as error:
        return f"FAILED: {error.filename} is not installed"
    finally:
        stop(processes)
    return "FAILED: out of time" if None in codes else "FAILED" if any(codes) else "passed"


class Check:
    """Each part gives its commands."""

    def __init__(self, emulate):
        self.emulate = emulate
        self.python = [sys.executable, "-m", *(["emulator"] if emulate else [])]
        self.pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "--maxfail=30"]
        self.pytest += ["-o", "faulthandler_timeout=60", "-m", "emulated" if emulate else "gpu"]

    def build(self):
        shutil.rmtree(SITE, ignore_errors=True)
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        # GPU images lag behind, and Python 3.12 and scikit-build-core 1.1 will do.
        offline += ["--ignore-requires-python", "--config-settings=minimum-version=1.1"]
        install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", SITE, ROOT]
        return [
            ["env", "FASTRNN_CUDA=ON", "CUDAARCHS=native", *install],
            Optional(["env", "make", "emulator", f"BUILD_PYTHON={sys.executable}"]),
        ]

    def self_check(self):
        # `python -m fastrnn` alone would pass without a GPU.
        needs_a_gpu = [sys.executable, "-c", "import fastrnn; fastrnn.GRU(1, 1, device='cuda')"]
        return [[*self.python, "fastrnn"], *([] if self.emulate else [needs_a_gpu])]

    def bench(self):
        benchmarks = [sys.executable, "-m", "benchmarks", "--budget", "0.05"]
        if self.emulate:
            return [[*benchmarks, "gpu", "--rehearse", "--shape", "9,7,5,8,2", "--cells", "gru"]]
        suites = ["gpu --cells lstm", "gpu-loss", "gpu-linear-loss"]
        in_turn = " && ".join(f"{shlex.join(benchmarks)} {suite}" for suite in suites)
        return [["sh", "-c", in_turn]]

    def stand_ins(self):
        primitives = [*self.pytest, "tests/gpu/test_cuda_routes.py", "-k", "primitives"]
        return [primitives, *([] if self.emulate else [[*self.python, "check_cupy"]])]

    def suite(self):
        # Other files import peers that a GPU machine may lack.
        uses_a_device = re.compile(r"def \w+\([^)]*\b(backend|cuda)\b")
        tests = sorted(ROOT.glob("tests/**/test_*.py"))
        files = [path for path in tests if uses_a_device.search(path.read_text("utf-8"))]
        assert files, "no test uses a device"
        options = ["-k", "test_an_empty_row" if self.emulate else "not primitives"]
        if not self.emulate and importlib.util.find_spec("xdist"):
            options += ["-n", "auto", "--maxprocesses=8"]
        return [[*self.pytest, *options, *files]]

    def sanitize(self):
        exercise = [*self.python, "gpu_exercise"]
        if self.emulate:
            return [exercise]
        # Libraries probe the driver with calls that are meant to fail.
        options = ["--error-exitcode", "1", "--report-api-errors", "no"]
        options += ["--kernel-name", "kns=fastrnn"]
        return [["compute-sanitizer", "--tool", t, *options, *exercise] for t in SANITIZERS]

    def environment(self):
        paths = [*IMPORT_PATH, *([] if self.emulate else [SITE])]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(SHARES)}; default: all")
    parser.add_argument("--emulate", action="store_true", help="rehearse on the built emulator")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(SHARES):
        parser.error(f"expected some of {', '.join(SHARES)}, got {', '.join(unknown)}")
    parts = options.parts or list(SHARES)[options.emulate :]
    if not options.emulate and "build" not in parts and not SITE.exists():
        parts.insert(0, "build")

    check, summary = Check(options.emulate), {}
    end = time.monotonic() + sum(SHARES.values())
    for done, part in enumerate(parts, 1):
        print(f"== {part}", flush=True)
        start, deadline = time.monotonic(), end - sum(SHARES[later] for later in parts[done:])
        outcome = run(getattr(check, part.replace("-", "_"))(), deadline, check.environment())
        line = f"{part}: {outcome} ({time.monotonic() - start:.0f} s)"
        print(line, flush=True)
        summary[line] = outcome == "passed"
        if part == "build" and outcome != "passed":
            break
    print("== summary", *summary, sep="\n")
    return 0 if all(summary.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
