import functools
import operator
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.moves import chains
from tests.oracles import (
    AUTO,
    BF16,
    EXPLICIT,
    assert_rounded_once,
    assert_sharded,
    collectives,
    examples,
    normal,
    pullback,
    put,
    wide,
)


def check_against_indices(read, shape, indices, dtype=jnp.float32):
    """`read` must pick these row-major elements, and its gradient add them back."""
    x, g = normal(shape, dtype), normal(indices.shape, dtype, seed=1)
    values, gradient = jax.jit(lambda x, g: (read(x), pullback(read, x, g)))(x, g)
    np.testing.assert_array_equal(values, np.asarray(x).ravel()[indices], strict=True)
    expected = np.bincount(indices.ravel(), wide(g).ravel(), x.size).reshape(shape)
    if dtype == jnp.float32 or not indices.size:
        np.testing.assert_allclose(wide(gradient), expected, rtol=1e-5, atol=1e-4)
    else:
        assert_rounded_once(gradient, expected)


@examples(120)
@given(chains())
def test_chains_of_moves_against_numpy(chain):
    shape, moves = chain
    indices = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for move in moves:
        indices = move.numpy(indices)

    def read(x):
        v = bx.view(x)
        for move in moves:
            v = move.ours(v)
        return v.materialize()

    check_against_indices(read, shape, indices)


@examples(120)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(-30, 30) | st.integers(-3, 3)), max_size=4),
    st.integers(0, 4),
    st.sampled_from([(), (3,), (1, 2, 5)]),
    st.sampled_from([jnp.float32, BF16]),
)
def test_any_strides_against_numpy(axes, slack, trailing, dtype):
    shape, strides = [n for n, _ in axes], [s for _, s in axes]
    indices = np.tensordot(np.array(strides, int), np.indices(shape), 1)
    offset = slack - int(indices.min())
    base = (int(indices.max() + offset) // np.prod(trailing, dtype=int) + 1, *trailing)
    check_against_indices(
        lambda x: bx.as_strided(x, shape, strides, offset), base, indices + offset, dtype
    )


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
@pytest.mark.parametrize(
    ("shape", "window", "axis", "step"),
    [
        ((2, 2000), (400,), (1,), (160,)),
        ((700, 3), (600,), (0,), (40,)),
        ((2000,), (1000,), (0,), (1,)),
        ((300,), (290,), (0,), (3,)),
        ((2, 30, 31), (9, 8), (1, 2), (1, 2)),
        ((40,), (5, 4), (0, 0), (1, 1)),
        ((5,), (0,), (0,), (1,)),
    ],
)
def test_windows_against_numpy(shape, window, axis, step, dtype):
    hops = tuple(
        slice(None, None, dict(zip(axis, step, strict=True)).get(i)) for i in range(len(shape))
    )
    indices = np.arange(np.prod(shape)).reshape(shape)
    indices = np.lib.stride_tricks.sliding_window_view(indices, window, axis)[hops]
    check_against_indices(
        lambda x: bx.sliding_window_view(x, window, axis, step=step), shape, indices, dtype
    )


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_known_layouts(self):
        overlap = self.variant(lambda x: bx.as_strided(x, (2, 3), (1, 1)))
        x = jnp.array([10.0, 20, 30, 40])
        np.testing.assert_array_equal(overlap(x), [[10, 20, 30], [20, 30, 40]])
        np.testing.assert_array_equal(jax.grad(lambda x: overlap(x).sum())(x), [1, 2, 2, 1])
        backwards = self.variant(lambda x: bx.as_strided(x, 4, -1, 8))
        np.testing.assert_array_equal(backwards(jnp.arange(16)), [8, 7, 6, 5])
        rows = self.variant(jax.grad(lambda x: bx.view(x)[::2].materialize().sum()))
        np.testing.assert_array_equal(rows(jnp.ones((2, 3))), [[1, 1, 1], [0, 0, 0]])
        windows = self.variant(jax.grad(lambda x: bx.sliding_window_view(x, 1000).sum()))
        assert windows(jnp.ones(2000, BF16)).max() == 1000


@pytest.mark.parametrize("stride", [-42, 3, 2**62])
def test_reaching_outside_is_refused(stride):
    with pytest.raises(ValueError, match="outside an array of 16 elements"):
        bx.as_strided(jnp.arange(16), 4, stride, 8)


LAYOUTS_OF_FIVE = [
    bx.Layout((4, 2), (1, 1)),
    bx.Layout((2, 2), (3, 1)),  # the last row of three is incomplete
    bx.Layout((2, 2, 2), (0, -2, 2), 2),
    bx.Layout((0, 2), (1, 1)),
    bx.Layout((), (), 3),
]


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("layout", LAYOUTS_OF_FIVE, ids=str)
def test_random_keys(layout, impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 5)
    indices = np.asarray(bx.View(jnp.arange(5), layout))
    for read in (bx.View.materialize, jax.jit(bx.View.materialize)):
        got = read(bx.View(keys, layout))
        assert got.dtype == keys.dtype
        np.testing.assert_array_equal(jax.random.key_data(got), jax.random.key_data(keys)[indices])


@pytest.mark.parametrize("layout", LAYOUTS_OF_FIVE, ids=str)
def test_a_weak_type_is_kept(layout):
    assert bx.View(jnp.full(5, 2.0), layout).materialize().weak_type


@pytest.mark.parametrize(
    "read",
    [
        lambda x: bx.sliding_window_view(x, 2048, step=1024),
        lambda x: bx.as_strided(x, (3, 3), (2**30 + 1, 2**30)),
    ],
)
def test_positions_beyond_int32_do_not_wrap(read):
    x = jax.ShapeDtypeStruct((2**32 + 2**20,), jnp.float8_e5m2)
    text = jax.jit(lambda x: (read(x), pullback(read, x, read(x)))).lower(x).as_text()
    assert set(re.findall(r"stablehlo\.iota.*x(i\d+)>", text)) == {"i64"}


def test_other_dtypes():
    for dtype in (bool, jnp.int8, jnp.complex64, jnp.float8_e4m3fn):
        x = jnp.array([1, 0, 1, 1, 0]).astype(dtype)
        expected = np.asarray(x)[np.array([[0, 1], [3, 4]])]
        np.testing.assert_array_equal(bx.as_strided(x, (2, 2), (3, 1)), expected, strict=True)


@pytest.mark.parametrize("strides", [(2, 1), (11, 10), (1, 0)])
@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.jacrev,
        lambda f: jax.hessian(lambda x: (f(x) ** 3).sum()),
        lambda f: lambda x: jax.linear_transpose(f, x)(f(x)),
        lambda f: lambda x: jax.vmap(jax.grad(lambda x: (f(x) ** 2).sum()), 1)(jnp.outer(x, x[:3])),
    ],
)
def test_transformations(transform, strides):
    x = normal(64)
    indices = np.tensordot(strides, np.indices((3, 4)), 1)
    ours = transform(lambda x: bx.as_strided(x, (3, 4), strides))
    chex.assert_trees_all_close(ours(x), transform(lambda x: x[indices])(x), rtol=1e-5, atol=1e-5)


