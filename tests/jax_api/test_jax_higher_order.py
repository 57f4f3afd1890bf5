"""Forward mode and second derivatives of the layers, against differences of the order below."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import fastrnn.jax

LAYERS = [
    (fastrnn.jax.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.3, "zoneout": 0.2}),
    (fastrnn.jax.GRU, {"tokens": True, "layer_norm": True, "recurrent_dropout": 0.3}),
    (fastrnn.jax.RNN, {"reverse": True, "time_major": True}),
]


@pytest.mark.parametrize(("kind", "options"), LAYERS)
def test_two_orders_in_both_modes(kind, options, rng):
    with jax.enable_x64():
        layer = kind(3, 4, dtype="float64", **options)
        x = rng.integers(3, size=(5, 5)) if options.get("tokens") else rng.normal(size=(5, 5, 3))
        keywords = {"lengths": np.array([5, 0, 2, 3, 5]), "reset": rng.random((5, 5)) < 0.3}

        @jax.jit
        def function(params, scale):
            given = x if options.get("tokens") else scale * x
            return layer.apply(params, given, key=jax.random.key(1), **keywords)

        check_grads(function, (layer.init(jax.random.key(0)), jnp.float64(0.7)), 2, eps=1e-6)
