"""`fast` gives stock JAX's values and derivatives, without storing the pairs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import broadax as bx
from tests.oracles import BF16, error, normal, quick_jit, scratch, wide
from tests.tiling import programs
from tests.tiling.cases import (
    PROGRAMS,
    X,
    Y,
    assert_same,
    density,
    distances,
    kernel,
    loss_of,
    points,
    tiled,
)
from tests.tiling.rounding import LOOPS, jittered


def gradient(fn):
    return jax.grad(fn, (0, 1))


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name, logged):
    fn, loss = PROGRAMS[name], loss_of(PROGRAMS[name])
    values, gradients = quick_jit(lambda *args: (fn(*args), gradient(loss)(*args)))(X, Y)
    got = tiled(lambda *args: (fn(*args), gradient(loss)(*args)))(X, Y)
    assert_same(got, (values, gradients))
    assert_same(jax.jit(gradient(tiled(loss)))(X, Y), gradients)
    assert logged("tiled")
    assert [message for message in logged("not tiled") if "53" in message and "47" in message] == []


@pytest.mark.parametrize("name", ["density", "forces", "Chamfer", "softmax both ways", "attention"])
def test_memory_is_bounded_whichever_is_outside(name):
    loss, args = loss_of(PROGRAMS[name]), (points(60_013), points(50_021))
    for fn in bx.fast(gradient(loss)), gradient(bx.fast(loss)):
        assert scratch(fn, *args) < 2**26


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("loops", "jitters"), [("cpu", False), ("cpu", True), ("gpu", True)])
@pytest.mark.slow
def test_random_programs(seed, loops, jitters):
    with jax.enable_x64():
        fn, args = programs.program(seed), programs.arguments(seed)
        every, run = range(len(args)), LOOPS[loops]

        def both(fn, *args):
            return fn(*args), jax.grad(programs.loss_of(fn), every)(*args)

        fast = partial(bx.fast, max_bytes=[64, 300, 600, 1500][seed % 4])
        expected = quick_jit(partial(both, fn))(*args)
        fn = programs.program(seed, jittered) if jitters else fn
        outside = run(jax.grad(fast(programs.loss_of(fn)), every))(*args)
        got = run(fast(partial(both, fn)))(*args), outside
        for a, b in zip(*map(jax.tree.leaves, (got, (expected, expected[1]))), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("max_bytes", [1, 2000, 3000, 9000])
def test_rows_that_two_tiles_share_count_once(max_bytes):
    def fn(x, y):
        d = distances(x, y)
        return (1 / d).sum(0), (d < 4).sum(), jnp.log(d).T @ x, (1 + 1 / (9 + d)).prod(0), d.min(1)

    x, y = normal((101, 3)), Y[:7].at[0].set(normal((101, 3))[1])  # one distance is zero
    assert_same(bx.fast(fn, max_bytes=max_bytes)(x, y), fn(x, y))


def test_three_long_axes_are_tiled_twice():
    def fn(x):
        return jnp.sin(x[:, None, None] * x[:, None] + x).sum((0, 1))

    x = normal(150)
    assert scratch(tiled(fn), x) < 16 * 4096
    assert_same(tiled(fn)(x), fn(x))


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("total", [lambda k, x: k.sum(0), lambda k, x: k.T @ jnp.tile(x, 3)])
def test_narrow_floats_are_added_in_float32_across_tiles(dtype, total):
    def fn(x, y):
        return total(jnp.maximum(x[:, :1], y[:, 0]), x)

    x, y = abs(normal((5000, 3), dtype)), Y.astype(dtype)
    got = tiled(fn)(x, y)
    assert got.dtype == dtype
    assert error(got, fn(x.astype("float32"), y.astype("float32"))) < jnp.finfo(dtype).eps / 2


def test_many_tiles_lose_no_precision():
    x, y = jnp.full(100_000, 0.1), jnp.float32([1, 3, 7, 11, 13])
    got = bx.fast(lambda x, y: (x[:, None] * y).sum(0), max_bytes=40)(x, y)
    assert error(got, wide(x[0] * y) * len(x)) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "width", "max_bytes"),
    [(jnp.float32, 3, None), (BF16, 3, None), (jnp.float32, 20, None), (jnp.float32, 20, 2**18)],
)
@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.optimised
def test_each_minimum_is_found_again_by_its_gradient(dtype, width, max_bytes, outside):
    """Its passes compute the distances anew, and one bit's difference would lose a minimum."""

    def fn(x, y, shifts):
        d = jnp.sqrt(distances(x, y) + 0.1) * 0.7 + x[:, :1] * y[:, 0] - x @ y.T + shifts
        return d.min(0).sum() + d.min(1).sum()

    x, y = normal((1201, width), dtype, 1), normal((1103, width), dtype, 2)
    x = x.at[600:].set(x[:601])  # ties
    shifts = jnp.zeros(len(y), dtype)
    fast, every = partial(bx.fast, max_bytes=max_bytes), partial(jax.grad, argnums=(0, 1, 2))
    got = wide((every(fast(fn)) if outside else fast(every(fn)))(x, y, shifts)[2])
    assert got.min() > 0.98
    assert got.sum() == pytest.approx(len(x) + len(y), rel=2 * float(jnp.finfo(dtype).eps))


