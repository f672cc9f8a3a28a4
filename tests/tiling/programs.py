"""Random programs that broadcast and reduce. A seed gives the same one each time it is traced."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import broadax as bx

INPUTS = "ik", "jk", "i", "j", "jl", "l", "ij"
"""The axes of each argument. Axes with one letter have one size."""


def arguments(seed, dtype=np.float64, even=False):
    """If `even`, most sizes can be split over two or four devices."""
    pick, draws = random.Random(seed).choice, np.random.default_rng(seed)
    sizes = {
        "i": pick([12, 20, 28] if even else [7, 12, 23]),
        "j": pick([14, 20, 36] if even else [7, 16, 37]),
        "k": pick([1, 2, 3, 6]),
        "l": pick([2, 5]),
    }
    return [draws.normal(size=[sizes[a] for a in axes]).astype(dtype) for axes in INPUTS]


def specs(seed):
    """For each argument, how it lies on a mesh of "a" and "b". Most agree about a letter."""
    rng, shapes = random.Random(seed), [x.shape for x in arguments(seed, even=True)]
    choices = [(), (), ("a",), ("b",), ("a", "b"), ("b", "a")]
    usual = {letter: rng.choice(choices) if letter in "ij" else () for letter in "ijkl"}

    def spec(axes, shape):
        parts = []
        for letter, n in zip(axes, shape, strict=True):
            wish = usual[letter] if rng.random() < 0.85 else rng.choice(choices)
            part = tuple(name for name in wish if name not in sum(parts, ()))
            parts.append(() if n % 2 ** len(part) else part)
        return [part or None for part in parts]

    return list(map(spec, INPUTS, shapes))


@jax.custom_jvp
def steeper(x):
    return jnp.sin(x)


steeper.defjvp(lambda primals, tangents: (steeper(*primals), 3 * tangents[0]))


def _picked(x, axis, mode):
    """By labels, of which some are out of bounds."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    labels = np.arange(np.prod(shape)).reshape(shape) * 5 % (x.shape[axis] + 2)
    fill = {"fill_value": 0.5} if mode == "fill" else {}
    return jnp.take_along_axis(x, labels, axis, mode, **fill).squeeze(axis)


def _leading(fn):
    """`fn` works along the first axis."""
    return lambda x, axis: jnp.moveaxis(fn(jnp.moveaxis(x, axis, 0)), 0, axis)


def _bins(x):
    """Some lie outside `_table`, on either side."""
    return (3 * x.round(6)).astype(int)


def _sorted_end(x, axis):
    order = jnp.argsort(x.round(6), axis, descending=x.ndim % 2)
    return lax.index_in_dim(order, -(x.size % 2), axis, keepdims=False).astype(x.dtype) / 9


def _histogram(x, axis):
    rows = np.indices(x.shape, sparse=True)
    index = (*rows[:axis], _bins(x), *rows[axis + 1 :])
    return jnp.sin(jnp.zeros((*x.shape[:axis], 3, *x.shape[axis + 1 :])).at[index].add(x)).sum(axis)


def _iterated(x, axis, loop):
    def step(total):
        return jnp.tanh(x * jnp.expand_dims(total, axis) + 0.5).mean(axis)

    return loop(step, x.mean(axis))


def _scan(step, start, length=3):
    return lax.scan(lambda carry, _: (step(carry), None), start, length=length)[0]


def _while(step, start):
    def body(state):
        return state[0] + 1, step(state[1])

    return lax.while_loop(lambda state: state[0] < 2, body, (0, start))[1]


def _solved(x, axis):
    def product(v):
        return v + (x * x * jnp.expand_dims(v, axis)).mean(axis)

    def solve(product, b):
        return _while(lambda v: v + (b - product(v)) / product(jnp.ones_like(b)), b)

    return lax.custom_linear_solve(product, x.mean(axis), solve, symmetric=True)


def _windows(x, axis):
    padded = jnp.pad(x, [(1, 3) if i == axis else (0, 0) for i in range(x.ndim)])
    return bx.sliding_window_view(padded, 3, axis, dilation=2)


