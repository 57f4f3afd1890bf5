"""Just enough to train without a framework.

    rnn, head = fastrnn.GRU(3, 32), train.Linear(32, 1)
    optimiser = train.Adam([rnn, head], lr=1e-3)

    h, _, rnn_tape = rnn.forward(x)
    y, head_tape = head.forward(h)
    loss, dy = train.mse_loss_with_grad(y, target)
    head_grads = head.backward(head_tape, dy)
    grads = [rnn.backward(rnn_tape, head_grads.x), head_grads]
    train.clip_grad_norm(grads, 1.0)
    optimiser.step(grads)

On the host the arithmetic runs on the layers' threads. On a GPU it is CuPy's, and reads no value
back.
"""

from ._layers import Embedding, Linear
from ._layers import _Tape as _Tape  # version 0.1's pickles look for it here
from ._loss import mse_loss_with_grad
from ._optimisers import Adam, RMSProp, clip_grad_norm

__all__ = ["Adam", "Embedding", "Linear", "RMSProp", "clip_grad_norm", "mse_loss_with_grad"]

# Pickles then name the public path, which is free of the package's layout.
Adam.__module__ = Embedding.__module__ = Linear.__module__ = RMSProp.__module__ = __name__
