"""Seeded random cells, from the operations that a scan supports, for PyTorch and for JAX."""

import numpy as np

# What `ops` takes under the same name from a framework's array functions, and from its activations.
ARRAY_FUNCTIONS = [
    "tanh", "exp", "log", "sqrt", "log1p", "expm1", "clip", "where", "maximum", "minimum",
    "concatenate", "einsum",
]  # fmt: skip
ACTIVATIONS = ["relu", "elu", "gelu", "silu", "softplus"]

UNARY = {
    "tanh": lambda ops, a: ops.tanh(a),
    "sigmoid": lambda ops, a: ops.sigmoid(a),
    "exp": lambda ops, a: ops.exp(ops.tanh(a)),
    "log": lambda ops, a: ops.log(a * a + 0.5),
    "sqrt": lambda ops, a: ops.sqrt(a**2 + 0.25),
    "log1p": lambda ops, a: ops.log1p(abs(a)) - ops.expm1(-abs(a)),
    "relu": lambda ops, a: ops.relu(a),
    "elu": lambda ops, a: ops.elu(a),
    "gelu": lambda ops, a: ops.gelu(a),
    "silu": lambda ops, a: ops.silu(a),
    "softplus": lambda ops, a: ops.softplus(a),
    "clip": lambda ops, a: ops.clip(a, -0.4, 0.6),
    "straight through": lambda ops, a: a + ops.detach(ops.where(a > 0.1, 1.0, -a) - a),
    "centred": lambda ops, a: a - a.mean(-1)[..., None],
    "layer norm": lambda ops, a: ops.layer_norm(a),
    "rms norm": lambda ops, a: ops.rms_norm(a),
    "affine": lambda ops, a: 1 - 0.5 * a,
}
BINARY = {
    "add": lambda ops, a, b: a + b,
    "subtract": lambda ops, a, b: a - b,
    "multiply": lambda ops, a, b: a * b,
    "divide": lambda ops, a, b: a / (b * b + 1),
    "maximum": lambda ops, a, b: ops.maximum(a, b),
    "minimum": lambda ops, a, b: ops.minimum(a, b),
    "where": lambda ops, a, b: ops.where((a < b) | (b >= 0.5), a * 2, b),
}


class RandomStep:
    """`step(ops, params, x, states, constant)` gives an extra output and the next states."""

    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng(seed)
        self.steps, self.batch = int(rng.integers(2, 6)), int(rng.integers(1, 6))
        sizes = [1, 2, 3, 8, 12, 17, 40]
        self.inputs, self.constant, *self.states = rng.choice(sizes, rng.integers(3, 9)).tolist()
        self.shapes = []
        arrays = [np.zeros((self.batch, w)) for w in (self.inputs, self.constant, *self.states)]
        self(NumpyShapes(), None, arrays[0], arrays[2:], arrays[1])

    def arrays(self):
        """xs, the constant, the states and the parameters."""
        rng = np.random.default_rng(self.seed)
        rows = [(self.batch, width) for width in (self.constant, *self.states)]
        data = [rng.normal(size=shape) for shape in [(self.steps, self.batch, self.inputs), *rows]]
        params = [
            rng.normal(size=shape) / np.sqrt(shape[0] if len(shape) > 1 else 2)
            for shape in self.shapes
        ]
        return data[0], data[1], data[2:], params

    def __call__(self, ops, params, x, states, constant):
        rng, taken = np.random.default_rng(self.seed), iter(params or ())

        def param(*shape):
            if params is None:
                self.shapes.append(shape)
            return np.zeros(shape) if params is None else next(taken)

        def pick(choices):
            return choices[int(len(choices) * rng.random() ** 0.5)]

        def resized(a, width):
            own = a.shape[1]
            if own == width and rng.random() < 0.8:
                return a
            if own > width and rng.random() < 0.5:
                start = int(rng.integers(own - width + 1))
                return a[:, start : start + width]
            return a @ param(own, width) + (param(width) if rng.random() < 0.5 else 0)

        pool = [constant, x, *states]
        for _ in range(rng.integers(1, 14)):
            a, kind = pick(pool), rng.integers(8)
            width = a.shape[1]
            if kind < 2:
                a = list(UNARY.values())[rng.integers(len(UNARY))](ops, a)
            elif kind < 5:
                other = (
                    param(width) if kind == 2 else resized(pick(pool), width if kind == 3 else 1)
                )
                a = list(BINARY.values())[rng.integers(len(BINARY))](ops, a, other)
            elif kind == 5:
                a = ops.concatenate([a, pick(pool)], 1)
            elif kind == 6 and width % 2 == 0:
                heads = a.reshape(self.batch, 2, width // 2)
                a = ops.einsum("bki,iko->bko", heads, param(width // 2, 2, 3)).reshape(
                    self.batch, 6
                )
            else:
                a = resized(a, int(rng.integers(1, 30))) * param()
            pool.append(a)
        following = [resized(pick(pool), width) for width in self.states]
        return pick(pool), [ops.tanh(a) if rng.random() < 0.6 else a for a in following]


class NumpyShapes:
    """Enough to learn the parameters' shapes."""

    def __getattr__(self, name):
        return getattr(np, name, lambda a: a)
