"""The CUDA calls that the switch takes unasked: those like the rows that beat cuDNN."""

import functools
from typing import Any

import torch
from torch import Tensor

from ._aten import GATES

CAPABILITY = 9, 0
MIN_STEPS, MAX_BATCH = 32, 64
# The least and the most hidden units. In float16, cuDNN has more persistent kernels of its own.
HIDDEN = {"lstm": (128, 1024), "gru": (256, 512), "rnn": (256, 512)}
HIDDEN_IN_FLOAT16 = {"lstm": (128, 650), "gru": (256, 512), "rnn": (512, 512)}


def is_measured_to_win(operator: str, x: Tensor, *arguments: Any) -> bool:
    """From the arguments of ATen's operator."""
    name, _, form = operator.partition(".")
    if not form or x.dtype is torch.float64 or x.dim() != 2 + (form == "input"):
        return False
    if form == "data":
        sizes, _, params, _, _, dropout, training, bidirectional = arguments
        steps, batch = len(sizes), sum(sizes[:1].tolist())
    else:
        _, params, _, _, dropout, training, bidirectional, batch_first = arguments
        steps, batch = x.shape[batch_first], x.shape[not batch_first]
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    cell = name.partition("_")[0]
    least, most = (HIDDEN_IN_FLOAT16 if dtype is torch.float16 else HIDDEN)[cell]
    rows, hidden = params[1].shape if len(params) > 1 and params[1].dim() == 2 else (0, 0)
    # cuDNN draws dropout masks of its own, which a seeded run would miss.
    is_plain = rows == GATES[cell] * hidden and not bidirectional and not (training and dropout)
    fits = least <= hidden <= most and steps >= MIN_STEPS and batch <= MAX_BATCH
    return is_plain and fits and _capability(x.device) == CAPABILITY


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
