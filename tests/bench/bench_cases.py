"""Rows and a machine for the tests of the benchmarks."""

from benchmarks import workloads
from benchmarks.rows import (
    OPTIONS,
    CellLoop,
    CharModel,
    CustomCell,
    EmbeddedModel,
    LinearLoss,
    Loss,
    Penalised,
    Ragged,
    Recurrent,
    WholeJob,
    WithOption,
)

SETUP = {"cpu": "", "isa": "", "dtype": "", "threads": 1, "peak_gflops": 400, "versions": {}}
TINY = {
    Recurrent: [Recurrent("tiny", cell, 4, 3, 5, 7, 2) for cell in ("lstm", "gru", "rnn")],
    WithOption: [
        *(
            WithOption("tiny", "lstm", 4, 3, 5, 7, 2, option)
            for option in OPTIONS
            if option != "mask"
        ),
        WithOption("tiny", "gru", 4, 3, 5, 7, 1, "layer_norm"),
        WithOption("tiny", "rnn", 4, 3, 5, 7, 1, "zoneout"),
        WithOption("tiny", "gru", 4, 3, 5, 7, 1, "hard_sigmoid"),
        WithOption("tiny", "rnn", 4, 3, 5, 7, 1, "relu"),
    ],
    CellLoop: [CellLoop("tiny", cell, 4, 3, 5, 7) for cell in ("lstm", "gru", "rnn")],
    CustomCell: [CustomCell("tiny", cell, 4, 3, 5, 8) for cell in CustomCell.CELLS],
    Penalised: [Penalised("tiny", "gru", 4, 3, 5, 7, 2)],
    Loss: [Loss("tiny", 4, 3, 11)],
    LinearLoss: [LinearLoss("tiny", 4, 3, 7, 11)],
    CharModel: [CharModel("tiny", 4, 3, 7, 11)],
    Ragged: [Ragged("tiny", cell, 4, 3, 5, 7, 2) for cell in ("lstm", "gru")],
    EmbeddedModel: [EmbeddedModel("tiny", 4, 3, 7, 11)],
    WholeJob: [WholeJob(name, 6, 4, 11, 8, 2) for name in workloads.JOBS],
}
