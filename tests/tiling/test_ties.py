"""A value that meets its own maximum, or another of its elements, cancels exactly under `fast`.

The oracle is stock JAX, one operation at a time. Under `jit` it can fuse a product with the shift.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import logsumexp, softmax
from jax.sharding import PartitionSpec as P
from numpy.linalg import norm

import broadax as bx
from tests.oracles import AUTO, BF16, EXPLICIT, error, normal, put, scratch, wide
from tests.tiling import scaled
from tests.tiling.cases import assert_same, distances, points
from tests.tiling.rounding import LOOPS, jittered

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


@pytest.mark.parametrize("seed", [142, 210, *range(12)])
@pytest.mark.parametrize(("loops", "jitters"), [("cpu", False), ("cpu", True), ("gpu", True)])
@pytest.mark.slow
def test_random_programs_on_badly_scaled_data(seed, loops, jitters, logged):
    """Such a program can be ill-conditioned, so float64 shows how much stock JAX loses too."""
    loss, args = scaled.program(seed), scaled.arguments(seed)
    both = partial(jax.value_and_grad, argnums=(0, 1))
    fast = partial(bx.fast, max_bytes=[2**11, 2**13, 2**15][seed % 3])
    stock = jax.tree.leaves(one_at_a_time(both(loss), *args))
    with jax.enable_x64():
        exact = jax.tree.leaves(one_at_a_time(both(loss), *map(wide, args)))
    loss = scaled.program(seed, jittered) if jitters else loss
    results = [LOOPS[loops](fn)(*args) for fn in (fast(both(loss)), both(fast(loss)))]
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


def on_a_grid(count, seed):
    """Their products are exact. Many are equal, and no others are near enough to be rounded so."""
    x = (4 * normal((count, 12), seed=seed)).round() / 4
    return x.at[count // 2 :].set(x[: count - count // 2])


GRID = on_a_grid(152, 1), on_a_grid(172, 2)
COLD = 2.0**30


@jax.custom_vjp
def top(s):
    return s.max(1)


top.defvjp(
    lambda s: (s.max(1), (s, s.max(1))), lambda r, g: (g[:, None] * (r[0] == r[1][:, None]),)
)


def matching(s, element):
    return ((s == element) * s).sum(1)


def next_largest(s):
    def step(largest, _):
        return (jnp.where(s < largest[:, None], s, -jnp.inf).max(1),) * 2

    return lax.scan(step, s.max(1), length=2)[1]


def bins_of(s):
    return (jnp.arange(len(s))[:, None] * 3 + jnp.arange(s.shape[1])) % 7


def passed(x):
    return lax.cond(x.sum() > -9e9, lambda: x, lambda: x + 1)


TILED = {
    "Chamfer": lambda s: s.min(0).sum() + s.min(1).sum(),
    "the largest of all": jnp.max,
    "cold on both sides": lambda s: sum(logsumexp(s * COLD, i).sum() for i in (0, 1)) / COLD,
    "a function of the loss": lambda s: jnp.sin(sum(s.max(i).mean() for i in (0, 1))),
    "cold weights": lambda s: lax.stop_gradient(softmax(s * COLD, 0)).sum(1) * s.mean(1),
    "a gap": lambda s: jnp.sqrt(lax.stop_gradient(s - s.min(0))).sum(1) * s.mean(),
    "negated": lambda s: matching(s, -(-s).max(0)),
    "sorted": lambda s: matching(s, jnp.sort(s, 0)[3]),
    "top_k": lambda s: ((s >= lax.top_k(s, 3)[0][:, -1:]) * s).sum(0),
    "indexed": lambda s: matching(s, s[0]),
    "by a one-hot product": lambda s: matching(
        s, (s * jax.nn.one_hot(np.arange(172) % 9, 152, axis=0)).sum(0)
    ),
    "the largest in each bin": lambda s: jnp.zeros(7).at[bins_of(s)].max(s),
    "selected": lambda s: matching(s, jnp.where(bins_of(s) > 3, s.max(0), s.min(0))),
    "residuals": top,
    "into a branch": lambda s: lax.cond(s.mean() < 99, matching, jnp.dot, s, s.max(0)),
    "through a branch": lambda s: matching(s, -passed((-s / 2).max(0)) * 2),
    "into a checkpoint": lambda s: jax.checkpoint(matching)(s, s.max(0)),
    "carried": lambda s: lax.scan(lambda m, _: (m, matching(s, m)), s.max(0), length=2)[1],
}
MAY_BE_STORED = {
    "the next largest": next_largest,
    "looked up": lambda s: matching(s, s.max(1)[bins_of(s)]),
    "along the other axis": lambda s: matching(s[:, :152], s[:, :152].max(1)),
    "sorted through a branch": lambda s: matching(s, passed(jnp.sort(s, 0)[3])),
    "sorted both ways": lambda s: (
        matching(s, jnp.sort(s, 0)[3]) * (s < jnp.sort(s, 1)[:, 9:10]).T[0]
    ),
    "two elements": lambda s: s.max(1) * (s.max(1) == s[np.arange(len(s)), s.argmax(1)]),
    "out of a branch": lambda s: matching(
        s, lax.cond(s[0, 0] < 99, lambda: s.max(0), lambda: s[1])
    ),
    "residuals in a loop": lambda s: lax.scan(lambda t, _: (t + top(s), None), s[:, 0], length=2)[
        0
    ],
}


def with_jitter(fn, run, max_bytes, args=GRID):
    """Checks its value and gradients, on either side of `fast`."""

    def loss(rounding, x, y):
        return fn(rounding(x @ y.T)).sum()

    both, fast = partial(jax.value_and_grad, argnums=(0, 1)), partial(bx.fast, max_bytes=max_bytes)
    expected, ours = one_at_a_time(both(partial(loss, jnp.array)), *GRID), partial(loss, jittered)
    for step in fast(both(ours)), both(fast(ours)):
        assert_same(run(step)(*args), expected)


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("max_bytes", [2**15, 2**11])
@pytest.mark.parametrize("name", [*TILED, *MAY_BE_STORED])
def test_each_place_may_round_in_its_own_way(name, max_bytes, loops, logged):
    with_jitter((TILED | MAY_BE_STORED)[name], LOOPS[loops], max_bytes)
    assert name in MAY_BE_STORED or not [x for x in logged("not tiled") if "[152, 172]" in x]


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("name", ["Chamfer", "cold on both sides", "the largest of all"])
def test_each_place_on_a_mesh_may_round_in_its_own_way(name, mesh, logged):
    args = put(GRID[0], mesh, "a"), put(GRID[1], mesh, "b")
    if mesh is EXPLICIT:  # where JAX cannot tell how the gradient of a split operand is to lie
        args = put(GRID[0], mesh), args[1]
    with_jitter(TILED[name], jax.jit, 2**13, args)
    assert logged("tiled")


def test_a_head_whose_maximum_goes_through_a_collective_is_still_tiled(logged):
    def local(x, y):
        s = jittered(x @ y.T) * COLD
        return lax.psum(jnp.exp(s - lax.pmax(s.max(1, keepdims=True), "a")).sum(1), "a")

    fn = jax.shard_map(local, mesh=AUTO, in_specs=(P(), P("a")), out_specs=P())
    exact = wide(GRID[0]) @ wide(GRID[1]).T
    count = (exact[:, :86] == exact[:, :86].max(1, keepdims=True)).sum(1)
    got = jax.jit(bx.fast(fn, max_bytes=2**13))(GRID[0], GRID[1].at[86:].set(0))
    np.testing.assert_array_equal(got, count)
    assert not [x for x in logged("not tiled") if "[152, 86]" in x]


def test_a_backward_rule_that_computes_the_array_itself():
    @jax.custom_vjp
    def largest(x, y):
        return jittered(x @ y.T).max(0)

    def forward(x, y):
        result = jittered(x @ y.T).max(0)
        return result, (x, y, result)

    def back(kept, g):
        x, y, result = kept
        return ((jittered(x @ y.T) == result) @ g)[:, None] * jnp.ones(12), None

    largest.defvjp(forward, back)
    for gradient in both_ways(lambda x, y: largest(x, y).sum(), 2**13):
        assert wide(gradient(*GRID))[:, 0].sum() >= 2 * len(GRID[1])


@pytest.mark.parametrize("loops", LOOPS)
def test_near_ties_share_a_whole_gradient(loops):
    """Here one bit does decide which elements are equal, and so how many there are."""

    def loss(shifts, x, y):
        d = jittered(1 + 2.0**-23 * jnp.round(x @ y.T / 9) + shifts)
        return d.min(0).sum() + 0 * d.min(1).sum()

    fast = partial(bx.fast, max_bytes=2**13)
    for gradient in fast(jax.grad(loss)), jax.grad(fast(loss)):
        np.testing.assert_allclose(LOOPS[loops](gradient)(jnp.zeros(172), *GRID), 1, 1e-5)


def test_a_scatter_is_never_run_twice_for_a_tie_on_a_gpu(logged):
    def loss(x, y):
        totals = jax.ops.segment_sum(x @ y.T, np.arange(len(x)) // 2, len(x) // 2)
        return totals.max(0).sum() + totals.max(1).sum()

    gradient = jax.grad(loss, (0, 1))
    assert_same(LOOPS["gpu"](bx.fast(gradient, max_bytes=2**13))(*GRID), gradient(*GRID))
    assert [x for x in logged("not tiled") if "no fixed order" in x]


def test_a_stored_array_has_its_reason():
    plan = bx.plan(bx.fast(lambda x, y: next_largest(x @ y.T), max_bytes=2**13), *GRID)
    assert plan.arrays[0].reason.startswith("meets one of its own elements after control flow")


def test_an_online_softmax_by_hand_is_still_tiled(logged):
    """Its carry holds the maximum of other chunks, which is no element of this one."""

    def fn(x, y):
        def step(carry, chunk):
            peak = jnp.maximum(carry[0], (s := x @ chunk.T).max(1))
            return (
                peak,
                carry[1] * jnp.exp(carry[0] - peak) + jnp.exp(s - peak[:, None]).sum(1),
            ), 0

        return lax.scan(step, (x[:, 0] - 99, x[:, 0] * 0), y.reshape(2, 86, 12))[0]

    assert_same(bx.fast(fn, max_bytes=2**13)(*GRID), fn(*GRID))
    assert logged("tiled")
    assert not [x for x in logged("not tiled") if "[152, 86]" in x]
