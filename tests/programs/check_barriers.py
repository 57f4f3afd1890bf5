"""`make check-barriers`: removes each barrier in turn, in a copy, and expects a test to fail."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COPY = ROOT / "build" / "barriers"

# What to remove.
BARRIERS = [
    r"sync_block\(\);",
    r"sync_warp\(\);",
    r"sync_cluster\(\);",
    r"await_inbox\([^;]*;",
    r"bits = bits >> 1[^;]*;",
]


def run(*command):
    paths = filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    return subprocess.run(command, cwd=COPY, env=environment, capture_output=True, text=True)


def first_failure():
    """The first test that fails on the sources as they are in the copy, or None."""
    built = run("make", "emulator", f"BUILD_PYTHON={sys.executable}")
    assert built.returncode == 0, built.stdout + built.stderr
    tests = ["tests/gpu/test_cuda_routes.py", "tests/scan/test_scan_random.py"]
    tests += ["-k", "schedule or team or several_blocks or on_cuda"]
    tested = run(sys.executable, "-m", "pytest", "-qx", "--tb=no", *tests)
    assert tested.returncode in (0, 1), tested.stdout + tested.stderr
    assert tested.returncode or " passed" in tested.stdout, tested.stdout
    return re.search(r"FAILED \S+::(\S+)", tested.stdout)[1] if tested.returncode else None


def main():
    for name in ("cmake", "csrc", "tests"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / name, COPY / name, ignore=ignored, dirs_exist_ok=True)
    for name in ("CMakeLists.txt", "Makefile", "pyproject.toml"):
        shutil.copy2(ROOT / name, COPY)
    assert first_failure() is None, "the tests fail with every barrier in place"

    unnoticed, removed = 0, set()
    for path in sorted((COPY / "csrc" / "cuda").rglob("*.*")):
        source = path.read_text("utf-8")
        found = [match for barrier in BARRIERS for match in re.finditer(barrier, source, re.S)]
        for match in found if path.name != "primitives.h" else []:
            path.write_text(source[: match.start()] + "void();" + source[match.end() :], "utf-8")
            failure = first_failure()
            path.write_text(source, "utf-8")
            unnoticed += failure is None
            removed.add(match.re.pattern)
            line = source.count("\n", 0, match.start()) + 1
            print(f"{path.name}:{line}: {failure or 'NO TEST FAILED'}", flush=True)
    assert removed == set(BARRIERS), f"not found in the sources: {set(BARRIERS) - removed}"
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