def lowered(fn, shape):
    both = jax.jit(lambda x: (fn(x), pullback(fn, x, fn(x))))
    return both.lower(jax.ShapeDtypeStruct(shape, jnp.float32)).as_text()


@pytest.mark.parametrize(
    "move",
    [
        lambda v: v.transpose()[::-2, 1:].broadcast_to((3, 6, 9)),
        lambda v: v.reshape(-1)[7:107].reshape((4, 25))[:, ::3],
        lambda v: v.sliding_window(3, 1, step=4),
        lambda v: v.reshape(-1).sliding_window(5, step=23),
        lambda v: bx.View(v.base, bx.Layout(10, 13)),
    ],
)
def test_no_gather_without_overlap(move):
    assert not re.search(
        "gather|scatter", lowered(lambda x: move(bx.view(x)).materialize(), (10, 12))
    )


@pytest.mark.parametrize("step", [1, 4])
def test_the_program_does_not_grow_with_the_window(step):
    short, long = (
        lowered(lambda x, n=n: bx.sliding_window_view(x, n, step=step), (100_000,))
        for n in (8, 4096)
    )
    assert long.count("\n") == short.count("\n")
    assert len(long) < 1.1 * len(short)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("move", "parts"),
    [
        (lambda v: v.transpose().broadcast_to((3, 400, 8)), (None, None, "a")),
        (lambda v: v[:, ::-3], ("a",)),
        (lambda v: v.reshape((4, 2, 20, 20)), ("a",)),
        (lambda v: v.reshape(-1), ("a",)),
        (lambda v: v.sliding_window(5, 1), ("a",)),
        (lambda v: v.sliding_window(100, 1, step=40), ("a",)),
    ],
)
def test_sharding_survives(mesh, move, parts):
    def read(x):
        return move(bx.view(x)).materialize()

    x = put(normal((8, 400)), mesh, "a")
    assert_sharded(read(x), mesh, *parts)
    np.testing.assert_array_equal(read(x), read(normal((8, 400))))
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda x: (read(x) ** 2).sum())
        assert collectives(gradient, x) == set()
        assert_sharded(jax.jit(gradient)(x), mesh, "a")


