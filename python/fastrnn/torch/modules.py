"""Subclasses of `torch.nn`'s recurrent modules that run on fastrnn's kernels."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _options
from .._call import Call
from .._description import Description
from . import _autograd, _higher, _private, _spec
from ._arguments import FLOATS, HALVES, as_tensor, check_floats
from ._backend import can_run_on, kind_of
from ._dispatch import are_plain, is_eager, is_transformed, is_uncaptured, needs_torch_nn
from ._layer import PLAIN, Layer, has_no_keywords
from ._module import Accelerated
from ._passes import layer_of, param_shapes
from ._stack import stack


class Fused(Accelerated, nn.RNNBase):
    """What LSTM, GRU and RNN have in common.

    An option that torch.nn lacks is an attribute of the module only if it was given, so one that
    `accelerate` has swapped in needs none.
    """

    weight_ih_l0: Tensor
    _cell: ClassVar[str]
    _added: ClassVar[dict[str, object]] = {}
    _spec_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, cell: str | None = None, **others: object) -> None:
        super().__init_subclass__(**others)
        if cell is not None:
            cls._cell = cell
            cls._added, cls._spec_names = _spec.added_options(cell), _spec.spec_names(cell)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in self._added if name in kwargs}
        checked = Description.of(self._cell, given).config
        super().__init__(*args, **kwargs)
        vars(self).update({name: checked[name] for name in given})
        if given.get("nonlinearity") == "relu":
            self.mode = "RNN_RELU"
        self._add_parameters()

    def __getattr__(self, name: str) -> Any:
        # As class attributes, the defaults would hide a subclass's submodule called `activation`.
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in self._added:
                return self._added[name]
            raise

    def _add_parameters(self) -> None:
        """Those that torch.nn lacks. They draw nothing, so the others start as torch.nn's do."""
        shapes = param_shapes(self._spec())
        names, each = list(shapes), len(shapes) // len(self._all_weights)
        if names == self._flat_weights_names:
            return
        for name, shape in shapes.items():
            if name not in self._parameters:
                self.register_parameter(name, nn.Parameter(self.weight_ih_l0.new_empty(shape)))
        self._flat_weights_names = names
        self._all_weights = [names[i : i + each] for i in range(0, len(names), each)]
        self._init_flat_weights()
        self._reset_added_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_added_parameters()

    def _reset_added_parameters(self) -> None:
        for name, param in self.named_parameters(recurse=False):
            if name.startswith(("ln_", "weight_ch_")):
                nn.init.constant_(param, 1.0 if name.startswith("ln_weight") else 0.0)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | Sequence[Tensor | None] | None = None,
        *unused: object,
        lengths: Tensor | ArrayLike | None = None,
        mask: Tensor | ArrayLike | None = None,
        reset: Tensor | ArrayLike | None = None,
        return_sequences: bool = True,
        return_cells: bool = False,
    ) -> tuple[Any, Any]:
        """Run the layers, as `torch.nn`'s module does.

        >>> output, state = module(input, lengths=[5, 2, 3])

        Args:
            lengths: [B] live steps of each row. Past them the state is carried and output is zero.
            mask: live steps, instead of `lengths`; [T, B], or [B, T] with `batch_first`.
            reset: steps at which a new segment starts from a zero state; shaped like `mask`.
            return_sequences: False gives only the top layer's final h, [B, directions * H].
            return_cells: for an LSTM, output is the pair (output, the top layer's every c).
        """
        if unused and not torch.onnx.is_in_onnx_export():  # that passes each default by position
            raise TypeError("lengths and the other options must be given by keyword")
        return _run(self, input, hx, lengths, mask, reset, return_sequences, return_cells)

    def _spec(self) -> str:
        return _spec.spec_of(self.__dict__, self._spec_names)

    def _rates(self) -> list[float]:
        own = self.__dict__
        between = self.dropout if self.num_layers > 1 else 0.0
        return [between, own.get("recurrent_dropout", 0.0), own.get("zoneout", 0.0)]

    def _layer(self, device: torch.device, dtype: torch.dtype, rates: list[float]) -> Layer:
        names, packing = self._spec_names, self._packing
        spec = _spec.spec_of_values(names, *map(self.__dict__.get, names))
        precision = kind_of(device).precision(dtype, packing.precision if packing else None)
        return layer_of(spec, dtype, device, precision, *rates)

    def _pack(self) -> None:
        assert self._packing is not None
        weights = self._weights()
        self._packing.choose(
            self._layer(weights[0].device, weights[0].dtype, self._rates()), weights
        )

    def _weights(self) -> list[Tensor]:
        # Parametrisations and pruning put a computed attribute in the parameter's place.
        own: dict[str, Any] = self._parameters
        return [own[n] if n in own else getattr(self, n) for n in self._flat_weights_names]

    def _extras(self) -> dict[str, object]:
        """The options in use that torch.nn's module lacks."""
        own = vars(self)
        return {k: own[k] for k, default in self._added.items() if own.get(k, default) != default}

    def flatten_parameters(self) -> None:
        """Do nothing, unless cuDNN will run: the kernels read each parameter where it lies."""
        first = self._flat_weights[0]
        if first is not None and first.is_cuda and not can_run_on(first.device):
            super().flatten_parameters()

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{k}={v!r}" for k, v in self._extras().items())])

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "fastrnn.torch's modules cannot be scripted: call fastrnn.torch.restore(model) first"
        )