def _over_a_triangle(x):
    rows, columns = (jnp.tril_indices if x.size % 2 else jnp.triu_indices)(
        x.shape[-2], 0, x.shape[-1]
    )
    return jnp.sin(x[..., rows, columns]).mean(-1)


def _table():
    """A new one each time. JAX takes an array that it has traced under `enable_x64` for float64."""
    return np.float64([-2, -0.7, 0.1, 0.4, 1.5])


UNARY = [
    jnp.sin,
    jnp.tanh,
    jax.nn.softplus,
    jax.nn.gelu,
    steeper,
    jax.jit(lambda x: jnp.exp(-(x**2))),
    lambda x: jnp.sqrt(x * x + 1),
    lambda x: x * lax.stop_gradient(jnp.cos(x)),
    lambda x: jnp.where(x > 0.1, x, 0.3 * x),
    lambda x: jnp.interp(x, _table(), jnp.cos(_table() * x.mean())),
    lambda x: x * jnp.searchsorted(_table(), x.round(6) + 1e-7) / 3,
    lambda x: jnp.sin(_table() + x.max())[_bins(x)],
    lambda x: jnp.polyval(jnp.asarray(_table()), jnp.tanh(x), unroll=1),
    lambda x: x * jnp.zeros(5).at[_bins(x)].max(x).std(),
    lambda x: x - jnp.histogram(x.round(6) + 1e-7, _table())[0].max() / x.size,
    lambda x: x + jnp.bincount(_bins(x).ravel(), x.ravel(), length=4).std() / x.size,
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.logaddexp, lambda a, b: a / (1 + b * b)]
REDUCTIONS = [
    jnp.sum,
    jnp.sum,
    jnp.mean,
    jnp.max,
    jnp.min,
    jnp.var,
    jax.nn.logsumexp,
    lambda x, axis: jnp.prod(1 + jnp.tanh(x) / 9, axis),
    lambda x, axis: jnp.argmax(x.round(6), axis).astype(x.dtype) / 9,
    lambda x, axis: jnp.argmin(x.round(6), axis).astype(x.dtype) / 9,
    lambda x, axis: (x > 1).any(axis).astype(x.dtype),
    lambda x, axis: (x < 1).all(axis).astype(x.dtype),
    lambda x, axis: (x > 0.2).sum(axis).astype(x.dtype) / 9,
    lambda x, axis: lax.index_in_dim(x, -1, axis, keepdims=False),
    lambda x, axis: lax.top_k(jnp.moveaxis(x, axis, -1), 1)[0][..., 0],
    lambda x, axis: sum(lax.top_k(x.round(6), min(3, x.shape[axis]), axis=axis)).mean(axis) / 9,
    lambda x, axis: (jax.nn.softmax(x, axis) * jnp.cos(x)).sum(axis),
    lambda x, axis: jnp.moveaxis(jax.nn.softmax(x, axis), axis, -1) @ np.sin(range(x.shape[axis])),
    lambda x, axis: _picked(x, axis, "fill"),
    lambda x, axis: _picked(jax.nn.log_softmax(x, axis), axis, "clip"),
    lambda x, axis: lax.approx_min_k(x, min(2, x.shape[axis]), axis)[0].mean(axis),
    lambda x, axis: lax.approx_max_k(x, 1, axis)[0].squeeze(axis),
    _sorted_end,
    _histogram,
    lambda x, axis: jax.ops.segment_sum(
        jnp.moveaxis(x, axis, 0), np.arange(x.shape[axis]) % 4, 3
    ).max(0),
    lambda x, axis: _iterated(x, axis, _scan),
    lambda x, axis: _iterated(x, axis, lambda step, v: _scan(lambda v: _scan(step, v, 5), v, 2)),
    lambda x, axis: _iterated(lax.stop_gradient(x), axis, _while),
    _solved,
    lambda x, axis: abs(jnp.diff(x, axis=axis) + 0.1).sum(axis),
]
ALONG_AN_AXIS = [
    jax.nn.softmax,
    jnp.cumsum,
    jnp.sort,
    jnp.flip,
    lambda x, axis: jnp.roll(x, 1, axis),
    lambda x, axis: x - x.max(axis, keepdims=True),
    lambda x, axis: jnp.where(x <= x.min(axis, keepdims=True), 1, x),
    lambda x, axis: x * lax.broadcasted_iota(x.dtype, x.shape, axis) / 9,
    lambda x, axis: jnp.stack([x, -x], axis).max(axis),
    _leading(lambda x: x.at[np.array([-1, 0, 40])].add(1)),
    _leading(
        lambda x: jnp.cos(x[:, None] - x[np.add.outer(range(len(x)), [3, 5]) % len(x)]).sum(1)
    ),
    lambda x, axis: _windows(x, axis).var(-1),
    lambda x, axis: _windows(x, axis).max(-1),
    lambda x, axis: jnp.sin(x.reshape(x.shape[::-1])).reshape(x.shape),
    lambda x, axis: jnp.pad(
        lax.slice_in_dim(x, 1, None, axis=axis), [(0, int(i == axis)) for i in range(x.ndim)]
    ),
]


