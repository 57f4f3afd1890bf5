"""The kinds of problem that are timed: their shapes, their work and their seeded inputs.

Inputs are batch-major, with PyTorch's parameter names and gate order. Every process draws the
same ones from the row alone.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import ClassVar

import numpy as np

Arrays = dict[str, np.ndarray]

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
OPTIONS = (
    "reset",
    "mask",
    "holes",
    "ragged",
    "return_cells",
    "recurrent_dropout",
    "zoneout",
    "layer_norm",
    "relu",
    "hard_sigmoid",
    "peepholes",
)
# The options that not every cell has.
CELLS_WITH = {"return_cells": ("lstm",), "peepholes": ("lstm",), "hard_sigmoid": ("lstm", "gru")}


class Draw:
    """A seeded source of arrays. None is zero, since zeros hide a wrong bias or gate order."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.rng = np.random.default_rng(0)

    def uniform(self, bound: float, *shape: int) -> np.ndarray:
        values = self.rng.random(shape, dtype=self.dtype)
        values -= 0.5
        values *= 2 * bound
        return values

    def classes(self, count: int, *shape: int) -> np.ndarray:
        return self.rng.integers(count, size=shape)

    def linear(self, width: int, classes: int) -> Arrays:
        bound = width**-0.5
        return {"weight": self.uniform(bound, classes, width), "bias": self.uniform(bound, classes)}


@dataclass(frozen=True)
class Recurrent:
    """A stack of recurrent layers, run from a given state."""

    name: str
    cell: str
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int = 1

    @property
    def label(self) -> str:
        return f"{self.name} {self.cell}"

    @property
    def shape(self) -> str:
        return f"T{self.steps} B{self.batch} I{self.input} H{self.hidden} L{self.layers}"

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c") if self.cell == "lstm" else ("h",)

    @property
    def input_widths(self) -> list[int]:
        return [self.input] + [self.hidden] * (self.layers - 1)

    @property
    def parameter_names(self) -> list[str]:
        return [f"{name}_l{layer}" for layer in range(self.layers) for name in PARAMETERS]

    @property
    def forward_flops(self) -> int:
        columns = sum(self.input_widths) + self.layers * self.hidden
        return 2 * self.steps * self.batch * GATES[self.cell] * self.hidden * columns

    def parameters(self, draw: Draw) -> Arrays:
        # At this scale rounding errors die out over the steps, so long runs stay comparable.
        bound, gates = self.hidden**-0.5, GATES[self.cell] * self.hidden
        shapes = [
            shape
            for width in self.input_widths
            for shape in ((gates, width), (gates, self.hidden), (gates,), (gates,))
        ]
        names = self.parameter_names
        return {name: draw.uniform(bound, *s) for name, s in zip(names, shapes, strict=True)}

    def inputs(self, draw: Draw) -> Arrays:
        return {
            **self.parameters(draw),
            **{name: draw.uniform(1, self.layers, self.batch, self.hidden) for name in self.states},
            "x": draw.uniform(1, self.batch, self.steps, self.input),
            "dy": draw.uniform(1, self.batch, self.steps, self.hidden),
        }


@dataclass(frozen=True)
class CellLoop(Recurrent):
    """One layer, as a Python loop over a cell."""


