"""A value that meets its own maximum, or another of its elements, cancels exactly under `fast`.

The oracle is stock JAX, one operation at a time. Under `jit` it can fuse a product with the shift.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import logsumexp
from jax.sharding import PartitionSpec as P
from numpy.linalg import norm

import broadax as bx
from tests.oracles import AUTO, BF16, error, normal, scratch, wide
from tests.tiling import scaled
from tests.tiling.cases import distances, points

pytestmark = pytest.mark.optimised

X, Y = normal((1000, 3), seed=1), normal((1200, 3), seed=2)


def one_at_a_time(fn, *args):
    with jax.disable_jit():
        return fn(*args)


def both_ways(loss, max_bytes=None):
    fast = partial(bx.fast, max_bytes=max_bytes)
    return jax.jit(fast(jax.grad(loss))), jax.jit(jax.grad(fast(loss)))


def test_a_density_with_an_outlier(logged):
    def fn(x, y):
        return logsumexp(-distances(x, y) / 0.02, 1).mean()

    x = X.at[0].set(jnp.float32([11000, 9000, 12300]))
    assert error(jax.jit(bx.fast(fn))(x, Y), one_at_a_time(fn, x, Y)) < 1e-5
    assert logged("tiled")


def features(x, count):
    return jnp.tile(x, count)[:, :count] * np.linspace(1, 2, count, dtype=np.float32)


ELEMENTS = {
    "min": lambda d: d.min(),
    "of each column": lambda d: d.min(0),
    "through a negation": lambda d: -(-d).max(1, keepdims=True),
    "sort": lambda d: jnp.sort(d, 1)[:, :1],
    "top_k": lambda d: -lax.top_k(-d, 2)[0][:, :1],
    "cummin": lambda d: lax.cummin(d, 1),
    "argmin": lambda d: jnp.take_along_axis(d, d.argmin(1, keepdims=True), 1),
}
COSTS = {
    "distances": lambda x, y: distances(x, y) * 0.3,
    "coordinates first": lambda x, y: ((x.T[:, :, None] - y.T[:, None]) ** 2).sum(0) / 0.7,
    "roots": lambda x, y: jnp.sqrt(distances(x, y)) * 0.3 + x[:, :1],
    "a long sum": lambda x, y: distances(features(x, 21), features(y, 21)) * 0.3,
    "a matmul": lambda x, y: features(x, 100) @ features(y, 100).T * 0.3,
}


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("element", ELEMENTS)
def test_nothing_is_less_than_the_least(element, cost, logged):
    def fn(x, y):
        d = COSTS[cost](x, y)
        gap = d - ELEMENTS[element](d)
        return jnp.sqrt(gap).mean(), (gap == 0).sum()

    args = X[:301], Y[:400]
    (mean, zeros), expected = bx.fast(fn, max_bytes=2**16)(*args), one_at_a_time(fn, *args)
    assert error(mean, expected[0]) < 1e-5
    assert zeros == expected[1]
    assert logged("tiled")


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1e-6, 1e-9])
@pytest.mark.parametrize("cost", COSTS)
def test_a_cold_softmax_over_both_axes(cost, temperature, logged):
    def loss(x, y):
        d = -COSTS[cost](x, y + 5) / temperature
        return logsumexp(d, 0).mean() + logsumexp(d, 1).mean()

    expected = one_at_a_time(jax.grad(loss), X, Y)
    for gradient in both_ways(loss, 2**20):
        assert error(gradient(X, Y), expected) < 1e-5
    assert logged("tiled")


@jax.custom_jvp
def own_logsumexp(d):
    """As NumPyro has one."""
    return logsumexp(d, 0)


own_logsumexp.defjvps(lambda tangent, result, d: (jnp.exp(d - result) * tangent).sum(0))


@pytest.mark.slow
@pytest.mark.parametrize("cost", COSTS)
def test_a_maximum_inside_a_custom_derivative(cost, logged):
    def loss(x, y):
        return own_logsumexp(-COSTS[cost](x, y + 5) / 1e-9).mean()

    args = X[:301], Y[:400]
    expected = one_at_a_time(jax.grad(loss), *args)
    for gradient in both_ways(loss, 2**16):
        assert error(gradient(*args), expected) < 1e-5
    assert logged("tiled")


@pytest.mark.parametrize("seed", [142, *range(12)])
@pytest.mark.slow
def test_random_programs_on_badly_scaled_data(seed, logged):
    """Such a program can be ill-conditioned, so float64 shows how much stock JAX loses too."""
    loss, args = scaled.program(seed), scaled.arguments(seed)
    both = partial(jax.value_and_grad, argnums=(0, 1))
    fast = partial(bx.fast, max_bytes=[2**11, 2**13, 2**15][seed % 3])
    stock = jax.tree.leaves(one_at_a_time(both(loss), *args))
    with jax.enable_x64():
        exact = jax.tree.leaves(one_at_a_time(both(loss), *map(wide, args)))
    results = [jax.jit(fn)(*args) for fn in (fast(both(loss)), both(fast(loss)))]
    assert logged("tiled")
    assert not [message for message in logged("not tiled") if "has no axis" in message]
    for result in results:
        for got, theirs, true in zip(jax.tree.leaves(result), stock, exact, strict=True):
            got, theirs, true = wide(got), wide(theirs), wide(true)
            assert norm(got - theirs) <= 10 * norm(theirs - true) + 1e-4 * (1 + norm(true))


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("axis", [0, 1])
def test_narrow_weights_add_up_to_one(dtype, axis, logged):
    def loss(shifts, x, y):
        return logsumexp((shifts - distances(x, y)) * 300.3, axis).astype(jnp.float32).sum() / 300.3

    args = jnp.zeros(400, dtype), X[:301].astype(dtype), Y[:400].astype(dtype)
    for gradient in both_ways(loss, 2**16):
        assert wide(gradient(*args)).sum() == pytest.approx([400, 301][axis], rel=0.02)
    assert logged("tiled")


@pytest.mark.parametrize("cost", ["distances", "coordinates first"])
def test_a_minimum_that_passes_through_control_flow(cost, logged):
    def fn(x, y):
        d = COSTS[cost](x, y)
        least = d.min(0)
        return (d - lax.cond(least[0] > 0, lambda: least, lambda: least - 1) == 0).sum(0)

    np.testing.assert_array_equal(bx.fast(fn, max_bytes=2**20)(X, Y), one_at_a_time(fn, X, Y))
    assert logged("tiled")


def test_a_maximum_that_passes_through_a_collective(logged):
    def local(x, y):
        d = -distances(x, y) / 1e-9
        return lax.psum(jnp.exp(d - lax.pmax(d.max(0), "a")).sum(0), "a")

    fn = jax.shard_map(local, mesh=AUTO, in_specs=(P("a"), P()), out_specs=P())
    np.testing.assert_array_equal(jax.jit(bx.fast(fn))(X, Y), 1)
    assert logged("tiled")


def test_a_maximum_that_a_custom_derivative_keeps(logged):
    @jax.custom_vjp
    def total(x, y):
        return logsumexp(-distances(x, y) / 1e-9, 0)

    def back(kept, g):
        x, y, result = kept
        return (jnp.exp(-distances(x, y) / 1e-9 - result) @ g)[:, None] * jnp.ones(3), None

    total.defvjp(lambda x, y: ((result := total(x, y)), (x, y, result)), back)
    for gradient in both_ways(lambda x, y: total(x, y + 5).sum()):
        assert wide(gradient(X, Y))[:, 0].sum() == pytest.approx(len(Y))
    assert logged("tiled")


@pytest.mark.slow
@pytest.mark.parametrize("cost", COSTS)
def test_ties_cost_no_memory(cost):
    def loss(x, y):
        d = COSTS[cost](x, y)
        return logsumexp(d, 0).sum() + (jax.nn.softmax(d, 1) * jnp.cumsum(d, 0)).sum()

    for gradient in both_ways(loss):
        assert scratch(gradient, points(20_000), points(21_000)) < 2**27