def _recurrent(x):
    def step(carry, row):
        count, state = carry
        return (count + 1, state := 0.5 * jnp.tanh(state) + row / (count + 1)), state

    return lax.scan(step, (0, jnp.zeros_like(x[0])), x, reverse=bool(x.size % 2))[1]


def _mixing(x):
    """Its steps mix the elements along the last axis, and count along the first."""

    def step(state, row):
        ramp = lax.broadcasted_iota(x.dtype, row.shape, 0) / 9 if row.ndim > 1 else 0
        return (
            new := jnp.sin(row + ramp) + jnp.mean(state, -1 if row.ndim else None)[..., None]
        ), new

    return lax.scan(step, x[0], x)[1] if x.ndim > 1 else x


def _halved(x):
    """Each column takes its own number of steps."""

    def own(column):
        return lax.while_loop(lambda y: abs(y).max().round(6) > 0.7, lambda y: y / 2, column)

    return x + jax.vmap(own, 1, 1)(lax.stop_gradient(x).reshape(len(x), -1)).reshape(x.shape)


def _convolved(x):
    rows = jnp.moveaxis(x, 0, -1)
    kernel = jnp.sin(_table()[:3] + x.mean()).reshape(1, 1, 3)
    mixed = lax.conv(rows.reshape(-1, 1, len(x)), kernel, (1,), "SAME")
    return jnp.moveaxis(mixed.reshape(rows.shape), -1, 0)


def _pooled(x, start, join):
    return lax.reduce_window(x, start, join, (3, *[1] * (x.ndim - 1)), [1] * x.ndim, "SAME")


def _by_a_matrix(fn):
    def along(x):
        rows = jnp.tanh(jnp.moveaxis(x, 0, -1))
        matrix = rows[..., None] * rows[..., None, :] / len(x) + jnp.diag(jnp.arange(len(x)) + 2.0)
        return jnp.moveaxis(fn(matrix, rows), -1, 0)

    return along


def _noise(draw):
    return lambda x: x * draw(jax.random.key(x.size), shape=x.shape)


ON_SLICES = [
    _recurrent,
    _recurrent,
    _mixing,
    _halved,
    _convolved,
    lambda x: lax.fori_loop(0, 900, lambda _, y: y + (jnp.sin(x) - y) / 900, x),
    lambda x: lax.associative_scan(jnp.add, x) / 3,
    lambda x: _pooled(x, -np.inf, lax.max),
    lambda x: _pooled(x, 0.0, lax.add) / 3,
    lambda x: jnp.where(x == _pooled(x, np.inf, lax.min), 1, x),
    _by_a_matrix(lambda a, _: jnp.linalg.cholesky(a).sum(-1)),
    _by_a_matrix(lambda a, b: jnp.linalg.solve(a, b[..., None])[..., 0]),
    _by_a_matrix(lambda a, _: jnp.sin(jnp.linalg.eigvalsh(a))),
    _by_a_matrix(lambda a, b: b * jnp.linalg.slogdet(a)[1][..., None] / 9),
    _noise(jax.random.normal),
    _noise(jax.random.bernoulli),
    lambda x: jnp.tile(x, (2, *[1] * (x.ndim - 1)))[1 : len(x) + 1],
]
"""Each works along the first axis."""


