"""Every call of a sum gives the sum.

XLA's CPU kernel library has a race before jaxlib 0.12, described in `_compat.py`. A busy machine
hides it, so these tests run after the others, in one process.
"""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import AUTO, BF16, EXPLICIT, exact_sum, normal, pullback, put, wide

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("default_promotion")]

CALLS = 25
SHAPE = 8, 256, 512


def check(fn, args, exact):
    program = jax.jit(fn)
    for _ in range(CALLS):
        got = program(*args)
        tolerance = 1e-4 if got.dtype.itemsize >= 4 else float(jnp.finfo(got.dtype).eps)
        assert np.abs(wide(got) - exact).max() <= tolerance * np.abs(exact).max()


def positive(shape, dtype=jnp.float32, seed=0):
    """No cancellation, and eighths, whose products every dtype holds exactly."""
    return jnp.asarray(np.random.default_rng(seed).integers(1, 16, shape) / 8, dtype)


def draw(seed):
    """A large shape of rank 3 to 5, a shape that is stretched to it, and one it is summed to."""
    rng = np.random.default_rng(seed)
    while True:
        rank = rng.integers(3, 6)
        large = tuple(rng.choice([1, 2, 3, 8, 17, 40, 64, 129, 256, 512], rank).tolist())
        # The race needs leading axes that are both stretched and summed.
        odds = np.linspace(0.85, 0.3, rank)
        source, small = (tuple(np.where(rng.random(rank) < odds, 1, large).tolist()) for _ in "ab")
        if 2e5 < prod(large) < 3e6 and large not in (source, small):
            return large, source, small


# How the operand comes about: each hides another part of the broadcast from XLA's simplifier.
PRODUCERS = {
    "alone": lambda xp, v, full: xp.broadcast_to(v, full.shape),
    "times a full-size array": lambda xp, v, full: v * full,
    "times another broadcast": lambda xp, v, full: xp.broadcast_to(
        v * full[(0,) * (full.ndim - 1)], full.shape
    ),
    "behind a barrier": lambda xp, v, full: (wide if xp is np else lax.optimization_barrier)(
        xp.broadcast_to(v, full.shape)
    ),
}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("producer", PRODUCERS)
def test_random_broadcasts(producer, seed):
    large, source, small = draw(seed)
    produce, dtype = PRODUCERS[producer], BF16 if seed % 3 == 2 else jnp.float32
    args = positive(source, dtype), positive(large, dtype, seed=1)
    exact = exact_sum(produce(np, *map(wide, args)), small)
    check(lambda *args: bx.sum_to_shape(produce(jnp, *args), small), args, exact)


def stretched(v):
    return jnp.broadcast_to(v, SHAPE)


def in_a_scan(v):
    return lax.map(lambda v: bx.sum_to_shape(stretched(v), 512), v[None])[0]


def exported(spec, platforms=None):
    def call(v):
        x = jax.ShapeDtypeStruct(export.symbolic_shape(spec), v.dtype)
        program = export.export(jax.jit(lambda x: bx.sum_to_shape(x, 512)), platforms=platforms)
        return program(x).call(stretched(v))

    return call