def test_ties_share_a_gradient_and_the_first_is_picked():
    def fn(x, y):
        d = distances(x, y)
        return gradient(lambda *p: distances(*p).min(0).sum())(x, y), d.argmin(0), d.argmax(1)

    assert_same(tiled(fn)(X.round(), Y.round()), fn(X.round(), Y.round()))


@pytest.mark.slow
@pytest.mark.parametrize("odd", [jnp.nan, jnp.inf])
def test_nans_and_infinities_come_out_where_they_would(odd):
    def fn(x, y):
        d = distances(x, y)
        return [f(d, axis) for f in (jnp.sum, jnp.min, jnp.argmin, jnp.argmax) for axis in (0, 1)]

    x, y = normal((900, 3)).at[700, 1].set(odd), normal((800, 3), seed=1)
    expected = [
        f(wide(distances(x, y)), axis)
        for f in (np.sum, np.min, np.argmin, np.argmax)
        for axis in (0, 1)
    ]
    for got, wanted in zip(bx.fast(fn)(x, y), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


OTHER_TYPES = {
    "a matmul of booleans": lambda u: (
        (u > 1) @ (abs(u[:, None] - u) < 2),
        (u[:, None] < u) @ (u < 2),
    ),
    "a matmul of integers": lambda u: u.astype(int) @ (u[:, None] < u).astype(int),
    "complex extremes": lambda u: (
        (z := u[:, None] % 7 - 1j * u).max(0),
        z.min(0),
        z.max(),
        (z - np.inf).max(),
    ),
    "booleans' extremes": lambda u: ((u[:, None] < u).max(0), (u[:, None] <= u).min(1).argmax()),
}


@pytest.mark.parametrize("name", OTHER_TYPES)
@pytest.mark.parametrize("max_bytes", [2000, 9000])
def test_types_other_than_floats(name, max_bytes, logged):
    fn, u = OTHER_TYPES[name], jnp.arange(101.0)
    jax.tree.map(np.testing.assert_array_equal, bx.fast(fn, max_bytes=max_bytes)(u), fn(u))
    assert logged("tiled")


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="sums have no order before jax 0.12")
def test_a_sum_keeps_the_order_that_it_asks_for():
    def fn(a, b):
        return jnp.sin(lax.reduce_sum(a[:, None] * b, (2,), reduction_order="linear")).sum()

    args = normal((30, 9)), normal((20, 9))
    for each in fn, tiled(fn):  # XLA has no such sum, and a matmul would hide that
        with pytest.raises(NotImplementedError, match="reduction_order"):
            jax.jit(each)(*args)


def test_random_draws_stay_the_same(logged):
    def fn(key, x, y):
        noise = jax.random.normal(key, (len(x), len(y)))
        return (kernel(x, y) * noise).sum(1), jax.random.categorical(key, -distances(x, y))

    assert_same(tiled(fn)(jax.random.key(1), X, Y), fn(jax.random.key(1), X, Y))
    assert logged("tiled")


def test_an_effect_happens_once_and_the_rest_is_tiled(logged):
    seen = []

    def fn(x, y):
        k = kernel(x, y)
        jax.debug.callback(seen.append, k.max())
        return k.sum(0)

    assert_same(tiled(fn)(X, Y), kernel(X, Y).sum(0))
    jax.effects_barrier()
    assert seen == [pytest.approx(kernel(X, Y).max())]
    assert (len(logged("tiled")), logged("not tiled")) == (2, [])


def test_refs_are_read_and_written_in_order():
    def fn(ref, y):
        before = kernel(ref[...], y)
        ref[...] *= 2
        return (before * kernel(ref[...], y)).sum(1)

    ours, theirs = jax.new_ref(X), jax.new_ref(X)
    assert_same((tiled(fn)(ours, Y), ours[...]), (fn(theirs, Y), theirs[...]))


def iterated(x, y):
    k, v = kernel(x, y), jnp.ones(len(y))
    for _ in range(12):
        v = 1 / (k.T @ (1 / (k @ v)))
    return v


