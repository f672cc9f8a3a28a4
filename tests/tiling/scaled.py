"""Random float32 programs that shift badly scaled pairs by one of their own elements."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def arguments(seed):
    """Two sets of points, which may lie far from zero or from each other, or have an outlier."""
    pick, draws = random.Random(seed).choice, np.random.default_rng(seed)
    width = pick([1, 2, 3, 3, 6, 20])
    x, y = (draws.normal(size=(pick([101, 128, 157]), width)) for _ in range(2))
    offset = pick([0, 0, 1e4])
    x[pick(range(len(x)))] *= pick([1, 1e4])
    return np.float32(x + offset), np.float32(y + offset + pick([0, 5]))


PAIRS = [
    lambda x, y: ((x[:, None] - y) ** 2).sum(-1),
    lambda x, y: ((x.T[:, :, None] - y.T[:, None]) ** 2).mean(0),
    lambda x, y: jnp.abs(x[:, None] * 0.7 - y).sum(-1),
    lambda x, y: jnp.sqrt(((x[:, None] - y) ** 2).sum(-1) + 0.1),
    lambda x, y: x @ y.T,
    lambda x, y: x[:, :1] * y[:, 0] - (x[:, -1:] * 0.3) * (y[:, -1] + 2),
]
STEPS = [
    jnp.negative,
    jnp.transpose,
    lambda d: d * 0.3 + 1.7,
    lambda d: d / 3 - d * 0.1,
    lambda d: jnp.log1p(d * d) * 0.7,
    lambda d: jnp.where(jnp.eye(*d.shape, dtype=bool), 0.3 * d, d),
    jax.jit(lambda d: 1.1 * d),
    lambda d: d - d.mean(1, keepdims=True) * 0.3,
]
TEMPERATURES = 1, 0.02, 1e-3, 1e-6, 1e-9
LARGEST = [
    lambda d, axis: d.max(axis, keepdims=True),
    lambda d, axis: d.max(),
    lambda d, axis: -(-d).min(axis, keepdims=True),
    lambda d, axis: lax.index_in_dim(jnp.sort(d, axis), -1, axis),
    lambda d, axis: lax.top_k(d, 2, axis=axis)[0].max(axis, keepdims=True),
    lambda d, axis: jnp.take_along_axis(d, d.argmax(axis, keepdims=True), axis),
]


def _shifted(d, axis, pick):
    return d - lax.stop_gradient(pick(LARGEST)(d, axis))


ENDS = [
    lambda d, axis, pick: jax.nn.logsumexp(d, axis),
    lambda d, axis, pick: (jax.nn.softmax(d, axis) * jnp.sin(np.arange(d.shape[1]))).sum(0) ** 2,
    lambda d, axis, pick: jax.nn.log_softmax(d, axis).max(1 - axis),
    lambda d, axis, pick: jnp.log1p(jnp.exp(_shifted(d, axis, pick)).sum(axis)),
    lambda d, axis, pick: jnp.sqrt(1e-3 - _shifted(d, axis, pick)).mean(axis),
    lambda d, axis, pick: jnp.where(d == pick(LARGEST)(d, axis), d, 0).sum(axis),
    lambda d, axis, pick: jax.nn.logsumexp(jax.nn.log_softmax(d, axis) * 0.9, 1 - axis),
]


def program(seed, rounding=lambda d: d):
    """`rounding` is applied to the pairs, before they meet their elements."""

    def loss(x, y):
        rng = random.Random(seed)
        d = rng.choice(PAIRS)(x, y)
        for step in rng.sample(STEPS, rng.randint(0, 3)):
            d = step(d)
        d = rounding(d / rng.choice(TEMPERATURES))
        ends = rng.sample(ENDS, rng.randint(1, 2))
        return sum(end(d, rng.randrange(2), rng.choice).mean() for end in ends)

    return loss
