"""The benchmark harness: its contenders and its runs. Never a time."""

import dataclasses
import itertools
import json
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from bench_cases import SETUP, TINY

from benchmarks import (
    agreement,
    allocators,
    memory,
    runner,
    table,
    variants,
    worker,
)
from benchmarks.__main__ import main
from benchmarks.contenders import Job, Unsupported, ours
from benchmarks.processes import Process
from benchmarks.results import Report
from benchmarks.rows import (
    OPTIONS,
    Draw,
    OnGpu,
    Recurrent,
    WholeJob,
    WithOption,
)
from benchmarks.suites import GPU_SUITES, JOB_SUITES, ROUNDED_SUITES, SUITES, Contender, missing
from benchmarks.variants import Variant
from devices import has_integer_products

QUICK = ["--budget", "0.001"]
needs_glibc = pytest.mark.skipif(not allocators.GLIBC, reason="needs glibc")


@pytest.fixture(scope="module")
def processes():
    """Importing the libraries is slow, so they share. Keras has one back end in each process."""
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Process(1)) as most,
        closing(Process(1)) as tensorflow,
    ):
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # Compiling would take a minute.
        yield {"": most, "keras_tensorflow": tensorflow}


def switch_off():
    """In a real run, no peer shares a process with fastrnn."""
    for name in {"fastrnn.torch", "fastrnn.keras"} & sys.modules.keys():
        sys.modules[name].disable()


def first_results(processes, contender, row, variant=None, dtype="float32"):
    variant = variant or Variant()
    process, function = processes[variant.module], contender.function_of(variant)
    process.call(switch_off)
    process.call(worker.build, "", function, dict(variant.options), row, dtype, 1)
    return process.call(worker.first_results, "")


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        pytest.param(name, peer, marks=[] if peer.name == "torch" else pytest.mark.slow)
        for name, suite in SUITES.items()
        for peer in suite.contenders[1:]
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_peer_agrees(name, peer, processes):
    if absent := missing(peer.packages):
        pytest.skip(f"{absent[0]} is not installed")
    suite = SUITES[name]
    # Compiling is slow, so the rows take the variants in turn.
    for index, row in enumerate(TINY[suite.kind]):
        usable = [variant for variant in peer.variants(row) if not missing(variant.packages)]
        arguments = processes, peer, row, usable[index % len(usable)]
        option = getattr(row, "option", None) if peer.name == "keras" else None
        if option in ("reset", "return_cells", "zoneout", "layer_norm", "peepholes"):
            with pytest.raises(Unsupported):
                first_results(*arguments)
        elif option == "recurrent_dropout":
            assert first_results(*arguments) == "it draws its own masks"
        else:
            expected = first_results(processes, suite.contenders[0], row)
            assert suite.difference(first_results(*arguments), expected, "float32") is None


