"""What counts is all that is alive together, and that is never more than in stock JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.nn import logsumexp

import broadax as bx
from tests.oracles import scratch
from tests.tiling import larger
from tests.tiling.cases import X, Y, assert_as_stock, distances, kernel, points

GIB = 2**30


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["hessian", "unrolled", "concatenated"])
@pytest.mark.slow
def test_a_larger_random_program_takes_no_more_than_in_stock_jax(kind, seed):
    bound, args = 2**17, [jax.ShapeDtypeStruct(x, jnp.float32) for x in larger.shapes(seed)]
    ours = larger.under_fast(kind, seed, partial(bx.fast, max_bytes=bound))
    assert scratch(ours, *args) <= scratch(larger.as_stock(kind, seed), *args) + 8 * bound


HESSIANS = {
    "of a kernel": jax.hessian(lambda x: kernel(x, x).sum()),
    "of products": jax.hessian(lambda x: jnp.sin(x[:, None] * x).sum()),
    "by a tuple": lambda x: jax.hessian(lambda p: kernel(p[0] * p[1], p[0]).sum())((x, x[0])),
}


@pytest.mark.parametrize("name", HESSIANS)
def test_a_whole_hessian(name):
    """Its terms would take 513 GiB."""
    fn, x = HESSIANS[name], points(2483)
    assert scratch(bx.fast(fn), x) <= scratch(fn, x) + 2**26


def sinkhorn(x, y, steps=6):
    cost, g = distances(x, y), jnp.zeros(len(y))
    for _ in range(steps):
        g = -logsumexp(-logsumexp(g - cost, 1)[:, None] - cost, 0)
    return g.sum()


def scaling(x, y):
    k, v = kernel(x, y), jnp.ones(len(y))
    for _ in range(20):
        v = 1 / (k.T @ (1 / (k @ v)))
    return jnp.log(v).sum()


def heads(x, y):
    """Each matmul is too deep to be computed twice for its own sake."""
    x, y = jnp.tile(x, 100), jnp.tile(y, 100)
    return sum(jnp.tanh((i + 1) * x @ y.T).max(1).sum() ** 2 for i in range(6))


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("fn", [heads, sinkhorn, scaling])
def test_many_arrays_under_the_bound_are_tiled_if_they_are_alive_together(fn, outside):
    args = points(8400), points(8400)
    assert scratch(jax.grad(fn, (0, 1)), *args) > GIB
    ours = jax.grad(bx.fast(fn), (0, 1)) if outside else bx.fast(jax.grad(fn, (0, 1)))
    assert scratch(ours, *args) < GIB


def test_they_are_left_alone_if_together_they_take_little(logged):
    scratch(bx.fast(jax.grad(heads, (0, 1))), points(4200), points(4200))
    assert not logged("tiled")


def on_pairs(x, y):
    rows = jnp.concatenate(
        [jnp.repeat(x[:, None], len(y), 1), jnp.tile(y[None], (len(x), 1, 1))], -1
    )
    hidden = jax.nn.relu(jnp.tile(rows, 4) @ jnp.resize(y, (24, 24)))
    return (hidden @ jnp.resize(x, (24, 1))).max(1).sum()


def test_a_network_on_concatenated_pairs_is_tiled_whole():
    assert_as_stock(on_pairs, X, Y)
    assert scratch(bx.fast(jax.grad(on_pairs, (0, 1))), points(4000), points(4000)) < 2**27


def test_an_axis_of_over_two_to_the_31():
    x, y = (jax.ShapeDtypeStruct((n,), jnp.float32) for n in (3 * 10**9, 100))
    assert scratch(bx.fast(lambda x, y: jnp.sin(x[:, None] * y).sum(0)), x, y) < 2**26
