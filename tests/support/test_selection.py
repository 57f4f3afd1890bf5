"""The cases that the suite leaves out are those that it can spare."""

import json
from itertools import combinations
from pathlib import Path

from helpers import run_python

COLLECT = """
import json, os, pytest
os.environ.pop("FASTRNN_NO_EMULATOR", None)  # collecting its cases needs no build

class Report:
    def pytest_collection_finish(self, session):
        print(json.dumps([
            [item.originalname, bool(item.get_closest_marker("pairwise")), item.callspec.params]
            for item in session.items
        ]))

pytest.main(plugins=[Report()])
"""


def collect(*options):
    layers = Path(__file__).parents[1] / "kernels" / "test_layers.py"
    process = run_python("-c", COLLECT, layers, "--collect-only", "-qqq", "-s", *options)
    return json.loads(next(line for line in process.stdout.splitlines() if line.startswith("[[")))


def device_of(case):
    backend = case[2].get("backend")
    return backend if backend in ("emulated", "gpu") else "cpu"


def pairs(cases):
    return {
        (case[0], device_of(case), *pair)
        for case in cases
        for pair in combinations(case[2].items(), 2)
    }


def test_pairwise_cases_hold_every_pair_and_all_other_cases_stay():
    every, chosen = collect("--every-case"), collect()
    assert pairs(chosen) == pairs(every)
    assert len(chosen) < len(every) / 3
    assert all(case in chosen for case in every if device_of(case) == "gpu" or not case[1])


def test_a_sample_has_cases_of_every_test():
    names = [name for name, *_ in collect("--sample", "2")]
    assert sorted(names) == sorted([*{name for name, *_ in collect()}] * 2)
