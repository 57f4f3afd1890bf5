"""`python -m benchmarks.busy`: all threads against one, while other programs want the cores.

It compares mean times, since a median would hide the few calls that wait for a lost core.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable

from .contenders import ours
from .machine import usable_cpus
from .options import positive
from .rows import Draw, Recurrent
from .table import markdown

SHAPES = [(1, 1, 512, 512, 1), (1000, 1, 64, 64, 2), (1000, 1, 128, 128, 1), (300, 1, 64, 256, 1)]
TURNS = 3


def spin() -> None:
    while True:
        pass


def mean_time(run: Callable[[], object], seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        run()
        calls += 1
    return elapsed / calls


def speed_up(job: Callable, row: Recurrent, seconds: float) -> float:
    inputs = row.inputs(Draw("float32"))
    turns = [
        [
            mean_time(job(row, inputs, threads).run, seconds / TURNS)
            for threads in (1, usable_cpus())
        ]
        for _ in range(TURNS)
    ]
    one, every = map(sum, zip(*turns, strict=True))
    return one / every


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=positive(int), default=usable_cpus(), help="busy processes")
    parser.add_argument("--budget", type=positive(float), default=4.5, help="seconds for each time")
    options = parser.parse_args()
    for _ in range(options.loops):
        multiprocessing.Process(target=spin, daemon=True).start()
    rows = [Recurrent("", "lstm", *shape) for shape in SHAPES]
    columns = {"shape": [row.shape for row in rows]}
    for job in (ours.train, ours.infer):
        columns[job.__name__] = [f"{speed_up(job, row, options.budget):.2f}x" for row in rows]
    print(f"An LSTM on {usable_cpus()} threads over one, beside {options.loops} busy loops.\n")
    print(*markdown(columns), sep="\n")


if __name__ == "__main__":
    main()
