"""Tomorrow's closing price from seven days of trading, beside "the same as today".

The prices are Google's from 2004 to 2008, from matplotlib's sample data. A forecast that hugs the
true curve looks convincing, but so does today's price: the lesson is to compare with that.
"""

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure

import lesson
from fastrnn import train

COLUMNS = ["volume", "open", "high", "low", "close"]
DAYS, HIDDEN, TRAINING_SHARE, VALIDATION_DAYS = 7, 10, 0.7, 150


def examples(table, days):
    """Each day's window and close, relative to the window's own last day.

    Later prices rise far above all earlier ones, so a network that learnt levels would be lost.
    """
    windows = np.stack([table[day - DAYS : day] for day in days])
    close, volume = windows[:, -1:, -1:], windows[:, -1:, :1]
    changes = np.log(windows[..., :1] / volume), 10 * np.log(windows[..., 1:] / close)
    return np.concatenate(changes, axis=2), 100 * (table[days, -1:] / close[:, 0] - 1)


def plot(path, dates, actual, forecasts):
    figure = Figure(figsize=(9, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    above.plot(dates, actual, color="black", linewidth=1.5, label="actual")
    for name, forecast in forecasts.items():
        above.plot(dates, forecast, linewidth=1, label=name)
        below.plot(dates, forecast - actual, linewidth=1)
    above.set(title="Google's closing price on the test days", ylabel="dollars")
    above.legend()
    below.axhline(0, color="black", linewidth=0.5)
    below.set(ylabel="error in dollars")
    figure.savefig(path)


def main():
    args = lesson.options(__doc__, cell="lstm", epochs=200, plot=True)
    prices = cbook.get_sample_data("goog.npz")["price_data"]
    table = np.column_stack([prices[name] for name in COLUMNS])
    split = int(len(table) * TRAINING_SHARE)
    x, targets = examples(table, range(DAYS, split - VALIDATION_DAYS))
    validation_x, validation_targets = examples(table, range(split - VALIDATION_DAYS, split))
    test_x, _ = examples(table, range(split, len(table)))

    rnn = lesson.CELLS[args.cell](len(COLUMNS), HIDDEN, seed=args.seed)
    head = train.Linear(HIDDEN, 1, seed=args.seed + 1)
    for param in head.params.values():
        param[...] = 0  # so it starts as "the same as today"
    optimiser = train.Adam([rnn, head], lr=0.01)

    def predict(windows):
        return head(rnn(windows, return_sequences=False)[0])

    # It soon learns the noise of the training days, so the validation days choose the epoch.
    candidates = []
    for _ in lesson.progress(args.epochs, "epoch"):
        h, _, rnn_tape = rnn.forward(x, return_sequences=False)
        changes, head_tape = head.forward(h)
        _, dchanges = train.mse_loss_with_grad(changes, targets)
        head_grads = head.backward(head_tape, dchanges)
        optimiser.step([rnn.backward(rnn_tape, head_grads.x), head_grads])
        error = np.mean((predict(validation_x) - validation_targets) ** 2)
        candidates.append((error, predict(test_x)[:, 0]))
    _, per_cent = min(candidates, key=lambda candidate: candidate[0])

    actual, today = prices["close"][split:], prices["close"][split - 1 : -1]
    forecast = today * (1 + per_cent / 100)
    if args.plot:
        forecasts = {args.cell.upper(): forecast, "the same as today": today}
        plot(args.plot, prices["date"][split:], actual, forecasts)
    print(f"{len(x)} days to train, {len(test_x)} to test; errors are in dollars")
    print(f"same_as_today_rmse {np.sqrt(np.mean((today - actual) ** 2)):.2f}")
    print(f"test_rmse {np.sqrt(np.mean((forecast - actual) ** 2)):.2f}")


if __name__ == "__main__":
    main()
