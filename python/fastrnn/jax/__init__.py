"""The layers and losses as JAX functions, for the CPU.

>>> lstm = fastrnn.jax.LSTM(65, 128, num_layers=2)
>>> params = lstm.init(key)
>>> y, state = lstm.apply(params, x, lengths=lengths)
"""

import jax

if jax.__version_info__ < (0, 11):  # GPU images carry that
    raise ImportError(f"fastrnn.jax needs JAX 0.12 or later, got {jax.__version__}")

from ._scan import scan
from .layers import GRU, LSTM, RNN, Layer
from .losses import linear_sequence_loss, sequence_loss

__all__ = ["GRU", "LSTM", "RNN", "Layer", "linear_sequence_loss", "scan", "sequence_loss"]
