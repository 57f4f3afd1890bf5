"""The recurrent layers."""

from typing import Unpack

from ._arrays import Array
from ._description import GateActivation, Options
from ._layer import Layer
from ._params import Values


class LSTM(Layer[tuple[Array, Array]]):
    """A stack of long short-term memory layers. Its state is the pair (h, c).

    >>> lstm = fastrnn.LSTM(65, 128, num_layers=2, seed=0)
    >>> y, (h, c) = lstm(x)

    Args:
        proj_size: if not 0, h and y are projected to this width, while c keeps `hidden_size`.
        activation: of the candidate and of c: "tanh", "relu", "linear", "sigmoid" or "softsign".
        gate_activation: "sigmoid", "hard_sigmoid" (slope 1/6) or ("hard_sigmoid", slope).
        peepholes: i and f also see the old c, and o the new one, through `weight_ch`.
        bias: whether the layer has biases.
        bidirectional: run both directions, and join their outputs.
        reverse: run from the last step to the first. Outputs stay in input order.
        time_major: sequences, masks and resets are [T, B, ...] rather than [B, T, ...].
        tokens: x is [B, T] integers that stand for one-hot rows.
        dropout: the rate between layers, in `forward`.
        recurrent_dropout: the rate on h where it enters the recurrent product, with one mask for
            each row's whole sequence.
        zoneout: the chance that a unit of h or c keeps its old value; inference uses the mean.
        layer_norm: normalise both products over all gates, and c before its tanh.
        dtype: "float32" or "float64".
        precision: "tf32" or "bf16" allow that rounding of the products' operands in float32.
        device: "cpu", or "cuda" or "cuda:N" for parameters and results in CuPy arrays.
        seed: for the initial weights and the stream of dropout masks.
        params: values to copy, as `load_params` does, instead of drawing initial weights.
    """

    _cell = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        proj_size: int = 0,
        activation: str = "tanh",
        gate_activation: GateActivation = "sigmoid",
        peepholes: bool = False,
        params: Values | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            params,
            proj_size=proj_size,
            activation=activation,
            gate_activation=gate_activation,
            peepholes=peepholes,
            **options,
        )


class GRU(Layer[Array]):
    """A stack of gated recurrent units.

    >>> y, h = fastrnn.GRU(8, 32, bidirectional=True)(x, lengths=[5, 2, 3])

    `reset_after=True` applies the reset gate after the recurrent product, as PyTorch, cuDNN and
    Keras 3 do; False applies it before, as TensorFlow 1 does and ONNX by default. The other options
    are LSTM's, without `proj_size` and `peepholes`.
    """

    _cell = "gru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        reset_after: bool = True,
        activation: str = "tanh",
        gate_activation: GateActivation = "sigmoid",
        params: Values | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            params,
            reset_after=reset_after,
            activation=activation,
            gate_activation=gate_activation,
            **options,
        )


class RNN(Layer[Array]):
    """A stack of plain recurrent layers.

    >>> y, h = fastrnn.RNN(8, 32, nonlinearity="relu")(x)

    `nonlinearity` takes the values of an LSTM's `activation`. Its other options are those that the
    LSTM lists from `bias` on.
    """

    _cell = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: str = "tanh",
        params: Values | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, params, nonlinearity=nonlinearity, **options
        )
