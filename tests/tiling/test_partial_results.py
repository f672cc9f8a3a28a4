"""A tile's share of a result overflows, underflows and means no more than the whole does."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax

import broadax as bx
from benchmarks.prices import forced
from tests.oracles import AUTO, normal, put, wide
from tests.tiling.cases import assert_same, distances
from tests.tiling.rounding import LOOPS

MASKS = -np.inf, float(np.finfo(np.float32).min), -1e9
KEPT = [lambda j: j < 100, lambda j: j >= 900, lambda j: j % 400 < 30, lambda j: j >= 0]
SIZES = 1e-35, 1e-33, 1e-30, 1, 1e30, 1e37


def unnormalised(s):
    return jnp.exp(s - s.max(1, keepdims=True))


def finite(s):
    return jnp.maximum(s, MASKS[1])


WEIGHTED = {
    "a mean": lambda s, v: (softmax(s) * v[:, 0]).sum(1),
    "means by a matmul": lambda s, v: softmax(s) @ v,
    "divided last": lambda s, v: ((e := unnormalised(s)) @ v) / e.sum(1, keepdims=True),
    "not divided": lambda s, v: unnormalised(30 * s) @ v,
    "of the scores": lambda s, v: ((e := unnormalised(s)) * finite(s)).sum(1) / e.sum(1),
    "an entropy": lambda s, v: logsumexp(s, 1) - (softmax(s) * finite(s)).sum(1),
    "of two factors": lambda s, v: (softmax(s) * finite(s) * finite(s)).sum(1),
    "logsumexp": lambda s, v: logsumexp(s, 1, b=v[:, 0] / 999),
    "extremes": lambda s, v: lax.top_k(s, 3)[0] * v[s.argmax(1), :1] / 99,
}


def case(seed, name):
    """Scores of which whole tiles are masked, and values whose columns have their own sizes."""
    rng, draws = random.Random(f"{seed} {name}"), np.random.default_rng(seed)
    mask, kept, width = rng.choice(MASKS), rng.choice(KEPT), rng.choice([3, 8])
    q, k = (np.float32(draws.normal(size=(n, width))) for n in (68, 1012))
    v = np.float32(draws.uniform(1, 2, (len(k), 2)) * rng.choices(SIZES, k=2))

    def fn(q, k, v):
        s = -distances(q, k) if width == 3 else q @ k.T
        return WEIGHTED[name](jnp.where(kept(jnp.arange(len(k))), s, mask), v)

    return fn, (q, k, v)


def assert_as_safe(got, fn, args):
    """Wherever stock JAX is finite, each row is about as near to float64's as stock JAX's is."""
    with jax.disable_jit():
        stock = fn(*args)
        with jax.enable_x64():
            exact = fn(*map(wide, args))
    for ours, theirs, true in zip(*map(jax.tree.leaves, (got, stock, exact)), strict=True):
        ours, theirs, true = (wide(x).reshape(len(x), -1) for x in (ours, theirs, true))
        counts = np.isfinite(theirs)
        ours, theirs, true = (np.where(counts, x, 0) for x in (ours, theirs, true))
        # The columns of a mean have their own sizes. Those of a gradient may cancel.
        rows = abs(true) if ours.shape[1] <= 2 else abs(true).max(1, keepdims=True)
        lost = abs(theirs - true) / np.where(rows, rows, 1)
        allowed = (4 * np.quantile(lost, 0.9, 0) + 4 * lost + 1e-3) * rows + 1e-37
        assert (abs(ours - true) <= allowed).all()


def on_a_mesh(fn):
    return lambda q, k, v: jax.jit(fn)(q, put(k, AUTO, ("a", "b")), put(v, AUTO, ("a", "b")))


def in_sweeps(fn):
    def call(*args):
        with forced("sweep"):
            return jax.jit(fn)(*args)

    return call


WAYS = LOOPS | {"mesh": on_a_mesh, "sweeps": in_sweeps}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", WEIGHTED)
def test_random_masks_and_sizes(name, seed, way, logged):
    fn, args = case(seed, name)

    def both(q, k, v):
        values, pull = jax.vjp(lambda q: fn(q, k, v), q)
        return values, pull(jnp.full_like(values, 1 / 64))

    for each in fn, both:
        assert_as_safe(WAYS[way](bx.fast(each, max_bytes=2000))(*args), each, args)
    assert logged("tiled")


@pytest.mark.parametrize("way", ["cpu", "gpu", "sweeps"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("pair", [(8, 0.125), (2.0**100, -(2.0**-100)), (2.0**-60, 2.0**60)])
def test_a_product_that_overflows_in_another_order(pair, axis, way):
    def fn(a, b):
        return (a[:, None] * b if axis else a * b[:, None]).prod(axis)

    a, b = jnp.ones(67).at[0].set(0), np.tile(np.float32(pair), 2002)
    np.testing.assert_array_equal(WAYS[way](bx.fast(fn, max_bytes=2**13))(a, b), a)


def test_a_product_that_does_overflow_or_underflow():
    factors = jnp.float32([2, -2, 0.5, 1, 0, np.inf, np.nan])
    fn = bx.fast(lambda a, b: (a[:, None] * b).prod(1), max_bytes=2**10)
    np.testing.assert_array_equal(
        fn(factors, jnp.ones(3001)), [np.inf, -np.inf, 0, 1, *factors[4:]]
    )


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("max_bytes", [500, 2**14])
def test_a_scatter_multiplies_in_its_own_order(max_bytes, flat, logged):
    def fn(a, b):
        v = (a[:, None] * b).ravel() if flat else a[:, None] * b
        return jnp.float32([0, 2.0**-120, 1]).at[(v > 9) * 2].multiply(v), jnp.zeros(2).at[
            (v > 1) * 1
        ].multiply(v)

    a, b = jnp.ones(67), np.tile(np.float32([8, 0.125]), 100)
    jax.tree.map(np.testing.assert_array_equal, bx.fast(fn, max_bytes=max_bytes)(a, b), fn(a, b))
    assert logged("tiled")


def test_a_sweep_of_alternating_signs_does_not_overflow():
    a, b = (
        jnp.tile(jnp.float32([1, 2.0**-125]), 40),
        np.tile(np.float32([2.0**122, -(2.0**122)]), 40_000),
    )
    b[-1] = 0
    fn = bx.fast(lambda a, b: (a * b[:, None]).sum(0), max_bytes=2**14)
    np.testing.assert_array_equal(in_sweeps(fn)(a, b), a * b[0])


INDICES = np.array([-2000, -1012, -1, 0, 5, 1011, 1012, 2000] * 2)[:12]


@pytest.mark.parametrize("mode", [None, "promise_in_bounds", "clip", "fill", "drop"])
@pytest.mark.parametrize("method", ["get", "set", "add", "max"])
@pytest.mark.parametrize("loops", LOOPS)
def test_indices_out_of_range_along_an_axis_that_is_cut(loops, method, mode, logged):
    def loss(h, w):
        at = log_softmax(h @ w).at[np.arange(12), INDICES]
        if method == "get":
            return jnp.nansum(at.get(mode=mode))
        return jnp.sin(getattr(at, method)(h[:, 0], mode=mode)).sum()

    args, both = (
        (normal((12, 8)), normal((8, 1012), seed=1)),
        partial(jax.value_and_grad, argnums=(0, 1)),
    )
    fast, expected = partial(bx.fast, max_bytes=2000), jax.jit(both(loss))(*args)
    for step in fast(both(loss)), both(fast(loss)):
        assert_same(LOOPS[loops](step)(*args), expected)
    assert [x for x in logged("tiled") if "[12, 1012]" in x and not x.endswith(", 1012]")]
