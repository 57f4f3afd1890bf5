"""The figures that the benchmarks derive from times and shapes."""

import dataclasses
import json

import pytest
from bench_cases import SETUP, TINY

from benchmarks import (
    compare,
    table,
)
from benchmarks.results import Outcome, Report, RowResult
from benchmarks.rows import (
    Draw,
    LinearLoss,
    Loss,
    Recurrent,
)


def test_figures_follow_from_the_times():
    def result(**times):
        outcomes = {name: Outcome("ok", seconds) for name, seconds in times.items()}
        return RowResult(TINY[Loss][0], 10**9, outcomes)

    results = [result(fastrnn=0.01, a=0.08, b=0.2), result(fastrnn=0.02, a=0.05, b=0.01)]
    printed = table.render(Report("", SETUP, {}, results))
    rows = [line.replace("|", " ").split()[4:] for line in printed.splitlines() if "tiny" in line]
    assert rows == [
        ["10.0", "100", "25%", "80.0", "200", "8.00x"],
        ["20.0", "50.0", "12%", "50.0", "10.0", "0.50x"],
    ]
    assert "2.00x (2 of 2 rows, lowest 0.50x)" in printed


def test_each_cell_has_a_mean_and_two_runs_can_be_compared(tmp_path, capsys):
    def save(name, *times):
        rows = [*TINY[Recurrent][:2], dataclasses.replace(TINY[Recurrent][1], steps=9)]
        results = [
            RowResult(row, 0, {"fastrnn": Outcome("ok", time), "a": Outcome("ok", 8.0)})
            for row, time in zip(rows, times, strict=False)
        ]
        report = Report("", SETUP, {}, results)
        (tmp_path / name).write_text(json.dumps(report.to_dict()))
        return report

    assert "By cell: LSTM 8.00x, GRU 2.00x." in table.render(save("old", 1, 2, 8))
    save("new", 1, 2.42)
    compare.main([str(tmp_path / "old"), str(tmp_path / "new")])
    printed = capsys.readouterr().out
    assert "2 of 3 rows: +10.0%" in printed
    assert "+21.0%, tiny gru" in printed


@pytest.mark.parametrize(("baseline", "figure"), [("plain", "-20%"), ("float32", "1.25x")])
def test_costs_and_gains_follow_from_the_times(baseline, figure):
    result = RowResult(TINY[Loss][0], 0, {"fastrnn": Outcome("ok", 0.008, baseline_seconds=0.01)})
    printed = table.render(Report("", SETUP, {}, [result], baseline))
    assert printed.replace("|", " ").split()[-3:] == ["8.00", "10.0", figure]


@pytest.mark.parametrize("row", [*TINY[Recurrent], *TINY[LinearLoss]], ids=lambda row: row.label)
def test_work_is_one_multiply_add_for_each_weight_and_position(row):
    inputs = row.inputs(Draw("float32"))
    weights = sum(array.size for name, array in inputs.items() if name.startswith("weight"))
    assert row.forward_flops == 2 * weights * row.steps * row.batch
