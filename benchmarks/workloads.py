"""Which shapes are timed: named ones that stand for real models, and seeded random ones."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from .rows import (
    CellLoop,
    CharModel,
    CustomCell,
    EmbeddedModel,
    JaxJob,
    KerasJob,
    LinearLoss,
    Loss,
    Penalised,
    Ragged,
    Recurrent,
    WholeJob,
    WithOption,
)

# steps, batch, input, hidden, layers
RECURRENT = {
    "sentence": (10, 170, 25, 25, 2),  # character model on windows of one sentence
    "stock": (7, 507, 5, 10, 1),  # next-day price from a week of prices
    "multiply": (100, 32, 2, 30, 2),  # the multiplication problem
    "char": (50, 50, 65, 128, 2),  # char-rnn defaults
    "hydro": (365, 64, 32, 128, 1),  # rainfall-runoff over a year
    "hihello": (6, 1, 5, 5, 1),  # the smallest lesson: call overhead
    "step": (1, 1, 128, 128, 1),  # one streaming step of a voice detector
    "utter": (300, 1, 64, 256, 1),  # one utterance
    "rl": (128, 8, 512, 128, 1),  # recurrent policy
    "ptb": (35, 20, 650, 650, 2),  # word language model
    "db512": (25, 32, 512, 512, 1),  # DeepBench
    "db1024": (25, 32, 1024, 1024, 1),  # DeepBench
}

# steps, batch, input, hidden
CELL_LOOPS = {f"b{b}-h{h}": (32, b, h, h) for h in (64, 256, 1024) for b in (1, 8, 64)}

CUSTOM_CELLS = {f"h{h}": (100, 32, 32, h) for h in (32, 64, 128, 256)}

RAGGED = {"ragged": (100, 32, 128, 128, 2)}

# steps, batch, classes
LOSS = {
    "char": (50, 50, 65),
    "ptb": (35, 20, 10_000),
    "gpt2": (256, 4, 50_257),
}

# steps, batch, hidden, classes
LINEAR_LOSS = {
    "char": (50, 50, 128, 65),
    "ptb": (35, 20, 650, 10_000),
    "gpt2": (256, 4, 768, 50_257),
}

# steps, batch, hidden, classes, layers
CHAR_MODEL = {"char": (50, 50, 128, 65, 2)}
EMBEDDED_MODEL = {**CHAR_MODEL, "ptb": (35, 20, 650, 10_000, 2)}

# steps, batch, input, hidden, batches: one to three seconds each in PyTorch on two cores
JOBS = {
    "forecaster": (168, 64, 8, 64, 40),
    "runoff": (365, 256, 32, 128, 4),
    "tagger": (60, 32, 10_000, 256, 12),
    "ppo": (128, 8, 16, 128, 2),
    "attention": (40, 16, 5_000, 512, 4),
    "language-model": (35, 20, 30_000, 400, 4),
    "generation": (500, 1, 100, 512, 3),
}
KERAS_JOBS = {
    "multiply": (100, 32, 2, 30, 120),
    "forecaster": (60, 32, 8, 50, 120),
    "classifier": (200, 32, 10_000, 64, 30),
    "autoencoder": (50, 32, 8, 64, 120),
}

NAMED = {
    Recurrent: RECURRENT,
    WithOption: {name: RECURRENT[name] for name in ("multiply", "char", "rl", "db512")},
    CellLoop: CELL_LOOPS,
    CustomCell: CUSTOM_CELLS,
    Penalised: {"critic": (100, 32, 128, 128, 2)},
    Ragged: RAGGED,
    Loss: LOSS,
    LinearLoss: LINEAR_LOSS,
    CharModel: CHAR_MODEL,
    EmbeddedModel: EMBEDDED_MODEL,
    WholeJob: JOBS,
    KerasJob: KERAS_JOBS,
    JaxJob: {name: KERAS_JOBS[name] for name in ("multiply", "forecaster")},
}

NAMED_ON_GPU = {
    Recurrent: {
        **{name: RECURRENT[name] for name in ("hydro", "char", "utter", "ptb")},
        "narrow": (200, 32, 16, 64, 1),
        "h256": (200, 64, 256, 256, 1),
        "h512": (200, 32, 512, 512, 1),
        "h512-b64": (200, 64, 512, 512, 1),
        "h768": (200, 16, 768, 768, 1),
        "h1024": (200, 32, 1024, 1024, 1),
        "h1024-b64": (100, 64, 1024, 1024, 1),
        "h256-b256": (100, 256, 256, 256, 1),
        "h1024-b256": (100, 256, 1024, 1024, 1),
        "ragged": (200, 64, 128, 128, 1),
        "ragged-h512": (200, 32, 512, 512, 1),
        "resets": (128, 32, 64, 128, 1),
    },
    Loss: {"char": (1024, 512, 65), "ptb": (70, 128, 10_000), "gpt2": (512, 4, 50_257)},
    LinearLoss: {"ptb": (70, 128, 512, 10_000), "gpt2": (512, 16, 768, 50_257)},
}

# Bounds on a random shape, as an LSTM: about the work and memory of the largest named ones.
MAX_FORWARD_FLOPS = 10e9
MAX_ACTIVATIONS = 32e6


def random_recurrent_shapes(seed: int) -> Iterator[tuple[int, ...]]:
    """Endless (steps, batch, input, hidden, layers), each size uniform in its logarithm."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        # The widths are kept while the rest is redrawn, or the bounds would favour narrow layers.
        widths = (size(2, 1024), size(4, 1500))
        while True:
            shape = (size(1, 5000), size(1, 512), *widths, rng.randint(1, 3))
            row = Recurrent("", "lstm", *shape)
            activations = row.steps * row.batch * (row.input + 6 * row.hidden * row.layers)
            if row.forward_flops <= MAX_FORWARD_FLOPS and activations <= MAX_ACTIVATIONS:
                yield shape
                break