def test_moves_along_a_sharded_axis():
    x = normal((8, 6))
    v = bx.view(put(x, EXPLICIT, "a", "b"))
    np.testing.assert_array_equal(v[1:4, ::-1].materialize(), x[1:4, ::-1])
    np.testing.assert_array_equal(v[:0].materialize(), x[:0])
    np.testing.assert_array_equal(
        v.sliding_window(3, 0).materialize(), bx.sliding_window_view(x, 3, 0)
    )


@pytest.mark.parametrize(("window", "step"), [(5, 1), (40, 16)])
def test_windows_under_shard_map_and_a_sharded_vmap(window, step):
    gradient = jax.grad(lambda x: (bx.sliding_window_view(x, window, -1, step=step) ** 2).sum())
    x = normal((4, 100))
    expected = gradient(x)
    with jax.set_mesh(EXPLICIT):
        for mapped in (jax.vmap(gradient), jax.shard_map(gradient, out_specs=P("a"))):
            np.testing.assert_allclose(jax.jit(mapped)(put(x, EXPLICIT, "a")), expected, rtol=1e-5)


@pytest.mark.parametrize("spec", ["b, 64", "b, n + 48", "2, 16 * n + 48"])
@pytest.mark.parametrize(("window", "step"), [(5, 1), (40, 16), (4, 4)])
def test_windows_with_symbolic_sizes(spec, window, step):
    gradient = jax.jit(
        jax.grad(lambda x: (bx.sliding_window_view(x, window, 1, step=step) ** 2).sum())
    )
    x = normal((2, 64))
    program = jax.export.export(gradient)(*jax.export.symbolic_args_specs((x,), (spec,)))
    np.testing.assert_allclose(program.call(x), gradient(x), rtol=1e-5)


bounds = st.none() | st.integers(-4, 4)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, -1, 2, -3]))


def check_symbolic_indexing(spec, *keys):
    def both(wrap, unwrap):
        def read(x):
            return unwrap(functools.reduce(operator.getitem, keys, wrap(x)))

        return lambda x: (read(x), pullback(read, x, read(x)))

    dims = jax.export.symbolic_shape(spec)
    ours = jax.jit(both(bx.view, bx.View.materialize))
    program = jax.export.export(ours)(jax.ShapeDtypeStruct(dims, jnp.float32))
    for sizes in [(1, 2), (3, 1), (6, 7)]:
        x = normal([n if type(n) is int else size for n, size in zip(dims, sizes, strict=False)])
        expected = jax.jit(both(jnp.asarray, jnp.asarray))(x)
        chex.assert_trees_all_equal(program.call(x), expected, strict=True)


@pytest.mark.parametrize("spec", ["n", "n, 3", "n, m"])
@pytest.mark.parametrize("key", [np.s_[1:], np.s_[::-1], np.s_[..., :-1], np.s_[::2]], ids=str)
def test_common_slices_of_symbolic_sizes(spec, key):
    check_symbolic_indexing(spec, key)


@examples(25)
@given(st.sampled_from(["n, 5", "4, m", "n, m"]), st.lists(st.tuples(slices, slices), max_size=2))
def test_any_slices_of_symbolic_sizes(spec, keys):
    check_symbolic_indexing(spec, *keys)


@pytest.mark.parametrize("step", [1, 16])
def test_windows_lower_for_accelerators(step):
    gradient = jax.jit(jax.grad(lambda x: bx.sliding_window_view(x, 40, step=step).sum()))
    program = jax.export.export(gradient, platforms=["cuda", "tpu"])(jnp.ones(200, BF16))
    assert "custom_call" not in program.mlir_module()