# Each sums `stretched(v)` to (512,).
ROUTES = {
    "sum_to_shape": lambda v: bx.sum_to_shape(bx.broadcast_to(v, SHAPE), 512),
    "sum_like": lambda v: bx.sum_like(stretched(v), jnp.zeros(512)),
    "gradient": lambda v: pullback(
        lambda b: bx.broadcast_to(b, SHAPE), jnp.zeros(512), stretched(v)
    ),
    "View.sum": lambda v: bx.view(stretched(v)).sum((0, 1)),
    "View operator": lambda v: pullback(
        lambda b: (bx.view(b) + jnp.ones(SHAPE)).materialize(), jnp.zeros(512), stretched(v)
    ),
    "reshaped": lambda v: bx.sum_to_shape(stretched(v).reshape(-1, 512), 512),
    "in an inner jit": lambda v: jax.jit(lambda x: bx.sum_to_shape(x, 512))(stretched(v)),
    "in a scan": in_a_scan,
    "under vmap": lambda v: jax.vmap(lambda x: bx.sum_to_shape(x, ()), 2)(stretched(v)),
    "exported": exported("8, 256, 512"),
    "exported with a symbolic size": exported("n, 256, 512"),
    "exported for two platforms": exported("8, 256, 512", ["cpu", "cuda"]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_a_sum(route):
    v = positive((256, 1))
    check(ROUTES[route], [v], np.full(512, 8 * wide(v).sum()))


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("parts", [("a",), (("a", "b"),), (None, None, "b")], ids=str)
def test_on_a_mesh(mesh, parts):
    shape, v = (4, 16, 256, 512), positive((256, 1))
    with jax.set_mesh(mesh):
        check(
            lambda v: bx.sum_to_shape(bx.broadcast_to(v, shape, out_sharding=P(*parts)), 512),
            [put(v, mesh)],
            np.full(512, 64 * wide(v).sum()),
        )


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int32, jnp.float16, jnp.float64, jnp.complex64])
def test_other_dtypes(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        v = (8 * positive((256, 1))).astype(dtype)
        check(lambda v: bx.sum_to_shape(stretched(v), 512), [v], np.full(512, 8 * wide(v).sum()))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_precise(wrap):
    p, x, w = (normal(shape, BF16) for shape in [(256, 1), SHAPE, (512,)])
    gradient = bx.precise(jax.grad(wrap(lambda p, x, w: ((x + p) * w).sum())))
    check(gradient, [p, x, w], np.full((256, 1), 8 * wide(w).sum()))


@pytest.mark.parametrize("small", [(3, 1), (40_000,)])
@pytest.mark.parametrize("devices", [1, 4])
def test_a_sum_of_a_thin_matmul(small, devices):
    """No race: jaxlib 0.10 gets the matmul wrong when its library fuses it with the sum."""
    a, b = normal((3, 3)), normal((40_000, 3), seed=1)
    args = [a, b] if devices == 1 else [put(a, AUTO), put(b, AUTO)]
    exact = exact_sum((wide(a) @ wide(b).T) ** 2, small)
    check(lambda a, b: bx.sum_to_shape(jnp.einsum("mk,nk->mn", a, b) ** 2, small), args, exact)


@pytest.mark.parametrize("max_bytes", [None, 2**40], ids=["tiled", "whole"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("producer", PRODUCERS)
def test_fast_keeps_stock_sums_clear_too(producer, seed, max_bytes):
    large, source, small = draw(seed)
    produce, axes = PRODUCERS[producer], bx.broadcast_axes(small, large)
    args = positive(source), positive(large, seed=1)
    fn = bx.fast(lambda *args: produce(jnp, *args).sum(axes, keepdims=True), max_bytes=max_bytes)
    check(fn, args, exact_sum(produce(np, *map(wide, args)), small))


@pytest.mark.parametrize("max_bytes", [None, 2**40], ids=["tiled", "whole"])
@pytest.mark.parametrize("seed", range(24))
def test_fast_on_two_arguments_that_stretch_each_other(seed, max_bytes):
    large, source, small = draw(seed)
    other = [n if m == 1 else 1 for n, m in zip(large, source, strict=True)]
    args, axes = (positive(source), positive(other, seed=1)), bx.broadcast_axes(small, large)
    fn = bx.fast(lambda a, b: ((a - b) ** 2).sum(axes, keepdims=True), max_bytes=max_bytes)
    check(fn, args, exact_sum((wide(args[0]) - wide(args[1])) ** 2, small))


@pytest.mark.parametrize("axes", [(0, 1), (0, 2)], ids=str)
def test_fast_on_a_large_operand_that_is_left_alone(axes):
    """Its 288 MiB are not tiled, and a sum that is not at risk gets no plan over 256 MiB."""
    shape = 4, 4608, 4096
    column, matrix = positive((4608, 1)), positive(shape[1:], seed=1)
    fn = bx.fast(lambda column, matrix: (jnp.broadcast_to(column, shape) * matrix).sum(axes))
    check(fn, [column, matrix], 4 * (wide(column) * wide(matrix)).sum(axes[1] - 1))


# The shapes of the arguments, and what is made of them.
MATMULS = {
    "of a broadcast": (
        [(8, 256, 32), (), (512,)],
        lambda xp, a, b, c: a @ xp.broadcast_to(b, (32, 512)) + c,
    ),
    "of a matmul": (
        [(8, 3, 40, 100), (100, 32), (32, 512), (8, 3, 40, 512)],
        lambda xp, x, a, b, c: x @ (a @ b) + c,
    ),
}


@pytest.mark.parametrize("matmul", MATMULS)
def test_fast_on_matmuls_that_the_library_gets_wrong(matmul):
    shapes, produce = MATMULS[matmul]
    args = [positive(shape, seed=seed) for seed, shape in enumerate(shapes)]
    fn = bx.fast(lambda *args: (produce(jnp, *args) ** 2).sum(0), max_bytes=2**40)
    check(fn, args, (produce(np, *map(wide, args)) ** 2).sum(0))
