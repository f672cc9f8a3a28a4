"""Random programs that pair two sets of points and reduce, in random sizes."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp, softmax

MAX_ELEMENTS = 2**26
"""Of the largest array, so that stock JAX stores under 1 GiB in most programs."""

BROADCASTS = {
    "squared": lambda x, y: ((x[:, None] - y) ** 2).sum(-1),
    "norm": lambda x, y: jnp.sqrt(((x[:, None] - y) ** 2).sum(-1) + 1e-3),
    "L1": lambda x, y: abs(x[:, None] - y).sum(-1),
    "scaled": lambda x, y: (((x[:, None] - y) * jnp.exp(-y / 9)) ** 2).sum(-1),
    "features first": lambda x, y: ((x.T[:, :, None] - y.T[:, None]) ** 2).sum(0),
}
MATMULS = {
    "expanded": lambda x, y: (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T,
    "dot": lambda x, y: x @ y.T,
}
MAPS = {
    "": lambda d: d,
    "exp": lambda d: jnp.exp(-d / 2),
    "Cauchy": lambda d: 1 / (1 + d * d),
    "Matern": lambda d: (1 + d + d * d / 3) * jnp.exp(-d),
    "hinge": lambda d: jnp.maximum(1 - d, 0) ** 2,
    "softplus": jax.nn.softplus,
    "cos": jnp.cos,
    "masked": lambda d: jnp.where(jnp.tri(*d.shape, dtype=bool), d, 0.5),
}
REDUCTIONS = {
    "rows": lambda d, x, y: d.sum(1),
    "columns": lambda d, x, y: d.mean(0),
    "all": lambda d, x, y: d.mean(),
    "min": lambda d, x, y: d.min(1),
    "Chamfer": lambda d, x, y: d.min(0).mean() + d.min(1).mean(),
    "logsumexp": lambda d, x, y: logsumexp(-d, 1),
    "logsumexp of columns": lambda d, x, y: logsumexp(-d, 0),
    "Sinkhorn": lambda d, x, y: logsumexp(-d - logsumexp(-d, 0), 1),
    "vector": lambda d, x, y: d @ y[:, 0],
    "matrix": lambda d, x, y: d @ y,
    "attention": lambda d, x, y: softmax(-d) @ y,
    "cross-entropy": lambda d, x, y: jnp.take_along_axis(
        jax.nn.log_softmax(d), np.arange(len(x))[:, None] % len(y), 1
    ),
    "forces": lambda d, x, y: (d[..., None] * (y - x[:, None])).sum(1),
    "variance": lambda d, x, y: d.var(1),
    "argmin": lambda d, x, y: y[d.argmin(1)] - x,
    "top_k": lambda d, x, y: lax.top_k(-d, 4)[0],
    "returned": lambda d, x, y: d,
}


def problem(seed):
    """A name, a function of a wrapper such as `fast` that gives the program, and its arguments."""
    rng = random.Random(seed)
    features = rng.choice([1, 2, 2, 3, 3, 3, 4, 6, 8, 12, 16, 32, 64, 128])
    pairings = MATMULS if rng.random() < (0.25 if features <= 16 else 0.7) else BROADCASTS
    if is_wide := seed % 8 == 7:  # as in a model's head or attention
        features, pairings = rng.choice([32, 64, 64, 128, 256, 768]), MATMULS
    if seed % 32 == 6:
        features, pairings = rng.choice([256, 768]), BROADCASTS
    names = [rng.choice(list(table)) for table in (pairings, ["", "", *MAPS], REDUCTIONS)]
    if is_wide and rng.random() < 0.6:
        names[1:] = "", rng.choice(["attention", "attention", "cross-entropy", "logsumexp"])
    is_matmul = pairings is MATMULS and names[2] != "forces"
    dtype = np.float64 if rng.random() < 0.12 else np.float32
    most = MAX_ELEMENTS // (1 if is_matmul else features) // (1 + (dtype is np.float64))
    pairs = int(
        min(most, 2**25) / 2 ** rng.uniform(0, 1.2 if most > 2**25 and features > 16 else 6)
    )
    batch = rng.choice([1, 1, 1, 1, 4, 24, 100]) if pairs > 2**17 else 1
    if is_wide and is_matmul:
        pairs, batch = int(2**24 * rng.uniform(1.05, 2)), batch if batch <= 4 else 1
    side = (pairs / batch) ** 0.5
    columns = max(int(side if rng.random() < 0.5 else side ** rng.uniform(0.3, 1.4)), 5)
    shapes = [(max(pairs // batch // columns, 5), features), (columns, features)]
    way = rng.choice(["forward", "forward", "gradient", "both gradients", "gradient outside"])

    def one(x, y):
        return REDUCTIONS[names[2]](MAPS[names[1]](pairings[names[0]](x, y)), x, y)

    fn = one if batch == 1 else jax.vmap(one)

    def program(wrap):
        def loss(x, y):
            return jnp.mean((fn(x, y) - 1) ** 2)

        if way == "gradient outside":
            return jax.value_and_grad(wrap(loss))
        wrt = 0 if way == "gradient" else (0, 1)
        return wrap(fn if way == "forward" else jax.value_and_grad(loss, wrt))

    draws = np.random.default_rng(seed)
    args = [
        (draws.normal(size=(batch,) * (batch > 1) + shape) / features**0.5).astype(dtype)
        for shape in shapes
    ]
    name = f"{' '.join(filter(None, names))}, {way}, {np.dtype(dtype)}{[x.shape for x in args]}"
    return name, program, args