LEFT_ALONE = {
    "is returned": lambda x, y: x[:, None, 0] - y[:, 0],
    "is read whole by `svd`": lambda x, y: jnp.linalg.svdvals(x[:, None, 0] - y[:, 0]),
    "has no axis": lambda x, y: jnp.sort(jnp.sort(x[:, None, 0] * y[:, 0], 0), 1).sum(1),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_the_log_says_why_a_line_was_not_tiled(reason, logged):
    fn = LEFT_ALONE[reason]
    assert_same(tiled(fn)(X, Y), fn(X, Y))
    assert logged("tiled") == []
    line = f"{__file__}:{fn.__code__.co_firstlineno}"
    assert logged("not tiled")[0].startswith(f"not tiled: {line}: float32[53, 47] {reason}")


def test_the_log_names_the_tiled_lines(logged):
    tiled(lambda x, y: kernel(x, y).sum(0))(X, Y)
    (message,) = logged("tiled")
    for fn in distances, kernel:
        assert f"{fn.__code__.co_filename}:{fn.__code__.co_firstlineno + 1}" in message


def test_an_iteration_stores_its_matrix_unless_that_is_over_the_bound(logged):
    args = points(2000), points(2000)
    assert scratch(bx.fast(iterated), *args) >= 4 * 2000**2
    assert "faster stored" in logged("not tiled")[0]
    assert scratch(bx.fast(iterated, max_bytes=2**20), *args) < 2**22


def test_a_deep_matmul_is_tiled_only_where_it_takes_much_memory(logged):
    fn = bx.fast(gradient(lambda x, y: jax.nn.logsumexp(x @ y.T, 1).sum()))
    scratch(fn, *[jax.ShapeDtypeStruct((2000, 32), X.dtype)] * 2)
    assert logged("tiled") == []
    assert "faster stored" in logged("not tiled")[0]
    assert scratch(fn, *[jax.ShapeDtypeStruct((30_000, 32), X.dtype)] * 2) < 2**26


def test_long_rows_are_tiled_later_than_short_ones(logged):
    scratch(bx.fast(lambda x, y: density(x[:, :1], y[:, :1])), points(1000), points(1000))
    assert logged("tiled") == []
    scratch(bx.fast(density), points(400), points(400))
    assert logged("tiled")


@pytest.mark.parametrize(
    ("left", "right", "axes", "is_matmul"),
    [
        ((30, 1, 9), (20, 9), -1, True),
        ((50, 8, 1), (50, 1, 8), 0, True),
        ((3, 1, 6, 7, 1, 5), (3, 1, 1, 7, 6, 5), (1, 3, 5), True),
        ((30, 1, 9), (20, 1), -1, False),
        ((30, 20, 9), (20, 9), -1, False),
    ],
)
def test_a_matmul_that_is_spelled_as_a_broadcast(left, right, axes, is_matmul):
    def fn(a, b):
        return jnp.sin((a * b).sum(axes) / 9).sum()

    args, both = (normal(left), normal(right, seed=1)), jax.value_and_grad(fn, (0, 1))
    assert_same(tiled(both)(*args), both(*args))
    lowered = jax.jit(tiled(fn)).trace(*args).lower(lowering_platforms=("cpu",))
    assert ("dot_general" in lowered.as_text()) == is_matmul


def test_symbolic_sizes_are_left_alone(logged):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), X.dtype)
    fn = gradient(lambda x, y: density(x, y) / x.shape[0] + density(y, y))
    exported = jax.export.export(jax.jit(tiled(fn)))(spec, Y)
    assert_same(exported.call(X, Y), fn(X, Y))
    assert "symbolic" in logged("not tiled")[0]


def test_an_export_for_several_platforms():
    exported = jax.export.export(jax.jit(tiled(density)), platforms=["cpu", "cuda", "tpu"])(X, Y)
    assert_same(exported.call(X, Y), density(X, Y))


@pytest.mark.parametrize("shape", [(0, 3), (1, 3)])
def test_no_points_or_one(shape):
    fn = gradient(lambda x, y: kernel(x, y).sum())
    assert_same(bx.fast(fn, max_bytes=1)(normal(shape), Y), fn(normal(shape), Y))


def test_large_scores_are_not_stored_to_guard_their_sum():
    """They take 512 MiB, which stock JAX fuses away. Before jaxlib 0.12 that can go wrong."""
    x = jax.ShapeDtypeStruct((8, 4096, 64), jnp.float32)
    attend = bx.fast(lambda q, k, v: jax.nn.softmax(q @ k.mT / 8) @ v)
    assert jax.default_backend() != "cpu" or scratch(attend, x, x, x) < 2**26


def test_a_remaining_sum_is_planned():
    x = normal((32, 32, 32, 4), BF16)
    got = bx.fast(lambda x: lax.reduce_sum(x, (0, 1, 2)))(x)
    on_cpu = jax.default_backend() == "cpu"
    assert not on_cpu or error(got, wide(x).sum((0, 1, 2))) < 2**-8


@pytest.mark.parametrize(
    ("max_bytes", "kind"),
    [
        (0, ValueError),
        (-1, ValueError),
        (1e6, TypeError),
        (True, TypeError),
        (np.array([9, 9]), TypeError),
        (np.array(9.0), TypeError),
    ],
)
def test_a_bad_bound(max_bytes, kind):
    with pytest.raises(kind, match="max_bytes"):
        bx.fast(density, max_bytes=max_bytes)


def test_only_a_function_can_be_made_fast():
    with pytest.raises(TypeError, match="fast"):
        bx.fast(X)