@pytest.mark.parametrize("name", GPU_SUITES)
def test_a_rehearsal_of_a_gpus_suite_agrees_with_the_exact_results(name, processes):
    suite = GPU_SUITES[name]
    problems = TINY[suite.kind]
    if suite.kind is Recurrent:
        labels = "resets", "resets", "ragged"
        problems = [dataclasses.replace(p, name=n) for p, n in zip(problems, labels, strict=True)]
    for problem, precision in itertools.product(problems, ["highest", "bf16"]):
        row = OnGpu(problem, precision, "cpu")
        exact = first_results(processes, Contender("", suite.exact, ()), row)
        for contender in suite.contenders:
            error = agreement.relative_error(first_results(processes, contender, row), exact)
            assert error <= agreement.GPU_TOLERANCE[precision]
            assert (error > 1e-4) == (precision == "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["keras-jax", "jax"])
def test_the_other_frameworks_jobs_agree(framework, processes):
    suite = JOB_SUITES[framework]
    ours, peer, *_ = suite.contenders
    if absent := missing(peer.packages):
        pytest.skip(f"{absent[0]} is not installed")
    row = suite.kind("multiply", 4, 3, 2, 5, 2)
    results = [first_results(processes, each, row, each.variants(row)[0]) for each in (ours, peer)]
    assert suite.difference(*results, "float32") is None


@pytest.mark.slow
def test_keras_computes_float64_on_tensorflow_only(processes):
    ours, *_, keras = SUITES["train"].contenders
    if absent := missing([*keras.packages, "tensorflow"]):
        pytest.skip(f"{absent[0]} is not installed")
    row = TINY[Recurrent][1]
    jax, tensorflow, _ = keras.variants(row)
    with pytest.raises(Unsupported):
        first_results(processes, keras, row, jax, "float64")
    found = first_results(processes, keras, row, tensorflow, "float64")
    expected = first_results(processes, ours, row, dtype="float64")
    assert agreement.difference(found, expected, "float64") is None


def with_a_wrong_gradient(row, inputs, threads):
    from benchmarks.contenders import whole_jobs

    def spoil(model):
        weight = next(p for name, p in model.named_parameters() if "weight_hh" in name)
        weight.register_hook(lambda grad: 1.01 * grad)
        if row.label == "generation":  # It has no gradients.
            weight.data *= 1.05

    return whole_jobs.whole_job(row, inputs, threads, spoil)


@pytest.mark.parametrize("row", TINY[WholeJob], ids=lambda row: row.label)
def test_a_job_with_a_slightly_wrong_gradient_differs(row, processes):
    wrong = Contender("wrong", f"{__name__}:with_a_wrong_gradient", ())
    expected = first_results(processes, SUITES["jobs"].contenders[0], row)
    found = first_results(processes, wrong, row)
    assert "is off" in agreement.job_difference(found, expected, "float32")


def test_one_other_token_is_a_difference():
    text = np.full(10**4, 99)
    other = np.append(text[1:], 98)
    assert "text" in agreement.job_difference({"text": other}, {"text": text}, "float32")


def losses_of_three_runs(row):
    from benchmarks.contenders import accelerated

    job, losses = accelerated.whole_job(row, {}, 1), []
    worker._jobs["job"] = dataclasses.replace(job, run=lambda: losses.append(job.run()["losses"]))
    losses.append(job.run()["losses"])
    for _ in range(2):
        worker.measure("job", 1.0)
    return losses


def test_each_timed_run_of_a_job_starts_from_the_beginning(processes):
    first, *timed = processes[""].call(losses_of_three_runs, TINY[WholeJob][1])
    assert timed == [first, first]


def page_faults_of_a_second_buffer(in_thread):
    def count():
        bytearray(b"x") * 100_000_000
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(b"x") * 100_000_000
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(count).result() if in_thread else count()


@needs_glibc
@pytest.mark.parametrize("allocator", allocators.ALLOCATORS)
def test_only_the_warm_allocator_keeps_freed_pages(allocator, monkeypatch):
    if allocator == "default":  # Whatever the shell has set.
        for name, value in allocators.environment("warm").items():
            monkeypatch.setenv(name, value)
    with closing(Process(1, allocator=allocator)) as process:
        for in_thread in (False, True):
            faults = process.call(page_faults_of_a_second_buffer, in_thread)
            assert (faults < 40) == (allocator == "warm")  # Huge pages would still make 47.


def test_ours_never_gets_the_warm_allocator_and_every_peer_does():
    for suite in [*SUITES.values(), *ROUNDED_SUITES.values()]:
        assert suite.contenders[0].allocators == ("default",)
        assert all(peer.allocators == allocators.ALLOCATORS for peer in suite.contenders[1:])


def scripted(row, inputs, threads, unroll=1):
    """Its time is not the clock's, but follows from its variant and its allocator."""
    allocator = "warm" if "MALLOC_MMAP_MAX_" in os.environ else "default"
    seconds = {1: 8.0, 2: 4.0, 4: 4.2, 8: 1.0, 16: 9.0}[unroll] * {
        "warm": 1,
        "default": row.batch / 2,
    }[allocator]
    worker._time_calls = lambda run, _: [run()]
    return Job(lambda: seconds, lambda out: {"y": 1.0})


@needs_glibc
def test_a_peer_gets_its_best_variant_and_allocator():
    function = f"{__name__}:scripted"
    contenders = [
        Contender("fastrnn", function, (), allocators=("default",)),
        Contender("peer", function, (), variants=variants.unrolls),
    ]
    # The default allocator takes half of the warm one's time in one row, and twice in the other.
    rows = [Recurrent("tiny", "rnn", 16, batch, 1, 1) for batch in (1, 4)]
    suite, settings = SUITES["train"], runner.Settings(1, "float32", 0.001)

    results = runner.run(suite, contenders, rows, settings)
    peers = [result.outcomes["peer"] for result in results]
    assert [(p.variant, p.seconds) for p in peers] == [
        ("unroll 2, default", 2),
        ("unroll 2, warm", 4),
    ]
    assert {name: (v.screening_seconds, v.seconds) for name, v in peers[1].variants.items()} == {
        "unroll 1, warm": (8, None),
        "unroll 2, warm": (4, 4),
        "unroll 4, warm": (4.2, 4.2),  # Close enough to be timed, but no reason to go on.
        "unroll 2, default": (8, None),
    }

    (result,) = runner.run(
        suite, contenders, rows[1:], dataclasses.replace(settings, all_variants=True)
    )
    assert (result.outcomes["peer"].variant, len(result.outcomes["peer"].variants)) == (
        "unroll 8, warm",
        10,
    )
    assert (result.ratio, result.like_for_like) == (1 / 16, 2 / 16)
    printed = table.render(Report("", SETUP, {}, [result], like_for_like=True))
    assert "| 0.06x | 0.12x |" in " ".join(printed.split())
    assert "peer's best variant, in rows: unroll 8, warm: 1" in printed


@pytest.mark.parametrize("steps", range(1, 40))
def test_unrolls_rise_from_one_and_cover_a_short_sequence(steps):
    found = variants.unrolls(Recurrent("", "rnn", steps, 1, 1, 1))
    counts = [dict(variant.options)["unroll"] for variant in found]
    assert counts == sorted({1, *counts})
    assert steps / 2 < counts[-1] <= steps or counts[-1] >= 16
    assert steps > 10 or (counts[-1], found[-1].after) == (steps, "")


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_changes_the_results_and_its_baseline_is_the_plain_layer(option):
    row = WithOption("tiny", "lstm", 10, 4, 5, 7, 2, option)
    job = ours.with_option(row, row.inputs(Draw("float32")), 1)
    plain = ours.train(row.plain, row.plain.inputs(Draw("float32")), 1)
    expected = plain.results(plain.run())
    assert agreement.difference(job.results(job.baseline()), expected, "float32") is None
    changed = agreement.difference(job.results(job.run()), expected, "float32")
    assert bool(changed) == (option != "mask")
    live = {"ragged": 0.5, "holes": 0.9}.get(option, 1)
    assert row.forward_flops == pytest.approx(live * row.plain.forward_flops)


@pytest.mark.parametrize(("name", "precision"), ROUNDED_SUITES)
def test_rounded_products_are_measured_against_float64(name, precision, processes):
    suite = ROUNDED_SUITES[name, precision]
    row = Recurrent("tiny", "lstm", 4, 3, 32, 32)  # Narrower is float32.
    settings = runner.Settings(1, "float32", 0.001)
    (result,) = runner.run(suite, suite.contenders[:1], [row], settings)
    assert result.outcomes["fastrnn"].baseline_seconds
    exact = first_results(processes, Contender("", suite.exact, ()), row)
    errors = {"fastrnn": result.outcomes["fastrnn"].error} | {
        peer.name: agreement.relative_error(first_results(processes, peer, row), exact)
        for peer in suite.contenders[1:]
        if not missing(peer.packages)
    }
    assert all(0 < error < 0.05 for error in errors.values()), errors
    assert errors["torch"] > 1e-4
    assert (errors["fastrnn"] > 2e-6) == has_integer_products(precision)


@needs_glibc
def test_peak_memory_counts_what_a_call_frees_and_nothing_earlier():
    np.ones(100_000_000, np.uint8)
    assert memory.peak_megabytes(lambda: np.ones(50_000_000, np.uint8).max()) == pytest.approx(
        50, abs=5
    )


@pytest.mark.slow
@needs_glibc
def test_scaling_memory_and_a_capped_instruction_set(tmp_path, capsys):
    flags = ["--scaling", "--memory", "--isa", "avx2", "--json", str(tmp_path / "a.json")]
    assert main(["loss", "--shape", "10,10,25000", *flags, *QUICK]) == 0
    saved = json.loads((tmp_path / "a.json").read_text())
    assert saved["setup"]["isa"] in ("avx2", "baseline")
    outcomes = saved["results"][0]["outcomes"]
    assert list(outcomes) == ["fastrnn", "one-thread"]
    assert 9 < outcomes["fastrnn"]["megabytes"] < 20  # The gradient takes 10.
    assert "one-thread MB" in capsys.readouterr().out


def troubled(row, inputs, threads):
    """A peer that goes wrong in another way on each of the first rows."""
    job = ours.train(row, inputs, threads)

    def one_wrong_element(out):
        results = job.results(out)
        results["dbias_hh_l0"][-1] += 0.05
        return results

    if row.steps == 1:
        return Job(job.run, one_wrong_element)
    if row.steps == 2:
        raise Unsupported("too short")
    if row.steps == 3:
        raise RuntimeError("broken")
    if row.steps == 4:
        os._exit(1)
    return job


def test_a_peer_that_differs_fails_or_is_missing_is_reported(monkeypatch, tmp_path, capsys):
    train = SUITES["train"]
    peers = (
        Contender("troubled", f"{__name__}:troubled", ("numpy",), allocators=("default",)),
        Contender("absent", "absent:train", ("no_such_package",)),
    )
    suite = dataclasses.replace(train, contenders=(train.contenders[0], *peers))
    monkeypatch.setitem(SUITES, "train", suite)
    shapes = [f"{steps},2,3,4,1" for steps in range(1, 6)]
    files = ["--json", str(tmp_path / "a.json"), "--chart", str(tmp_path / "a.png")]

    assert main(["--shape", *shapes, "--cells", "gru", *QUICK, *files]) == 1

    saved = json.loads((tmp_path / "a.json").read_text())
    statuses = [row["outcomes"]["troubled"]["status"] for row in saved["results"]]
    assert statuses == ["differs", "n/a", "failed", "failed", "ok"]
    assert [row["ratio"] is not None for row in saved["results"]] == [False] * 4 + [True]
    printed = capsys.readouterr().out
    assert "troubled differs on shape1 gru: against fastrnn, dbias_hh_l0 is off" in printed
    assert "RuntimeError: broken" in printed
    assert "absent is left out: not installed" in printed
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_run_without_peers_says_that_nothing_was_checked(capsys):
    assert main(["infer", "--rows", "hihello", "--dtype", "float64", "--peers", *QUICK]) == 0
    assert "not checked" in capsys.readouterr().out
