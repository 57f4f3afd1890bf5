"""PyTorch's recurrent layers and cells on fastrnn's kernels, and the sequence losses with autograd.

>>> fastrnn.torch.enable()
>>> loss = fastrnn.torch.sequence_loss(model(x), targets)
"""

from ._enable import disable, enable, is_enabled
from ._packing import Packing as Packing  # pickles of frozen modules name it
from ._swap import accelerate, freeze, restore
from .cells import GRUCell, LSTMCell, RNNCell
from .losses import linear_sequence_loss, sequence_loss
from .modules import GRU, LSTM, RNN
from .scan import Scan

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Scan",
    "accelerate",
    "disable",
    "enable",
    "freeze",
    "is_enabled",
    "linear_sequence_loss",
    "restore",
    "sequence_loss",
]
