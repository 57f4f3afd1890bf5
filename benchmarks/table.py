"""A report as Markdown that is also aligned for a terminal."""

from __future__ import annotations

from collections import Counter, defaultdict

from .results import Outcome, Report, RowResult
from .suites import OURS
from .worker import UNCAPPED


def heading(report: Report) -> str:
    setup = report.setup
    if "gpu" in setup:
        return f"{report.title}, {setup['gpu']}"
    threads = f"{setup['threads']} thread{'s' if setup['threads'] > 1 else ''}"
    return f"{report.title}, {setup['dtype']}, {threads}, {setup['cpu']} ({setup['isa']})"


def render(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.setup["versions"].items())
    peak = report.setup.get("peak_gflops")
    intro = [
        f"{heading(report)}.",
        "Median times in ms." + (f" FMA peak: {peak:.0f} GFLOP/s." if peak else ""),
        f"Peers: {versions}." if versions else "No peers: the results were not checked.",
    ]
    cells = [_cells(report, result) for result in report.results]
    columns = {name: [row[name] for row in cells] for name in cells[0]}
    table = markdown({name: values for name, values in columns.items() if any(values)})
    return "\n\n".join("\n".join(lines) for lines in (intro, table, _notes(report)) if lines)


def _cells(report: Report, result: RowResult) -> dict[str, str]:
    share, outcomes = report.share_of_peak(result), result.outcomes.items()
    alike = report.like_for_like and result.like_for_like
    return {
        "row": result.row.label,
        "shape": result.row.shape,
        OURS: _time(result.outcomes[OURS]),
        "GFLOP/s": three_digits(result.gflops) if result.gflops else "",
        "of peak": f"{share:.0%}" if share else "",
        **_against_baseline(report.baseline, result.outcomes[OURS]),
        **{name: _time(outcome) for name, outcome in result.outcomes.items() if name != OURS},
        "speed-up": f"{result.ratio:.2f}x" if result.ratio else "",
        "like for like": f"{alike:.2f}x" if alike else "",
        **{f"{name} error": f"{o.error:.1e}" if o.error else "" for name, o in outcomes},
        **{f"{name} MB": three_digits(o.megabytes) if o.megabytes else "" for name, o in outcomes},
    }


def _against_baseline(name: str, ours: Outcome) -> dict[str, str]:
    """An option has a cost over the plain layer, and a narrower type a gain over float32."""
    if not ours.baseline_seconds:
        return dict.fromkeys((name, "cost", "gain"), "")
    ratio = ours.seconds / ours.baseline_seconds
    return {
        name: three_digits(ours.baseline_seconds * 1e3),
        "cost": f"{ratio - 1:+.0%}" if name == "plain" else "",
        "gain": f"{1 / ratio:.2f}x" if name != "plain" else "",
    }


def _time(outcome: Outcome) -> str:
    return three_digits(outcome.seconds * 1e3) if outcome.seconds else outcome.status


def three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(columns: dict[str, list[str]]) -> list[str]:
    aligned = []
    for name, values in columns.items():
        width = max(map(len, [name, *values]))
        is_text = name in ("row", "shape")
        pad = str.ljust if is_text else str.rjust
        rule = "-" * width if is_text else "-" * (width - 1) + ":"
        aligned.append([pad(cell, width) for cell in (name, rule, *values)])
    return [f"| {' | '.join(line)} |" for line in zip(*aligned, strict=True)]


def _winning_variants(report: Report) -> list[str]:
    wins = defaultdict(Counter)
    for result in report.results:
        for name, outcome in result.outcomes.items():
            if outcome.seconds and len(outcome.variants) > 1:
                wins[name][outcome.variant] += 1
    return [
        f"- {name}'s best variant, in rows: "
        + "; ".join(f"{variant}: {count}" for variant, count in counts.most_common())
        for name, counts in wins.items()
    ]


def _notes(report: Report) -> list[str]:
    notes = []
    if report.ratios:
        notes.append(
            f"Geometric mean of the speed-up over each row's fastest peer: "
            f"{report.geometric_mean:.2f}x ({len(report.ratios)} of {len(report.results)} rows, "
            f"lowest {min(report.ratios):.2f}x)."
        )
    for attribute in ("cell", "precision"):
        if means := report.geometric_mean_by(attribute):
            listed = ", ".join(f"{value.upper()} {mean:.2f}x" for value, mean in means.items())
            notes.append(f"By {attribute}: {listed}.")
    if mean := report.geometric_mean_like_for_like:
        notes.append(f"Like for like, with both under the default allocator: {mean:.2f}x.")
    notes += _winning_variants(report)
    notes += [f"- {name} is left out: {why}" for name, why in report.left_out.items()]
    uncapped = [name for name in UNCAPPED if name in report.setup["versions"]]
    if report.setup.get("isa_cap") and uncapped:
        notes.append(f"- not capped in their matrix products: {', '.join(uncapped)}")
    rows_by_problem = defaultdict(list)
    for result in report.results:
        for name, outcome in result.outcomes.items():
            if outcome.why:
                status = "unchecked" if outcome.status == "ok" else outcome.status
                rows_by_problem[name, status, outcome.why].append(result.row.label)
    for (name, status, why), labels in rows_by_problem.items():
        where = "every row" if len(labels) == len(report.results) > 1 else ", ".join(labels)
        if status in ("n/a", "unchecked") and 6 < len(labels) < len(report.results):
            where = f"{len(labels)} rows"
        notes.append(f"- {name} {status} on {where}: {why}")
    return notes
