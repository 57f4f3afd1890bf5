"""The command line, and the rows and peers that it selects."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from . import allocators, workloads
from .agreement import GPU_TOLERANCE
from .machine import usable_cpus
from .rows import (
    CELLS_WITH,
    GATES,
    OPTIONS,
    CellLoop,
    CustomCell,
    KerasJob,
    Loss,
    OnGpu,
    Penalised,
    Ragged,
    Recurrent,
    Row,
    WholeJob,
    WithOption,
)
from .suites import GPU_SUITES, JOB_SUITES, ROUNDED_SUITES, SUITES, Contender, Suite
from .worker import ISA_CAPS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with `suite`, `rows` and `peers` turned into their objects."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        options.suite = _suite(options)
        options.rows = _rows(options.suite, options)
        if options.suite.on_gpu:
            options.rows = _on_gpu(options)
        options.peers = _peers(options.suite, options.peers)
    except ValueError as error:
        parser.error(str(error))
    if options.memory and not allocators.GLIBC:
        parser.error("--memory needs Linux with glibc")
    if options.chart and find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib: pip install matplotlib")
    if options.chart and options.chart.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--chart: expected a .png, .svg or .pdf file, got {options.chart}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time fastrnn against the installed peers."
    )
    add = parser.add_argument
    sizes = "; ".join(f"{name}: {suite.sizes}" for name, suite in SUITES.items() if suite.sizes)
    add("suite", nargs="?", choices=SUITES | GPU_SUITES, default="train", help="default: train")
    add("--rows", nargs="+", metavar="NAME", help="named rows (default: all of them)")
    add("--shape", nargs="+", action="extend", default=[], type=_sizes, help=sizes)
    add("--random", type=positive(int), default=0, metavar="N", help="N random shapes")
    add("--seed", type=int, default=0, help="for --random (default: 0)")
    add(
        "--cells",
        nargs="+",
        choices=[*GATES, *CustomCell.CELLS],
        metavar="CELL",
        help="default: all",
    )
    add("--options", nargs="+", choices=OPTIONS, help="for the options suite (default: all)")
    add("--framework", choices=JOB_SUITES, help="for the jobs suite (default: torch)")
    add("--first-step", action="store_true", help="for Keras's jobs: one batch of a new model")
    add("--peers", nargs="*", metavar="NAME", help="default: all; with no name, fastrnn alone")
    add("--threads", type=positive(int), default=usable_cpus(), help="default: all usable CPUs")
    add("--dtype", choices=("float32", "float64"), default="float32")
    add(
        "--precision",
        choices=(*GPU_TOLERANCE, "int8"),
        help="for train and infer (default: highest), and on a GPU (default: all)",
    )
    add("--rehearse", action="store_true", help="run a GPU's suite on the CPU")
    add("--isa", choices=ISA_CAPS, help="cap every contender's instruction set")
    add("--scaling", action="store_true", help="against fastrnn on one thread, not the peers")
    add("--all-variants", action="store_true", help="time each in full, with no screening (slow)")
    add("--memory", action="store_true", help="also measure each contender's peak memory")
    add(
        "--budget",
        type=positive(float),
        default=0.3,
        metavar="SECONDS",
        help="for each contender on each row (default: 0.3)",
    )
    add("--json", type=_output, metavar="FILE", help="also write the results as JSON")
    add("--chart", type=_output, metavar="FILE", help="also draw them (.png, .svg or .pdf)")
    return parser


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
        return kind(text)

    return number


def _sizes(text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected positive integers and commas, got {text!r}")
    return tuple(map(int, parts))


def _output(text: str) -> Path:
    # Found out now, and not after minutes of timing.
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in an existing folder, got {text!r}")
    return path


def _require_known(option: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{option}: expected some of {', '.join(known)}, got {name!r}")


def _suite(options: argparse.Namespace) -> Suite:
    suite = (SUITES | GPU_SUITES)[options.suite]
    if suite.on_gpu:
        if options.precision == "int8" or options.dtype != "float32" or options.memory:
            raise ValueError(
                "--precision int8, --dtype and --memory do not apply to a GPU's suites"
            )
    elif options.rehearse:
        raise ValueError("--rehearse applies only to a GPU's suites")
    elif options.precision not in (None, "highest"):
        if (options.suite, options.precision) not in ROUNDED_SUITES or options.dtype != "float32":
            raise ValueError(
                "--precision: on the CPU, float32 has tf32 and bf16 in train and infer, and int8 "
                "in infer"
            )
        suite = ROUNDED_SUITES[options.suite, options.precision]
    if options.framework:
        if options.suite != "jobs":
            raise ValueError("--framework applies only to the jobs suite")
        suite = JOB_SUITES[options.framework]
    if options.first_step and suite.kind is not KerasJob:
        raise ValueError("--first-step applies only to Keras's jobs")
    if issubclass(suite.kind, WholeJob) and (options.shape or options.dtype != "float32"):
        raise ValueError("--shape and --dtype do not apply to the jobs suite")
    if options.scaling:
        ours = suite.contenders[0]
        suite = replace(suite, contenders=(ours, replace(ours, name="one-thread", threads=1)))
    return suite


def _rows(suite: Suite, options: argparse.Namespace) -> list[Row]:
    named = (workloads.NAMED_ON_GPU if suite.on_gpu else workloads.NAMED)[suite.kind]
    names = options.rows or ([] if options.shape or options.random else list(named))
    _require_known("--rows", names, named)
    shapes = {name: named[name] for name in names}
    for number, sizes in enumerate(options.shape, 1):
        if len(sizes) != len(suite.sizes.split(",")):
            raise ValueError(f"--shape: expected {suite.sizes}, got {','.join(map(str, sizes))}")
        shapes[f"shape{number}"] = sizes
    if options.random and suite.kind is not Recurrent:
        raise ValueError("--random applies only to suites of plain layers, such as train and infer")
    if options.options and suite.kind is not WithOption:
        raise ValueError("--options applies only to the options suite")
    if suite.kind not in (Recurrent, CellLoop, Penalised, CustomCell, WithOption, Ragged):
        if options.cells:
            raise ValueError("--cells applies only to suites that time the layers alone")
        rows = [suite.kind(name, *sizes) for name, sizes in shapes.items()]
        return [replace(row, batches=1) for row in rows] if options.first_step else rows

    known = CustomCell.CELLS if suite.kind is CustomCell else GATES
    _require_known("--cells", cells := options.cells or list(known), known)
    rows = [suite.kind(name, cell, *sizes) for name, sizes in shapes.items() for cell in cells]
    if suite.kind is WithOption:
        rows = [
            replace(row, option=option) for row in rows for option in options.options or OPTIONS
        ]
        rows = [row for row in rows if row.cell in CELLS_WITH.get(row.option, GATES)]
        if not rows:
            option = options.options[0]
            needed = " or ".join(CELLS_WITH[option])
            raise ValueError(f"--options: {option} needs {needed} among the cells")
    # One cell for each random shape, in turn: more shapes tell more than more cells.
    stream = workloads.random_recurrent_shapes(options.seed)
    for i in range(options.random):
        rows.append(Recurrent(f"random{i + 1}", cells[i % len(cells)], *next(stream)))
    return rows


def _on_gpu(options: argparse.Namespace) -> list[Row]:
    # Given logits meet no product, so tf32 would change nothing.
    usual = [name for name in GPU_TOLERANCE if name != "tf32" or options.suite.kind is not Loss]
    return [
        OnGpu(row, precision, "cpu" if options.rehearse else "cuda")
        for row in options.rows
        for precision in ([options.precision] if options.precision else usual)
    ]


def _peers(suite: Suite, names: Sequence[str] | None) -> list[Contender]:
    peers = {peer.name: peer for peer in suite.contenders[1:]}
    _require_known("--peers", names or [], peers)
    return [peer for name, peer in peers.items() if names is None or name in names]
