"""Pairwise code as scientists write it: indexing, histograms, products, loops and windows.

For each program: its scratch at 40,000 points, and its time beside stock JAX's at the largest size
where that takes under 1 GiB. Name some programs to run only those.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import log_softmax, logsumexp
from jax.scipy.sparse.linalg import cg

import broadax as bx

from .timing import describe_machine, race, show

EDGES = np.linspace(0, 30, 65, dtype=np.float32)
CURVE = np.cos(EDGES)
SPECIES = np.float32([[1, 0.5, 0.8], [0.5, 2, 0.3], [0.8, 0.3, 1.5]])


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def kernel(x, y):
    return jnp.exp(-distances(x, y))


def labels(x, count):
    return (abs(x[:, 0]) * 1e4).astype(np.int32) % count


def bins(x, y):
    return (2 * distances(x, y)).astype(np.int32)


def mixture(x, y):
    strength = jnp.asarray(SPECIES) * y[0, 0]
    return (strength[labels(x, 3)[:, None], labels(y, 3)] * kernel(x, y)).sum(1)


def neighbour_list(x, y):
    """Of 50 neighbours each, with 192 features."""
    points = jnp.sin(x @ y[:192].T)
    neighbours = (labels(x, len(x))[:, None] + 997 * jnp.arange(50)) % len(x)
    return ((points[:, None] - points[neighbours]) ** 2).sum(-1).min(1)


def pair_list(x, y):
    i, j = jnp.triu_indices(len(x), 1)
    return (y[i, 0] * y[j, 0] / jnp.linalg.norm(x[i] - x[j], axis=-1)).mean()


def without_diagonal(x, y):
    i = jnp.arange(len(x))
    return distances(x, x).at[i, i].set(jnp.inf).min(1)


def sinkhorn_step(cost, g):
    f = -logsumexp(g - cost, 1)
    return -logsumexp(f[:, None] - cost, 0)


def sinkhorn(x, y):
    cost = distances(x, y)
    return lax.scan(lambda g, _: (sinkhorn_step(cost, g), None), y[:, 0], length=20)[0]


def nested_loops(x, y):
    cost = distances(x, y)

    def inner(_, g):
        return lax.fori_loop(0, 4, lambda _, g: sinkhorn_step(cost, g), g)

    return lax.fori_loop(0, 3, inner, y[:, 0])


def power_iteration(x, y):
    k = kernel(x, x)

    def step(state):
        v = k @ state[1]
        return state[0] + 1, v / jnp.linalg.norm(v)

    return lax.while_loop(lambda state: state[0] < 10, step, (0, y[:, 0]))[1]


def conjugate_gradients(x, y):
    k = kernel(x, x) / len(x) + jnp.eye(len(x))
    return cg(lambda v: k @ v, y[:, 0], maxiter=10)[0]


def windows(x, _):
    return bx.sliding_window_view(x, (15, 15))


def total_variation(a, _):
    return abs(a[1:] - a[:-1]).sum() + abs(a[:, 1:] - a[:, :-1]).sum()


def total(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


PAIRS = {
    "interp": lambda x, y: jnp.interp(distances(x, y), EDGES, CURVE * y[0, 0]).sum(1),
    "searchsorted": lambda x, y: jnp.searchsorted(EDGES, distances(x, y)).sum(1),
    "species": mixture,
    "table": lambda x, y: (x[:9] @ y[:9].T)[labels(x, 9)[:, None], labels(y, 9)].sum(1),
    "neighbour list": neighbour_list,
    "diag": lambda x, y: jnp.diag(k := kernel(x, y)) / k.sum(1),
    "labels": lambda x, y: log_softmax(-distances(x, y))[jnp.arange(len(x)), labels(x, len(y))],
    "triu_indices": lambda x, y: jnp.exp(-distances(x, x)[jnp.triu_indices(len(x), 1)]).mean(),
    "pair list": pair_list,
    "histogram": lambda x, y: jnp.histogram(distances(x, y), EDGES)[0],
    "histogram by count": lambda x, y: jnp.histogram(distances(x, y), 64)[0],
    "bincount": lambda x, y: jnp.bincount(bins(x, y).ravel(), length=64),
    "at.add": lambda x, y: jnp.zeros(64).at[bins(x, y)].add(kernel(x, y)) / len(x),
    "at.max": lambda x, y: jnp.zeros(64).at[bins(x, y)].max(kernel(x, y)),
    "segment_sum": lambda x, y: jax.ops.segment_sum(kernel(x, y), labels(x, 10), 10).max(0),
    "fill_diagonal": lambda x, y: jnp.fill_diagonal(kernel(x, x), 0, inplace=False).sum(1),
    "at.set": without_diagonal,
    "prod": lambda x, y: jnp.prod(1 + kernel(x, y) / len(y), 1),
    "approx_min_k": lambda x, y: lax.approx_min_k(distances(x, y), 10)[0],
    "approx_max_k": lambda x, y: lax.approx_max_k(x @ y.T, 10)[0],
    "argsort": lambda x, y: y[jnp.argsort(distances(x, y), 1)[:, :10]].mean(1),
    "scan": sinkhorn,
    "nested loops": nested_loops,
    "while_loop": power_iteration,
    "cg": conjugate_gradients,
}
IMAGES = {
    "window std": lambda *args: windows(*args).std((2, 3)),
    "window max": lambda *args: windows(*args).max((2, 3)),
    "window median": lambda *args: jnp.median(jnp.asarray(windows(*args)), (2, 3)),
    "total variation": total_variation,
}
NO_GRADIENT = "searchsorted", "histogram", "histogram by count", "bincount", "while_loop"


def programs():
    """By name: the stock program, and the one with `fast`."""
    for name, fn in (PAIRS | IMAGES).items():
        yield name, fn, bx.fast(fn)
        if name not in NO_GRADIENT:
            loss = total(fn)
            gradient = jax.grad(loss, (0, 1))
            yield f"{name}, fast(grad)", gradient, bx.fast(gradient)
            yield f"{name}, grad(fast)", gradient, jax.grad(bx.fast(loss), (0, 1))


def types(name, count):
    """An image has 100 pixels for each point."""
    side = int((100 * count) ** 0.5)
    shape = (side, side) if name.split(",")[0] in IMAGES else (count, 3)
    return [jax.ShapeDtypeStruct(shape, np.float32)] * 2


def compiled(fn, args):
    program = jax.jit(fn).lower(*args).compile()
    return program, program.memory_analysis().temp_size_in_bytes / 2**20


def difference(stock, fast, args):
    """The largest in any result, over the largest element that `stock` has there."""
    pairs = zip(*(jax.tree.leaves(fn(*args)) for fn in (fast, stock)), strict=True)
    return max(float(abs(a - b).max() / max(abs(b).max(), 1e-30)) for a, b in pairs)


def compare(name, stock, fast):
    """At the largest size where stock JAX takes under 1 GiB."""
    for count in 5600, 4000, 2800, 2000, 1400, 1000, 700, 500:
        theirs, mebibytes = compiled(stock, shapes := types(name, count))
        if mebibytes < 1024:
            break
    ours, _ = compiled(fast, shapes)
    rng = np.random.default_rng(0)
    args = [jnp.asarray(rng.normal(size=x.shape), x.dtype) for x in shapes]
    with jax.enable_x64():  # in float32, a pair on the edge of a bin can fall either way
        error = difference(jax.jit(stock), jax.jit(fast), [x.astype(float) for x in args])
    times = race({"stock": lambda: theirs(*args), "fast": lambda: ours(*args)}, rounds=2)
    ratio = times["fast"] / times["stock"]
    return f"{count:5} points: {ratio:5.2f} of {1e3 * times['stock']:6.0f} ms, error {error:.0e}"


def main(names):
    describe_machine()
    for name, stock, fast in programs():
        if not names or {name, name.split(",")[0]} & set(names):
            _, mebibytes = compiled(fast, types(name, 40_000))
            show(name, f"{mebibytes:5.0f} MiB at 40,000;  {compare(name, stock, fast)}")


if __name__ == "__main__":
    main(sys.argv[1:])
