"""Swaps the recurrent modules of a model by changing their class.

The objects stay the same, and with them their parameters, hooks, names and sharing.
"""

import copy
import re
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _options
from ._arguments import FLOATS
from ._backend import can_run_on
from ._module import Accelerated
from ._packing import Packing
from .cells import FusedCell, GRUCell, LSTMCell, RNNCell
from .modules import GRU, LSTM, RNN, Fused

_OURS: dict[type, type[nn.Module]] = {
    getattr(nn, ours.__name__): ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_SCRIPTED_CALL = re.compile(r"aten::(lstm|gru|rnn_tanh|rnn_relu)(_cell)?\(")


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Turn every `torch.nn.LSTM`, `GRU`, `RNN` and cell in `model` into fastrnn's, in place.

    >>> model = fastrnn.torch.accelerate(model)

    Optimisers, hooks and checkpoints keep working. Subclasses and scripted modules are left alone,
    with a warning: `enable` reaches those too.
    """
    _swap(model, "accelerate")
    return model


def freeze[Model: nn.Module](model: Model, precision: str | None = None) -> Model:
    """Return a copy for inference, whose recurrent modules and cells hold packed weights.

    >>> served = fastrnn.torch.freeze(model)

    It is in eval mode, and its parameters need no gradients. `precision` is "highest", "tf32",
    "bf16" or "int8"; None follows PyTorch's settings. An edit of the copy through `.data` goes
    unseen.
    """
    if precision is not None:
        _options.choice("precision", precision, _options.FROZEN_PRECISIONS)
    with torch.inference_mode(False), torch.no_grad():
        frozen = copy.deepcopy(model, _computed_weights(model)).eval()
        for module in list(frozen.modules()):
            _fix_parametrisations(module)
        _swap(frozen, "freeze")
        for param in frozen.parameters():
            param.requires_grad_(False)
        for module in frozen.modules():
            if isinstance(module, Fused | FusedCell) and _can_pack(module._weights()):
                module._packing = Packing(precision)
                module._pack()
    return frozen


def restore[Model: nn.Module](model: Model) -> Model:
    """Turn fastrnn's modules in `model` into `torch.nn`'s, in place.

    >>> scripted = torch.jit.script(fastrnn.torch.restore(model))

    If one of them uses an option that `torch.nn` lacks, this raises and changes nothing.
    """
    found = {name: module for name, module in _modules(model).items() if type(module) in _THEIRS}
    for name, module in found.items():
        if isinstance(module, Fused) and (extras := module._extras()):
            raise ValueError(f"{name or 'model'} has options that torch.nn lacks: {extras}")
    for module in found.values():
        module.__class__ = _THEIRS[type(module)]
        vars(module).pop("_packing", None)
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
    return model


def _swap(model: nn.Module, caller: str) -> None:
    for name, module in _modules(model).items():
        if type(module) in _OURS and not _clash(module):
            module.__class__ = _OURS[type(module)]
        elif kind := _kind_left(module):
            warnings.warn(
                f"{caller} leaves {name or 'the model'} as it is, since it is {kind}: "
                "fastrnn.torch.enable() reaches it",
                stacklevel=3,
            )


def _clash(module: nn.Module) -> str | None:
    """An attribute of the user's that our class would take for one of its own options."""
    options = getattr(_OURS.get(type(module)), "_added", {})
    for name, default in options.items():
        value = vars(module).get(name, default)
        if name != "nonlinearity" and (type(value) is not type(default) or value != default):
            return str(name)
    return None


def _kind_left(module: nn.Module) -> str | None:
    """If it is recurrent, and not ours."""
    if name := _clash(module):
        return f"one with an attribute {name!r}, which would become an option"
    if isinstance(module, torch.jit.ScriptModule):
        is_known = getattr(module, "original_name", None) in [kind.__name__ for kind in _OURS]
        graph = getattr(module, "graph", "") if hasattr(module, "forward") else ""
        return "scripted" if is_known or _SCRIPTED_CALL.search(str(graph)) else None
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) and not isinstance(module, Accelerated):
        return (
            "parametrised"
            if parametrize.is_parametrized(module)
            else f"a subclass ({type(module).__name__})"
        )
    return None


def _computed_weights(model: nn.Module) -> dict[int, object]:
    """A memo for `deepcopy`, which refuses the weights that hooks and parametrisations leave."""
    values = [value for module in _modules(model).values() for value in vars(module).values()]
    values += [item for value in values if isinstance(value, list) for item in value]
    return {id(t): t.detach().clone() for t in values if isinstance(t, Tensor) and not t.is_leaf}


def _fix_parametrisations(module: nn.Module) -> None:
    """PyTorch's way to remove them changes the class, which a copy shares with its original."""
    kind = parametrize.type_before_parametrizations(module)
    if kind is not type(module) and (kind in _OURS or kind in _THEIRS):
        values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = kind
        del module.parametrizations
        for name, value in values.items():
            setattr(module, name, nn.Parameter(value))


def _can_pack(weights: Sequence[Tensor]) -> bool:
    """A weight that a hook computes would be packed again at every call."""
    own = all(type(weight) is nn.Parameter and weight.dtype in FLOATS for weight in weights)
    return own and not weights[0].is_meta and can_run_on(weights[0].device)


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules())