def _aligned(x, axes, wanted):
    x = x.transpose([axes.index(a) for a in wanted if a in axes])
    return jnp.expand_dims(x, [i for i, a in enumerate(wanted) if a not in axes])


def program(seed, rounding=lambda x: x, on_slices=False):
    """`rounding` is applied wherever two arrays are combined. It may draw from `ON_SLICES` too."""

    def fn(*args):
        rng = random.Random(seed)
        pool = list(zip(args, INPUTS, strict=True))[: rng.choice([6, 6, 7])]

        def combined(a, b):
            axes = "".join(dict.fromkeys(a[1] + b[1]))
            axes = "".join(rng.sample(axes, len(axes))) if rng.random() < 0.3 else axes
            return rounding(rng.choice(BINARY)(_aligned(*a, axes), _aligned(*b, axes))), axes

        def reduced(x, axes):
            axis = rng.randrange(len(axes))
            if axis and rng.random() < 0.2:  # two axes, as one
                x = lax.collapse(x, axis - 1, axis + 1)
                return rng.choice(REDUCTIONS)(x, axis - 1), axes[: axis - 1] + axes[axis + 1 :]
            return rng.choice(REDUCTIONS)(x, axis), axes[:axis] + axes[axis + 1 :]

        pool.append(combined(pool[0], pool[rng.choice([1, 3, 4])]))
        for _ in range(rng.randint(2, 9)):
            (x, axes), other = rng.choice(pool[-3:]), rng.choice(pool)
            kinds = ["unary", "binary", "binary", "reduce", "along", "dot", "mask"]
            match rng.choice(kinds + ["slices"] * 5 * on_slices):
                case "slices" if axes:
                    new = _leading(rng.choice(ON_SLICES))(x, rng.randrange(len(axes))), axes
                case "binary":
                    new = combined((x, axes), other)
                case "reduce" if axes:
                    new = reduced(x, axes)
                case "along" if axes:
                    new = rng.choice(ALONG_AN_AXIS)(x, rng.randrange(len(axes))), axes
                case "dot":
                    kept = [
                        a
                        for a in dict.fromkeys(axes + other[1])
                        if a not in axes or a not in other[1] or rng.random() < 0.3
                    ]
                    new = (
                        jnp.einsum(f"{axes},{other[1]}->{''.join(kept)}", x, other[0]) / 3,
                        "".join(kept),
                    )
                case "mask" if len(axes) > 1 and x.shape[-1] == x.shape[-2]:
                    new = x + jnp.sin(x.mT) * 2, axes
                    new = rng.choice([new, (jnp.diagonal(x, 0, -2, -1), axes[:-1])])
                case "mask" if len(axes) > 1:
                    i = jnp.arange(min(x.shape[-2:]))
                    new = rng.choice(
                        [
                            (x + jnp.tril(x), axes),
                            (x.at[..., i, i].set(0.5), axes),
                            (_over_a_triangle(x), axes[:-2]),
                        ]
                    )
                case _:
                    new = rng.choice(UNARY)(x), axes
            pool.append(new)
        results = [pool[-1], *rng.sample(pool[-4:], 2)]
        for i, result in enumerate(results):
            for _ in range(max(len(result[1]) - rng.choice([0, 1, 1, 1, 2]), 0)):
                results[i] = reduced(*results[i]) if results[i][1] else results[i]
        return [x for x, _ in results]

    return fn


def loss_of(fn):
    return lambda *args: sum(jnp.sin(x).sum() for x in fn(*args))
