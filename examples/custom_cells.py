"""PyTorch: seven cells that no library has kernels for, each fused by `fastrnn.torch.Scan`.

Each learns the sum of those numbers in a sequence that are marked.
"""

import torch
import torch.nn.functional as F
from torch import nn

import fastrnn.torch
import lesson

STEPS, HIDDEN, BATCH, BATCHES = 20, 32, 64, 100


class SLSTM(nn.Module):
    """xLSTM's scalar cell (Beck et al., 2024): exponential gates, and a matrix for each head."""

    states = 4

    def __init__(self, inputs, hidden, heads=4):
        super().__init__()
        self.w, size = nn.Linear(inputs, 4 * hidden), hidden // heads
        self.r = nn.Parameter(torch.randn(heads, size, 4, size) / hidden)

    def forward(self, x, state):
        h, c, n, m = state
        mixed = torch.einsum("bki,kigo->bgko", h.unflatten(1, (len(self.r), -1)), self.r)
        i, f, z, o = (self.w(x) + mixed.flatten(1)).chunk(4, 1)
        kept = F.logsigmoid(f) + m
        m = torch.maximum(kept, i)  # it keeps both exponentials at or below 1
        i, f = torch.exp(i - m), torch.exp(kept - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n.clamp(min=1e-6), c, n, m


class EALSTM(nn.Module):
    """Entity-aware (Kratzert et al., 2019): the input gate is a constant of each sequence."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.u = nn.Linear(inputs, 3 * hidden), nn.Linear(hidden, 3 * hidden, bias=False)

    def forward(self, x, state, gate):
        h, c = state
        f, g, o = (self.w(x) + self.u(h)).chunk(3, 1)
        c = torch.sigmoid(f) * c + gate * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class NormedLSTM(nn.Module):
    """An LSTM with one layer norm, over the sum of its two products."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w = nn.Linear(inputs, 4 * hidden, bias=False)
        self.u, self.norm = nn.Linear(hidden, 4 * hidden, bias=False), nn.LayerNorm(4 * hidden)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.norm(self.w(x) + self.u(h)).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class IndRNN(nn.Module):
    """Each unit sees only its own past (Li et al., 2018)."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.u = nn.Linear(inputs, hidden), nn.Parameter(torch.rand(hidden))

    def forward(self, x, h):
        return torch.relu(self.w(x) + self.u.clamp(-1, 1) * h)


class MinGRU(nn.Module):
    """A GRU whose gate and candidate see only the input (Feng et al., 2024)."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w = nn.Linear(inputs, 2 * hidden)

    def forward(self, x, h):
        z, candidate = self.w(x).chunk(2, 1)
        return torch.lerp(h, candidate, torch.sigmoid(z))


class LiGRU(nn.Module):
    """No reset gate, and ReLU (Ravanelli et al., 2018). Its batch norm belongs before the scan."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.u = nn.Linear(inputs, 2 * hidden), nn.Linear(hidden, 2 * hidden, bias=False)

    def forward(self, x, h):
        z, candidate = (self.w(x) + self.u(h)).chunk(2, 1)
        return torch.lerp(torch.relu(candidate), h, torch.sigmoid(z))


class Spiking(nn.Module):
    """A leaky neuron that fires at 1. The gradient passes through a smooth stand-in."""

    states = 2

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.leak = nn.Linear(inputs, hidden), nn.Parameter(torch.full((hidden,), 3.0))

    def forward(self, x, state):
        spike, voltage = state
        voltage = torch.sigmoid(self.leak) * voltage + self.w(x) - spike.detach()
        smooth = torch.sigmoid(4 * (voltage - 1))
        return (voltage > 1).to(x.dtype) + (smooth - smooth.detach()), voltage


CELLS = SLSTM, EALSTM, NormedLSTM, IndRNN, MinGRU, LiGRU, Spiking


class Adder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.scan = fastrnn.torch.Scan(kind(2, HIDDEN), strict=True)
        self.gate, self.head = nn.Linear(1, HIDDEN), nn.Linear(HIDDEN, 1)

    def forward(self, x):
        cell, zeros = self.scan.cell, x.new_zeros(x.shape[1], HIDDEN)
        state = zeros if cell.states == 1 else (zeros,) * cell.states
        # The share of marked steps is what is known of a whole sequence.
        constants = [self.gate(x[..., 1:].mean(0)).sigmoid()] if isinstance(cell, EALSTM) else []
        y, _ = self.scan(x, state, *constants)
        return self.head(y.mean(0))[:, 0]


def sequences(count):
    numbers, marks = torch.randn(STEPS, count), (torch.rand(STEPS, count) < 0.3).float()
    return torch.stack([numbers, marks], 2), (numbers * marks).sum(0)


def main():
    args = lesson.options(__doc__, epochs=3)
    torch.manual_seed(args.seed)
    x, sums = sequences(2000)
    scores = []
    for kind in CELLS:
        model = Adder(kind)
        optimiser = torch.optim.Adam(model.parameters(), 0.03)
        for _ in lesson.progress(args.epochs * BATCHES, "batch"):
            batch, targets = sequences(BATCH)
            optimiser.zero_grad()
            F.mse_loss(model(batch), targets).backward()
            optimiser.step()
        scores.append(1 - F.mse_loss(model(x), sums).item() / sums.var().item())
        print(f"{kind.__name__} explains {scores[-1]:.3f} of the variance")
    print(f"least_explained {min(scores):.3f}")


if __name__ == "__main__":
    main()
