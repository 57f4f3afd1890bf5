"""fastrnn through `fastrnn.torch`: PyTorch's own jobs, with one line changed."""

from functools import partial
from typing import Any

from fastrnn.torch import accelerate, enable, freeze

from ..jobs import recipes
from . import pytorch, pytorch_cells, whole_jobs


def _switch_on(model: Any) -> Any:
    enable()
    return model


train = partial(pytorch.train, swap=accelerate)
penalty = partial(pytorch.penalty, swap=accelerate)
packed = partial(pytorch.packed, swap=accelerate)
embedded_model = partial(pytorch.embedded_model, swap=accelerate)
train_cell = partial(pytorch_cells.train_cell, swap=_switch_on)
infer_cell = partial(pytorch_cells.infer_cell, swap=_switch_on)
train_swapped_cell = partial(pytorch_cells.train_cell, swap=accelerate)
infer_frozen_cell = partial(pytorch_cells.infer_cell, swap=freeze)
whole_job = partial(whole_jobs.whole_job, swap=_switch_on)
job_with_recipes = partial(
    whole_jobs.whole_job, swap=lambda model: recipes.apply(_switch_on(model))
)
