"""`python -m benchmarks`: check, time, and print the table."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from operator import itemgetter

from . import machine, runner, table
from .options import parse
from .results import Report
from .rows import Row
from .suites import missing


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    suite, ours = options.suite, options.suite.contenders[0]
    if absent := missing(ours.packages):
        sys.exit(f"{absent[0]} is not installed: run `pip install '.[bench,peers]'` first")
    peers = [peer for peer in options.peers if not missing(peer.packages)]
    needs = {peer.name: peer.packages for peer in options.peers} | {
        f"{peer.name} on {variant.packages[0]}": variant.packages
        for peer in peers
        for variant in peer.variants(options.rows[0])
        if variant.packages
    }
    left_out = {
        name: f"not installed (pip install {' '.join(absent)})"
        for name, packages in needs.items()
        if (absent := missing(packages))
    }
    libraries = [packages[0] for name, packages in needs.items() if name not in left_out]
    settings = runner.Settings(
        options.threads,
        options.dtype,
        options.budget,
        options.isa,
        options.memory,
        options.all_variants,
    )

    on_gpu = suite.on_gpu and not options.rehearse
    try:
        setup = machine.describe(libraries, settings, on_gpu)
    except RuntimeError as error:
        sys.exit(str(error))
    results = runner.run(suite, [ours, *peers], _with_progress(options.rows), settings)
    if not on_gpu:
        # Measured twice, since a moment of other load would lower the peak and flatter the shares.
        setup = max(setup, machine.describe(libraries, settings), key=itemgetter("peak_gflops"))
    report = Report(suite.title, setup, left_out, results, suite.baseline, suite.like_for_like)

    print(table.render(report))
    if options.json:
        options.json.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
    if options.chart:
        from . import chart  # Only this needs matplotlib.

        chart.draw(report, options.chart)
    return 0 if report.sound else 1


def _with_progress(rows: Sequence[Row]) -> Iterator[Row]:
    def show(text: str) -> None:
        if sys.stderr.isatty():
            print(f"{text:40}", end="\r", file=sys.stderr, flush=True)

    for number, row in enumerate(rows, 1):
        show(f"{number}/{len(rows)} {row.label}")
        yield row
    show("")


if __name__ == "__main__":
    sys.exit(main())
