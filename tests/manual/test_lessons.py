"""Each lesson in examples/, run as a user runs it, reaches its result."""

import importlib
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from matplotlib import cbook, image

from helpers import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def start(script, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # the problems are small
    environment.pop("JAX_DISABLE_MOST_OPTIMIZATIONS", None)
    return run_python(EXAMPLES / f"{script}.py", *arguments, env=environment)


def run(script, *arguments, result):
    """The output of a lesson, and the value on its last line, which must be named `result`."""
    process = start(script, *arguments)
    assert (process.returncode, process.stderr) == (0, "")
    name, value = process.stdout.splitlines()[-1].split()
    assert name == result
    return process.stdout, float(value)


def named_value(output, name):
    return float(output.partition(f"\n{name} ")[2].split()[0])


def has_curves(path):
    """Axes and text are grey; curves have colours."""
    return (np.ptp(image.imread(path)[..., :3], axis=-1) > 0.3).sum() > 500


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.slow
def test_with_equinox():
    for package in ("equinox", "optax"):
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")
    assert run("with_equinox", result="accuracy")[1] > 0.99


@pytest.mark.slow
def test_custom_cells():
    assert run("custom_cells", result="least_explained")[1] > 0.7


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru"])
def test_basics(cell):
    output, largest = run("basics", "--cell", cell, result="largest_output_in_padding")
    assert largest == 0
    assert "x (1, 1, 4) -> y (1, 1, 2), final h (1, 1, 2)" in output
    assert "x (3, 5, 4) -> y (3, 5, 2), final h (1, 3, 2)" in output
    assert output.count("[ 0.000  0.000]") == 3
    assert "last live output: True" in output


def test_hello():
    output, exact = run("hello", result="exact")
    assert exact == 1
    for pair in [
        "'hell' -> 'ello'",
        "'hihell' -> 'ihello'",
        "-> 'if you want you'",
        "'coo' -> 'l'",
    ]:
        assert pair in output


def test_sentence(load):
    output, accuracy = run("sentence", result="accuracy")
    assert accuracy == 1
    assert load("sentence").SENTENCE[11:] in output


def test_only_the_first_window_of_the_sentence_is_ambiguous(load):
    sentence = load("sentence")
    ambiguous = [i for i in range(1, len(sentence.SENTENCE)) if sentence.is_ambiguous(i)]
    assert 0 < max(ambiguous) < sentence.WINDOW


def test_next_number():
    output, error = run("next_number", result="largest_training_error")
    assert error < 0.02
    assert output.partition("unseen")[2].count("->") == 2


def test_forecast(tmp_path):
    output, error = run("forecast", "--plot", tmp_path / "plot.png", result="test_rmse")
    closes = cbook.get_sample_data("goog.npz")["price_data"]["close"]
    test_days = int(0.7 * len(closes))
    baseline = np.sqrt(np.mean(np.diff(closes[test_days - 1 :]) ** 2))
    assert named_value(output, "same_as_today_rmse") == pytest.approx(baseline, abs=0.01)
    # Far below the baseline would mean that the answer leaks into the input.
    assert 0.8 * baseline < error < 1.01 * baseline
    assert has_curves(tmp_path / "plot.png")


def test_the_forecast_sees_only_earlier_days_and_no_level(load, rng):
    table, examples = 1 + rng.random((40, 5)), load("forecast").examples
    x, targets = examples(table, [28])
    assert table[27, -1] * (1 + targets[0, 0] / 100) == pytest.approx(table[28, -1])
    table[:28] *= 100
    np.testing.assert_allclose(examples(table, [28])[0], x, atol=1e-12)


# The runs are shortened, and so less precise than the lesson's.
@pytest.mark.slow
@pytest.mark.parametrize(("cell", "epochs", "least"), [("lstm", 30, 0.975), ("gru", 25, 0.95)])
def test_multiplication(tmp_path, cell, epochs, least):
    options = ["--cell", cell, "--epochs", epochs, "--plot", tmp_path / "plot.png"]
    assert run("multiplication", *options, result="accuracy")[1] >= least
    assert has_curves(tmp_path / "plot.png")


def test_multiplication_counts_errors_on_both_sides():
    # Untrained, it guesses about the mean, and one side alone would pass about half of the rows.
    assert run("multiplication", "--cell=rnn", "--epochs=2", result="accuracy")[1] < 0.25


def test_each_product_is_of_two_marked_numbers(load, rng):
    x, products = load("multiplication").problems(rng, 50)
    marked = x[..., 0][x[..., 1] == 1].reshape(50, 2)
    assert np.allclose(products[:, 0], marked[:, 0] * marked[:, 1])


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru"])
def test_sentiment(cell):
    output, accuracy = run("sentiment", "--cell", cell, result="accuracy")
    assert accuracy == 1
    moves = [float(line.split()[-1]) for line in output.splitlines() if "logits move" in line]
    assert moves == pytest.approx([0, 0, 0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_seq2seq(cell):
    assert run("seq2seq", "--cell", cell, "--epochs=5", result="exact")[1] >= 0.99


@pytest.mark.slow
def test_episodes():
    output, accuracy = run("episodes", result="accuracy")
    assert accuracy >= 0.99  # guessing gives 0.25
    assert named_value(output, "largest_difference") < 1e-4


def test_the_seed_fixes_the_run():
    first, twin, other = (start("next_number", "--seed", seed).stdout for seed in (1, 1, 2))
    assert first == twin != other


@pytest.mark.parametrize(
    "option", ["--seed=-1", "--epochs=0", "--cell=lstn", "--plot=missing/a.png", "--plot=a.txt"]
)
def test_bad_options_are_refused_before_training(option):
    process = start("multiplication", option)
    assert (process.returncode, process.stdout) == (2, "")
    assert option.partition("=")[0] in process.stderr.splitlines()[-1]


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    ("script", "options", "sizes"),
    [
        ("sentence", [], {"STEPS": 2, "SENTENCE": "the rain, the river"}),
        (
            "seq2seq",
            ["--epochs=1"],
            {"HIDDEN": 4, "BATCH": 2, "TRAINING_PAIRS": 4, "TEST_PAIRS": 2},
        ),
        (
            "multiplication",
            ["--epochs=1"],
            {"STEPS": 4, "BATCH": 2, "TRAINING_ROWS": 4, "TEST_ROWS": 2},
        ),
    ],
)
def test_a_shortened_lesson_ends_alike_on_cuda(load, monkeypatch, capsys, script, options, sizes):
    lesson, endings = load(script), []
    for name, size in sizes.items():
        monkeypatch.setattr(lesson, name, size)
    for device in ("cpu", "cuda"):
        monkeypatch.setattr("sys.argv", [script, *options, "--device", device])
        lesson.main()
        endings.append([line for line in capsys.readouterr().out.splitlines() if line[-2:] != " s"])
    assert endings[0] == endings[1]
