"""What a run found, and the figures that follow from it."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .allocators import DEFAULT
from .rows import Row
from .suites import OURS


@dataclass(frozen=True)
class Outcome:
    """One contender on one row: a time, or why there is none."""

    status: Literal["ok", "n/a", "failed", "differs"]
    seconds: float | None = None
    calls: int = 0
    why: str = ""
    baseline_seconds: float | None = None
    error: float | None = None  # Against the exact results, in suites of a narrower precision.
    megabytes: float | None = None
    screening_seconds: float | None = None  # All that a variant has if it was screened out.
    variant: str = ""  # Which of the `variants` this is.
    variants: dict[str, Outcome] = field(default_factory=dict)


@dataclass(frozen=True)
class RowResult:
    row: Row
    flops: int
    outcomes: dict[str, Outcome]

    @property
    def times(self) -> dict[str, float]:
        return {name: o.seconds for name, o in self.outcomes.items() if o.seconds is not None}

    @property
    def gflops(self) -> float | None:
        return self.flops / self.times[OURS] / 1e9 if self.flops and OURS in self.times else None

    @property
    def fastest_peer(self) -> str | None:
        return min(self.times.keys() - {OURS}, key=self.times.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1, fastrnn is faster."""
        peer = self.fastest_peer
        return self.times[peer] / self.times[OURS] if peer and OURS in self.times else None

    @property
    def like_for_like(self) -> float | None:
        """The same with the peers under the default allocator too, if they were timed under it."""
        times = [
            variant.seconds
            for peer in self.times.keys() - {OURS}
            for name, variant in self.outcomes[peer].variants.items()
            if name.endswith(DEFAULT) and variant.seconds
        ]
        return min(times) / self.times[OURS] if times and OURS in self.times else None


def _mean(ratios: Iterable[float | None]) -> float | None:
    known = list(filter(None, ratios))
    return statistics.geometric_mean(known) if known else None


@dataclass(frozen=True)
class Report:
    title: str
    setup: dict[str, Any]  # cpu, isa, peak_gflops, threads, dtype, budget, versions
    left_out: dict[str, str]  # Why, for each contender that did not take part.
    results: list[RowResult]
    baseline: str = ""
    like_for_like: bool = False

    @property
    def ratios(self) -> list[float]:
        return [result.ratio for result in self.results if result.ratio]

    @property
    def geometric_mean(self) -> float | None:
        return _mean(self.ratios)

    def geometric_mean_by(self, attribute: str) -> dict[str, float]:
        """For each cell or precision, if the rows have one."""
        groups = defaultdict(list)
        for result in self.results:
            if result.ratio and (value := getattr(result.row, attribute, None)):
                groups[value].append(result.ratio)
        return {value: statistics.geometric_mean(ratios) for value, ratios in groups.items()}

    @property
    def geometric_mean_like_for_like(self) -> float | None:
        return _mean(r.like_for_like for r in self.results) if self.like_for_like else None

    @property
    def sound(self) -> bool:
        """Nobody failed and nobody disagreed."""
        return all(o.status in ("ok", "n/a") for r in self.results for o in r.outcomes.values())

    def share_of_peak(self, result: RowResult) -> float | None:
        return result.gflops and result.gflops / self.setup["peak_gflops"]

    def to_dict(self) -> dict[str, Any]:
        results = [
            {
                **asdict(result),
                "gflops": result.gflops,
                "share_of_peak": self.share_of_peak(result),
                "fastest_peer": result.fastest_peer,
                "ratio": result.ratio,
                "like_for_like": result.like_for_like if self.like_for_like else None,
            }
            for result in self.results
        ]
        return {
            **asdict(self),
            "results": results,
            "geometric_mean": self.geometric_mean,
            "geometric_mean_by_cell": self.geometric_mean_by("cell"),
            "geometric_mean_like_for_like": self.geometric_mean_like_for_like,
        }
