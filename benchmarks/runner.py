"""Runs rows: checks and screens each contender's variants, then times the best, one at a time."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from . import agreement, worker
from .contenders import Unsupported
from .processes import Process
from .results import Outcome, RowResult
from .rows import Arrays, Row, WithOption
from .suites import OURS, Contender, Suite, missing
from .variants import Variant

# The contenders take turns, so that a slow spell of the machine does not fall on one of them.
TURNS = 3
SCREENING = 1 / 5  # Of the budget.
LEAD = 1.03  # A variant has taken the lead when its peer's others take this much longer.
CLOSE = 1.1  # A variant this close to the fastest of all peers might be the fastest.


@dataclass(frozen=True)
class Settings:
    threads: int
    dtype: str
    budget: float  # Seconds for each contender on each row.
    isa_cap: str | None = None
    memory: bool = False
    all_variants: bool = False  # Time every one in full, without screening.


@dataclass(frozen=True)
class Entry:
    """One variant of a contender, under one allocator."""

    contender: Contender
    variant: Variant
    allocator: str

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.variant.name, self.allocator)))


def run(
    suite: Suite, contenders: Sequence[Contender], rows: Iterable[Row], settings: Settings
) -> list[RowResult]:
    processes: dict[Any, Process] = {}
    try:
        return [Race(suite, row, settings, processes).run(contenders) for row in rows]
    finally:
        for process in processes.values():
            process.close()


class Race:
    """One row."""

    def __init__(
        self, suite: Suite, row: Row, settings: Settings, processes: dict[Any, Process]
    ) -> None:
        self.suite, self.row, self.settings, self.processes = suite, row, settings, processes
        self.outcomes: dict[Entry, Outcome] = {}
        self.expected: tuple[str, Arrays] | None = None  # Whose results, and what they are.

    def run(self, contenders: Sequence[Contender]) -> RowResult:
        entries = [
            Entry(contender, variant, allocator)
            for contender in contenders
            for variant in contender.variants(self.row)
            if not missing(variant.packages)
            for allocator in contender.allocators
        ]
        if self.suite.exact:
            process = self._process(entries[0])
            process.call(worker.build, "", self.suite.exact, {}, *self._problem(process))
            self.expected = "the exact results", process.call(worker.first_results, "")
        if self.settings.all_variants or self.suite.like_for_like:
            self._time(self._check(entries))
        else:
            self._time(self._finalists(entries))
        for process in self.processes.values():
            process.call(worker.release)
        outcomes = {contender.name: self._best(contender) for contender in contenders}
        return RowResult(self.row, self.suite.products * self.row.forward_flops, outcomes)

    def _finalists(self, entries: list[Entry]) -> list[Entry]:
        """Screen the variants under the first allocator, and the best under the other as well."""
        first = [e for e in entries if e.allocator == e.contender.allocators[0]]
        while due := [e for e in first if e not in self.outcomes and self._is_due(e)]:
            self._screen(due)
        leaders = {(e.contender, e.variant) for e in self._leaders()}
        self._screen([e for e in entries if e not in first and (e.contender, e.variant) in leaders])
        peers = {e: time for e, time in self._screened().items() if e.contender.name != OURS}
        close = [e for e, time in peers.items() if time <= CLOSE * min(peers.values())]
        return list(dict.fromkeys([*self._leaders(), *close]))

    def _screened(self) -> dict[Entry, float]:
        return {e: o.screening_seconds for e, o in self.outcomes.items() if o.screening_seconds}

    def _leaders(self) -> list[Entry]:
        times, leaders = self._screened(), {}
        for entry in sorted(times, key=times.get):
            leaders.setdefault(entry.contender, entry)
        return list(leaders.values())

    def _is_due(self, entry: Entry) -> bool:
        if not entry.variant.after:
            return True
        times = {
            e.variant.name: t for e, t in self._screened().items() if e.contender == entry.contender
        }
        time = times.pop(entry.variant.after, None)
        return time is not None and all(other >= LEAD * time for other in times.values())

    def _screen(self, entries: list[Entry]) -> None:
        for entry in self._check(entries):
            with self._reporting(entry):
                seconds = self.settings.budget * SCREENING
                time = self._process(entry).call(worker.screen, entry.name, seconds)
                self.outcomes[entry] = replace(self.outcomes[entry], screening_seconds=time)

    def _check(self, entries: list[Entry]) -> list[Entry]:
        """Build the entries, and return those whose first results are right."""
        # All at once, since compiling is most of a run's time.
        builds = [
            (process := self._process(entry)).submit(
                worker.build, entry.name, *self._function(entry), *self._problem(process)
            )
            for entry in entries
        ]
        errors = [build.exception() for build in builds]
        for entry, error in zip(entries, errors, strict=True):
            with self._reporting(entry):
                if error:
                    raise error
                found = self._process(entry).call(worker.first_results, entry.name)
                self.outcomes[entry] = self._compare(entry, found)
        return [entry for entry in entries if self.outcomes[entry].status == "ok"]

    def _compare(self, entry: Entry, found: Arrays | str) -> Outcome:
        """With the exact results, or else with those of the first that ran."""
        if isinstance(found, str):
            return Outcome("ok", why=found)
        if self.expected is None:
            self.expected = entry.contender.name, found
            return Outcome("ok")
        whose, expected = self.expected
        if self.suite.exact:
            error = agreement.relative_error(found, expected)
            if error <= self.suite.tolerance(self.row):
                return Outcome("ok", error=error)
            return Outcome("differs", why=f"against {whose}, by {error:.2g}")
        corners = isinstance(self.row, WithOption) and self.row.option in ("relu", "hard_sigmoid")
        compare = agreement.corner_difference if corners else self.suite.difference
        difference = compare(found, expected, self.settings.dtype)
        return (
            Outcome("differs", why=f"against {whose}, {difference}")
            if difference
            else Outcome("ok")
        )

    def _time(self, entries: list[Entry]) -> None:
        turns: dict[Entry, list[Any]] = {entry: [] for entry in entries}
        for entry in entries * TURNS:
            if self.outcomes[entry].status == "ok":
                with self._reporting(entry):
                    seconds = self.settings.budget / TURNS
                    turns[entry].append(
                        self._process(entry).call(worker.measure, entry.name, seconds)
                    )
        for entry, measured in turns.items():
            if len(measured) == TURNS:
                times, baseline = (list(chain(*samples)) for samples in zip(*measured, strict=True))
                self.outcomes[entry] = replace(
                    self.outcomes[entry],
                    seconds=statistics.median(times),
                    calls=len(times),
                    baseline_seconds=statistics.median(baseline) if baseline else None,
                )

    def _best(self, contender: Contender) -> Outcome:
        """Its fastest variant, unless any went wrong: that one might have been faster."""
        own = {e: outcome for e, outcome in self.outcomes.items() if e.contender == contender}
        wrong = [e for e, outcome in own.items() if outcome.status in ("failed", "differs")]
        timed = sorted((e for e in own if own[e].seconds), key=lambda e: own[e].seconds)
        entry = (wrong or timed or list(own))[0]
        best = replace(own[entry], variant=entry.name, variants={e.name: own[e] for e in own})
        if wrong and entry.variant.name:
            return replace(best, why=f"{best.why} ({entry.variant.name})")
        if best.seconds and self.settings.memory:
            with closing(Process(self._process(entry).threads, self.settings.isa_cap)) as new:
                peak = new.call(worker.peak_memory, *self._function(entry), *self._problem(new))
            return replace(best, megabytes=peak)
        return best

    def _process(self, entry: Entry) -> Process:
        threads = entry.contender.threads or self.settings.threads
        return self.processes.setdefault(
            (entry.contender, entry.variant.module, entry.allocator),
            Process(threads, self.settings.isa_cap, entry.allocator),
        )

    def _function(self, entry: Entry) -> tuple[str, dict[str, Any]]:
        return entry.contender.function_of(entry.variant), dict(entry.variant.options)

    def _problem(self, process: Process) -> tuple[Row, str, int]:
        return self.row, self.settings.dtype, process.threads

    @contextmanager
    def _reporting(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.outcomes[entry] = Outcome("n/a", why=str(error))
        except Exception as error:
            why = " ".join(f"{type(error).__name__}: {error}".split())
            self.outcomes[entry] = Outcome("failed", why=why)