class LSTM(Fused, nn.LSTM, cell="lstm"):
    """`torch.nn.LSTM`, with the same arguments, initial weights and `state_dict`.

    >>> output, (h, c) = fastrnn.torch.LSTM(65, 128, num_layers=2)(input)

    It adds `reverse`, `recurrent_dropout`, `zoneout`, `layer_norm`, `activation`,
    `gate_activation` and `peepholes`, as in `fastrnn.LSTM`.
    """


class GRU(Fused, nn.GRU, cell="gru"):
    """`torch.nn.GRU`, with the same arguments, initial weights and `state_dict`.

    >>> output, h = fastrnn.torch.GRU(8, 32, batch_first=True)(input, lengths=[5, 2, 3])

    It adds what LSTM does, but for `peepholes`, and `reset_after` as in `fastrnn.GRU`.
    """


class RNN(Fused, nn.RNN, cell="rnn"):
    """`torch.nn.RNN`, with the same arguments, initial weights and `state_dict`.

    >>> output, h = fastrnn.torch.RNN(8, 32, nonlinearity="relu")(input)

    It adds `reverse`, `recurrent_dropout`, `zoneout`, `layer_norm` and further values of
    `nonlinearity`, as in `fastrnn.RNN`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) > 3:  # torch.nn would refuse the further values
            kwargs["nonlinearity"], args = args[3], (*args[:3], "tanh", *args[4:])
        super().__init__(*args, **kwargs)

    def _extras(self) -> dict[str, object]:
        extras = super()._extras()
        if self.nonlinearity in _spec.TORCH_NONLINEARITIES:
            extras.pop("nonlinearity", None)
        return extras


@_private.whole_or_eager
def _run(
    module: Fused,
    input: Tensor | PackedSequence,
    hx: object,
    lengths: object,
    mask: object,
    reset: object,
    sequences: bool,
    cells: bool,
) -> tuple[Any, Any]:
    packed = input if isinstance(input, PackedSequence) else None
    x = input.data if isinstance(input, PackedSequence) else input
    weights = module._weights()
    dtype, accepted = _types(weights[0])
    check_floats("input", x, accepted)
    rank = x.dim()
    if rank != 2 and (rank != 3 or packed is not None):
        expected = "2 or 3 axes" if packed is None else "2 axes in its packed data"
        raise ValueError(f"input must have {expected}, got shape {tuple(x.shape)}")
    unbatched = packed is None and rank == 2
    h, c = _split_state(hx, module.mode == "LSTM", accepted, unbatched, x)
    batch_axis, call = 0 if module.batch_first else 1, PLAIN
    plain = (
        lengths is None and mask is None and reset is None and sequences is True and cells is False
    )
    if not plain:
        call = _call_of(
            lengths, mask, reset, sequences, cells, x.shape[0] if unbatched else None, batch_axis
        )
        sequences, cells = call.return_sequences, call.return_cells

    has_kernels = (x.is_cpu or can_run_on(x.device)) and are_plain(h, c, *weights)
    eager = has_kernels and is_eager(x)
    transformed = has_kernels and not eager and is_transformed() and is_uncaptured(x)
    if (
        not (eager or transformed)
        and needs_torch_nn(x, h, c, *weights)
        and has_no_keywords(call)
        and not module._extras()
    ):
        return _by_torch_nn(module, input, hx, dtype)

    if packed is not None:
        if lengths is not None or mask is not None:
            raise ValueError("a PackedSequence has its own lengths: give neither lengths nor mask")
        call = call._replace(batch_sizes=packed.batch_sizes, order=packed.sorted_indices)
    elif unbatched:
        x = x.unsqueeze(batch_axis)
    rates = module._rates()
    if module.training and (rates[0] > 0 or rates[1] > 0 or rates[2] > 0):
        call = call._replace(
            training=True, seed_offset=torch.randint(2**63 - 1, (), device=x.device)
        )

    if eager:
        layer = module._layer(x.device, dtype, rates)
        if module._packing is not None and not call.training:
            layer = module._packing.choose(layer, weights, x, h, c)
        y, *state = _autograd.run(layer, call, x, h, c, weights)
    elif transformed:
        layer = module._layer(x.device, dtype, rates)
        y, *state = map(Tensor.contiguous, _higher.forward(layer, call, (x, h, c, *weights))[0])
    else:
        steps = call.lengths, call.mask, call.reset, call.seed_offset
        settings = module._spec(), rates, sequences, cells, dtype, call.batch_sizes, call.order
        y, *state = stack(x, h, c, weights, *steps, *settings)
    if plain and rank == 3:
        return y, state[0] if len(state) == 1 else tuple(state)

    def like_input(sequence: Tensor) -> Tensor | PackedSequence:
        if packed is not None:
            return PackedSequence(sequence, *packed[1:])
        return sequence.squeeze(batch_axis) if unbatched else sequence

    output: object = like_input(y) if sequences else y.squeeze(0) if unbatched else y
    if cells:
        output = output, like_input(state.pop())
    if unbatched:
        state = [part.squeeze(1) for part in state]
    return output, state[0] if len(state) == 1 else tuple(state)


def _call_of(
    lengths: object,
    mask: object,
    reset: object,
    sequences: object,
    cells: object,
    unbatched_steps: int | None,
    batch_axis: int,
) -> Call:
    counts, flags = (
        as_tensor("lengths", lengths),
        [as_tensor("mask", mask), as_tensor("reset", reset)],
    )
    if unbatched_steps is not None:
        counts = None if counts is None else counts.reshape(-1)
        for name, given in zip(("mask", "reset"), flags, strict=True):
            if given is not None and given.shape != (unbatched_steps,):
                raise ValueError(
                    f"{name} must have shape ({unbatched_steps},) for unbatched input, "
                    f"got {tuple(given.shape)}"
                )
        flags = [None if given is None else given.unsqueeze(batch_axis) for given in flags]
    returns = _options.flag("return_sequences", sequences), _options.flag("return_cells", cells)
    return Call(counts, flags[0], flags[1], None, None, (), *returns)


def _by_torch_nn(module: Fused, input: object, hx: object, dtype: torch.dtype) -> tuple[Any, Any]:
    """Its results, with the types and layouts that ours have."""

    def ours(result: Any) -> Any:
        if isinstance(result, PackedSequence):
            return PackedSequence(ours(result.data), *result[1:])
        if isinstance(result, tuple):
            return tuple(map(ours, result))
        return result.to(dtype).contiguous() if result.dtype != dtype else result.contiguous()

    output, state = super(Fused, module).forward(input, hx)
    return ours(output), ours(state)


def _types(weight: Tensor) -> tuple[torch.dtype, tuple[torch.dtype, ...]]:
    """The type of the results, and those that the input and the state may have."""
    dtype = weight.dtype
    if dtype not in FLOATS:
        check_floats("the module's weights", weight)
    if dtype is not torch.float64 and _private.in_any_autocast():
        device = "cpu" if weight.is_meta else weight.device.type
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device), (torch.float32, *HALVES)
    return dtype, (dtype,)


def _split_state(
    hx: object, is_pair: bool, accepted: tuple[torch.dtype, ...], unbatched: bool, x: Tensor
) -> list[Tensor | None]:
    if hx is None:
        return [None, None]
    state: list[Any] = list(_options.parts("hx", hx, ("h", "c"))) if is_pair else [hx, None]
    for index, part in enumerate(state):
        if part is None:
            continue
        check_floats("hx", part, accepted)
        if not (part.is_cpu and x.is_cpu) and part.device != x.device:
            raise ValueError(f"hx must be on the input's device ({x.device}), got {part.device}")
        if unbatched:
            if part.dim() != 2:
                shape = tuple(part.shape)
                raise ValueError(f"hx must have 2 axes for unbatched input, got shape {shape}")
            state[index] = part.unsqueeze(1)
    return state