@dataclass(frozen=True)
class CustomCell(Recurrent):
    """One of the cells of examples/custom_cells.py, from a zero state."""

    # Blocks of H rows in the matrices on x and on h, and the number of states.
    CELLS: ClassVar[dict[str, tuple[int, int, int]]] = {
        "SLSTM": (4, 0, 4),
        "EALSTM": (3, 3, 2),
        "NormedLSTM": (4, 4, 2),
        "IndRNN": (1, 0, 1),
        "MinGRU": (2, 0, 1),
        "LiGRU": (2, 2, 1),
        "Spiking": (1, 0, 2),
    }

    @property
    def forward_flops(self) -> int:
        weights = (
            array.size for array in self.parameters(Draw("float32")).values() if array.ndim > 1
        )
        return 2 * self.steps * self.batch * sum(weights)

    def parameters(self, draw: Draw) -> Arrays:
        (on_x, on_h, _), hidden = self.CELLS[self.cell], self.hidden
        shapes = {"w.weight": (on_x * hidden, self.input)}
        shapes |= {"u.weight": (on_h * hidden, hidden)} if on_h else {}
        shapes |= dict.fromkeys(
            ["norm.weight", "norm.bias"] if self.cell == "NormedLSTM" else ["w.bias"],
            (on_x * hidden,),
        )
        own = {
            "SLSTM": {"r": (4, hidden // 4, 4, hidden // 4)},
            "IndRNN": {"u": (hidden,)},
            "Spiking": {"leak": (hidden,)},
        }
        shapes |= own.get(self.cell, {})
        return {
            name: draw.uniform(shape[-1] ** -0.5 if shape[1:] else 0.9, *shape)
            for name, shape in shapes.items()
        }

    def inputs(self, draw: Draw) -> Arrays:
        """These are time-major. The gate is EA-LSTM's constant."""
        grid = self.steps, self.batch
        gate = {"gate": draw.uniform(1, self.batch, self.hidden)} if self.cell == "EALSTM" else {}
        return {
            **self.parameters(draw),
            **gate,
            "x": draw.uniform(1, *grid, self.input),
            "dy": draw.uniform(1, *grid, self.hidden),
        }


@dataclass(frozen=True)
class Penalised(Recurrent):
    """A stack with a penalty on the gradient of its input."""


@dataclass(frozen=True)
class WithOption(Recurrent):
    """The same stack with one of the `OPTIONS` that other libraries' fused layers lack."""

    option: str = "reset"

    rate: ClassVar[float] = 0.25  # Of recurrent dropout and zoneout.
    seed: ClassVar[int] = 0

    @property
    def label(self) -> str:
        return f"{super().label} {self.option}"

    @property
    def plain(self) -> Recurrent:
        return Recurrent(*astuple(self)[:-1])

    @property
    def reset(self) -> np.ndarray | None:
        return self._one_step_in(20) if self.option == "reset" else None

    @property
    def mask(self) -> np.ndarray | None:
        if self.option == "ragged":  # Lengths spread evenly up to T, so half of the steps are live.
            lengths = (np.arange(self.batch) + 0.5) / self.batch * self.steps
            return (
                np.arange(self.steps)
                < np.random.default_rng(0).permutation(lengths.round())[:, None]
            )
        if self.option == "holes":
            return ~self._one_step_in(10)
        return np.full((self.batch, self.steps), True) if self.option == "mask" else None

    def _one_step_in(self, count: int) -> np.ndarray:
        order = np.random.default_rng(0).permutation(self.batch * self.steps)
        return order.reshape(self.batch, self.steps) % count == 0

    @property
    def forward_flops(self) -> int:
        return round(super().forward_flops * (1 if self.mask is None else self.mask.mean()))

    @property
    def vector_widths(self) -> dict[str, int]:
        """Of the parameters that the option adds."""
        widths = {"weight_ch": 3 * self.hidden} if self.option == "peepholes" else {}
        if self.option == "layer_norm":
            widths = dict.fromkeys(("ln_weight_ih", "ln_weight_hh"), GATES[self.cell] * self.hidden)
            if self.cell == "lstm":
                widths |= dict.fromkeys(("ln_weight_c", "ln_bias_c"), self.hidden)
        return {f"{name}_l{i}": width for i in range(self.layers) for name, width in widths.items()}

    @property
    def parameter_names(self) -> list[str]:
        return [*super().parameter_names, *self.vector_widths]

    def inputs(self, draw: Draw) -> Arrays:
        return {
            **self.plain.inputs(draw),
            # Gains this small keep rounding errors dying out.
            **{name: draw.uniform(0.5, width) for name, width in self.vector_widths.items()},
            "dcells": draw.uniform(1, self.batch, self.steps, self.hidden),
        }


@dataclass(frozen=True)
class Ragged:
    """Bidirectional layers on a packed batch whose lengths run evenly from a tenth of T to T."""

    name: str
    cell: str
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int

    label = Recurrent.label
    shape = Recurrent.shape
    states = Recurrent.states

    @property
    def lengths(self) -> np.ndarray:
        lengths = np.linspace(self.steps, max(self.steps / 10, 1), self.batch).round().astype(int)
        return np.random.default_rng(0).permutation(lengths)

    @property
    def sweeps(self) -> dict[str, Recurrent]:
        """Each direction of each layer, by the ending of its parameters' names."""
        positions = int(self.lengths.sum())
        return {
            f"{layer}{direction}": Recurrent("", self.cell, positions, 1, width, self.hidden)
            for layer, width in enumerate([self.input] + [2 * self.hidden] * (self.layers - 1))
            for direction in ("", "_reverse")
        }

    @property
    def forward_flops(self) -> int:
        return sum(sweep.forward_flops for sweep in self.sweeps.values())

    def inputs(self, draw: Draw) -> Arrays:
        parameters = {
            name.removesuffix("0") + ending: value
            for ending, sweep in self.sweeps.items()
            for name, value in sweep.parameters(draw).items()
        }
        state = (2 * self.layers, self.batch, self.hidden)
        return {
            **parameters,
            **{name: draw.uniform(1, *state) for name in self.states},
            "x": draw.uniform(1, self.batch, self.steps, self.input),
            "dy": draw.uniform(1, self.batch, self.steps, 2 * self.hidden),
        }


@dataclass(frozen=True)
class Loss:
    """Mean softmax cross-entropy of given logits."""

    label: str
    steps: int
    batch: int
    classes: int

    forward_flops: ClassVar[int] = 0  # Only matrix products count, and there is none.

    @property
    def shape(self) -> str:
        return f"T{self.steps} B{self.batch} V{self.classes}"

    def inputs(self, draw: Draw) -> Arrays:
        return {
            "logits": draw.uniform(4, self.batch, self.steps, self.classes),
            "targets": draw.classes(self.classes, self.batch, self.steps),
        }


@dataclass(frozen=True)
class LinearLoss:
    """A linear layer and the mean softmax cross-entropy of its output."""

    label: str
    steps: int
    batch: int
    hidden: int
    classes: int

    @property
    def shape(self) -> str:
        return f"T{self.steps} B{self.batch} H{self.hidden} V{self.classes}"

    @property
    def forward_flops(self) -> int:
        return 2 * self.steps * self.batch * self.hidden * self.classes

    def inputs(self, draw: Draw) -> Arrays:
        return {
            **draw.linear(self.hidden, self.classes),
            "x": draw.uniform(2, self.batch, self.steps, self.hidden),
            "targets": draw.classes(self.classes, self.batch, self.steps),
        }


@dataclass(frozen=True)
class CharModel(LinearLoss):
    """One step of truncated backpropagation: LSTMs on tokens, linear head, loss, clipping, Adam."""

    layers: int = 2

    learning_rate: ClassVar[float] = 2e-3
    max_norm: ClassVar[float] = 0.05  # Below the gradient's norm, so that clipping does its work.
    batches: ClassVar[int] = 32

    @property
    def stack(self) -> Recurrent:
        sizes = (self.steps, self.batch, self.classes, self.hidden, self.layers)
        return Recurrent(self.label, "lstm", *sizes)

    @property
    def shape(self) -> str:
        return f"{super().shape} L{self.layers}"

    @property
    def forward_flops(self) -> int:
        # The first layer's input term is a look-up, so it does not count.
        products = Recurrent(
            self.label, "lstm", self.steps, self.batch, 0, self.hidden, self.layers
        )
        return products.forward_flops + super().forward_flops

    def inputs(self, draw: Draw) -> Arrays:
        tokens = draw.classes(self.classes, self.batches, self.batch, self.steps)
        return {
            **self.stack.parameters(draw),
            **draw.linear(self.hidden, self.classes),
            "tokens": tokens,
            # Targets that can be learnt: the loss then shows whether the updates are right.
            "targets": (tokens + 1) % self.classes,
        }


@dataclass(frozen=True)
class EmbeddedModel(CharModel):
    """The same step, with an embedding as wide as the LSTMs in front of them."""

    @property
    def stack(self) -> Recurrent:
        return replace(super().stack, input=self.hidden)

    @property
    def forward_flops(self) -> int:
        return self.stack.forward_flops + 2 * self.steps * self.batch * self.hidden * self.classes

    def inputs(self, draw: Draw) -> Arrays:
        return {**super().inputs(draw), "embedding": draw.uniform(1, self.classes, self.hidden)}


@dataclass(frozen=True)
class WholeJob:
    """The program of this name under jobs/, which makes its own data."""

    label: str
    steps: int
    batch: int
    input: int  # Features, or the size of the vocabulary.
    hidden: int
    batches: int

    forward_flops: ClassVar[int] = 0  # Not counted.

    @property
    def shape(self) -> str:
        return f"T{self.steps} B{self.batch} I{self.input} H{self.hidden} N{self.batches}"

    def inputs(self, draw: Draw) -> Arrays:
        return {}


class KerasJob(WholeJob):
    """The model of this name in jobs/keras_models.py."""


class JaxJob(WholeJob):
    """The data of this name in jobs/jax_models.py."""


@dataclass(frozen=True)
class OnGpu:
    """A problem in one precision. Its inputs are drawn on the device."""

    problem: Recurrent | Loss | LinearLoss
    precision: str
    device: str = "cuda"

    forward_flops: ClassVar[int] = 0  # Not counted.

    @property
    def label(self) -> str:
        return f"{self.problem.label} {self.precision}"

    @property
    def shape(self) -> str:
        return self.problem.shape

    @property
    def cell(self) -> str | None:
        return getattr(self.problem, "cell", None)

    def inputs(self, draw: Draw) -> Arrays:
        return {}


Row = Recurrent | Ragged | Loss | LinearLoss | WholeJob | OnGpu
