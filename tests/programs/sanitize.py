"""Builds the extension under each sanitizer, and runs tests on it. Needs GCC on Linux.

Other arguments go to pytest, in place of the usual tests.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]

QUICK = [
    "tests/runtime/test_sanitizers.py",
    "tests/runtime/test_extension.py",
    "tests/kernels/test_properties.py",
    "tests/scan/test_listing.py",
    "tests/runtime/test_threads.py::test_the_thread_count_may_change_during_calls",
    "tests/runtime/test_threads.py::test_a_forked_child_gets_the_same_result",
]
TOPICS = {
    "runtime": ["sanitizers", "extension", "threads"],
    "kernels": ["properties", "bf16", "layers", "losses", "options", "padding"],
    "api": ["calls", "errors"],
    "scan": ["listing", "scan_random"],
    "gpu": ["cuda_calls", "cuda_routes"],
}
FULL = ["--hypothesis-profile=medium"]
FULL += [f"tests/{folder}/test_{topic}.py" for folder in TOPICS for topic in TOPICS[folder]]

# For each sanitizer's library: the compiler's flag, and the variables that the library reads.
SANITIZERS = {
    "asan": (
        "address,undefined,float-cast-overflow",
        {
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        },
    ),
    "tsan": ("thread", {"TSAN_OPTIONS": "halt_on_error=1:die_after_fork=0"}),
}


def run(*command, **variables):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": tools} | variables
    result = subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    if result.returncode:
        sys.exit(f"{result.stdout}\nfailed: {' '.join(map(str, command))}")
    return result.stdout.strip()


def build(folder, flag, emulated, quick):
    """Leaves an importable fastrnn in `folder`."""
    definitions = {
        "FASTRNN_SANITIZE": flag,
        "FASTRNN_EMULATOR": emulated,
        "FASTRNN_SANITIZE_QUICKLY": quick,
        # Instruction sets differ in what they touch, but hardly in what their threads share.
        "FASTRNN_BASELINE_ONLY": quick and flag == "thread",
        "CMAKE_CXX_COMPILER": "g++",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in definitions.items()]
    run("cmake", "-B", folder, "-G", "Ninja", *options, FASTRNN_CUDA="OFF")
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    shutil.rmtree(folder / "fastrnn", ignore_errors=True)
    shutil.copytree(
        ROOT / "python/fastrnn", folder / "fastrnn", ignore=shutil.ignore_patterns("*.so")
    )
    run("cmake", "--install", folder, "--prefix", folder)


def check(name, pytest_arguments, quick):
    flag, variables = SANITIZERS[name]
    folder = ROOT / "build" / name
    # The emulator starts no threads, and takes too long to build for a quick run.
    emulated = name == "asan" and not quick
    build(folder, flag, emulated, quick)
    where = "import importlib.util as u; print(u.find_spec('fastrnn').origin)"
    found = run(sys.executable, "-c", where, PYTHONPATH=str(folder))
    if not Path(found).is_relative_to(folder):
        sys.exit(f"the editable installation at {found} hides this build: use `make sanitize`")
    # Python links no C++ library, and a sanitizer looks for `throw` as soon as it is loaded.
    libraries = [run("g++", f"-print-file-name=lib{stem}.so") for stem in (name, "stdc++")]
    report = run(
        *(sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", *pytest_arguments),
        LD_PRELOAD=" ".join(libraries),
        PYTHONPATH=str(folder),
        FASTRNN_SANITIZER=name,
        FASTRNN_EMULATOR_PATH=str(folder / "tests/emulator"),
        FASTRNN_NO_EMULATOR="0" if emulated else "1",
        **variables,
    )
    print(f"-fsanitize={flag}: {report.splitlines()[-1]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run a part of the CPU's tests")
    parser.add_argument("--only", choices=SANITIZERS)
    options, arguments = parser.parse_known_args()
    arguments = arguments or (QUICK if options.quick else FULL)
    names = [options.only] if options.only else SANITIZERS
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: check(name, arguments, options.quick), names))


if __name__ == "__main__":
    main()
