"""Reductions whose axis is cut, so that the tiles' shares are merged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import logsumexp, softmax

import broadax as bx
from tests.oracles import BF16, error, normal, scratch, wide
from tests.tiling.cases import distances

REDUCTIONS = {
    "logsumexp": lambda s: logsumexp(s, 1),
    "logsumexp of all": logsumexp,
    "with weights": lambda s: logsumexp(s, 1, b=np.linspace(1, 2, s.shape[1], dtype=np.float32)),
    "by hand": lambda s: jnp.exp(s - s.max(1, keepdims=True)).sum(1),
    "a weighted mean": lambda s: softmax(s) @ np.sin(np.arange(s.shape[1] * 5.0)).reshape(-1, 5),
    "an entropy": lambda s: (softmax(s) * jnp.nan_to_num(s, neginf=0, posinf=0)).sum(1),
    "argmax": lambda s: (s.argmax(1), s.argmin(1), s.argmax(), s.T.argmin()),
    "parity": lambda s: [jnp.bitwise_xor.reduce(x, 1) for x in (s > 0, (s > 1) * 5 + (s < 0))],
    "top_k": lambda s: lax.top_k(s, 7),
    "picked": lambda s: s.at[np.array([0, 2, 9, -1]), np.array([1008, 0, 5, 999])].get(mode="fill"),
    "clipped": lambda s: jnp.take_along_axis(s, np.uint8([[0], [255], [7]] * 2), 1, mode="clip"),
    "updated": lambda s: s.at[np.array([0, 5, 6]), np.array([1008, 3, 3])].set(9e9).max(1),
}


def with_odd_scores(q, keys):
    """One row each: masked at first, masked throughout, with an infinity, with a NaN, with ties."""
    s, column = q[:, None] * keys, np.arange(len(keys))
    row = lax.broadcasted_iota(int, s.shape, 0)
    s = jnp.where((row == 0) & (column < 700) | (row == 1), -jnp.inf, s)
    s = jnp.where((row == 2) & (column == 500), jnp.inf, s)
    return jnp.where((row == 3) & (column == 600), jnp.nan, jnp.where(row == 4, s.round(), s))


@pytest.mark.parametrize("scores", [lambda q, keys: q[:, None] * keys * 40, with_odd_scores])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_row_that_takes_many_tiles(name, scores):
    def fn(q, keys):
        return REDUCTIONS[name](scores(q, keys))

    args, fast = (normal(6), normal(1009, seed=1)), bx.fast(fn, max_bytes=2**12)
    (array,) = (x for x in bx.plan(fast, *args).arrays if x.tiled)
    assert array.tile[1] < 1009
    with jax.disable_jit(), jax.debug_nans(False):
        expected = fn(*args)
    for got, wanted in zip(*map(jax.tree.leaves, (fast(*args), expected)), strict=True):
        if name == "logsumexp of all" or scores is not with_odd_scores or got.dtype != np.float32:
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
        else:  # the CPU library of some versions drops a NaN from a maximum
            np.testing.assert_allclose(np.delete(got, 3, 0), np.delete(wanted, 3, 0), 1e-5, 1e-5)
            assert np.isnan(got[3]).any() >= np.isnan(wanted[3]).any()


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_an_online_softmax_loses_nothing_over_many_tiles(dtype):
    def fn(q, keys, values):
        return softmax(q[:, None] * keys) @ values, logsumexp(q[:, None] * keys, 1)

    q, keys = jnp.array([0, 0.5], dtype), jnp.linspace(0, 1, 100_000).astype(dtype)
    mean, total = bx.fast(fn, max_bytes=2**10)(q, keys, jnp.full(len(keys), 3e37, dtype))
    tolerance = 10 * float(jnp.finfo(dtype).eps)
    assert error(mean, np.full(2, 3e37)) < tolerance
    assert error(total, np.log(np.exp(wide(q)[:, None] * wide(keys)).sum(1))) < tolerance


def unit(x):
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)


MANY_KEYS = {
    "logsumexp": lambda q, keys: logsumexp(q @ keys.T, 1),
    "logsumexp of distances": lambda q, keys: logsumexp(-distances(q, keys), 1),
    "its gradient": jax.grad(lambda q, keys: logsumexp(-distances(q, keys), 1).sum(), (0, 1)),
    "top_k of cosines": lambda q, keys: lax.top_k(unit(q) @ unit(keys).T, 10),
    "argmin": lambda q, keys: ((keys**2).sum(1) - 2 * q @ keys.T).argmin(1),
    "attention": lambda q, keys: softmax(q @ keys.T / 3) @ keys,
}


@pytest.mark.parametrize("queries", [8, 1000])
@pytest.mark.parametrize("name", MANY_KEYS)
def test_the_bound_holds_for_ten_million_keys(name, queries):
    args = (jax.ShapeDtypeStruct((n, 8), jnp.float32) for n in (queries, 10**7))
    assert scratch(bx.fast(MANY_KEYS[name], max_bytes=2**20), *args) < 2**23
