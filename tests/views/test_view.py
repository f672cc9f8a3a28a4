import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import broadax as bx
from tests.moves import chains
from tests.oracles import BF16, examples, normal, wide


def test_a_huge_view_costs_its_base():
    base = jnp.arange(4.0)
    v = bx.view(base).broadcast_to((2**23, 2**23, 4))
    assert (v.base is base, v.size, v.ndim, len(v)) == (True, 2**48, 3, 2**23)
    moved = v.transpose().flip(0)[:, ::2].reshape((4, -1))
    assert "35184372088832" in repr(moved)
    doubled = jax.jit(lambda v: v + v)(moved)
    assert doubled.base.size == 4
    assert np.asarray(doubled)[0, 2**44] == 6
    assert v.sum() == 6 * 2.0**46
    np.testing.assert_array_equal(jax.grad(lambda v: v.sum())(v).base, np.full(4, 2.0**46))
    assert bx.view(np.asarray(v)).base.size == 4


@examples(60)
@given(chains())
def test_arithmetic_sums_and_numpy_views_against_numpy(chain):
    shape, moves = chain
    v = bx.view(normal(shape))
    shadow = np.array(v.base)
    for move in moves:
        v, shadow = move.ours(v), move.numpy(shadow)
    np.testing.assert_array_equal(np.asarray(v), shadow, strict=True)
    np.testing.assert_array_equal(np.asarray(bx.view(shadow)), shadow, strict=True)
    np.testing.assert_allclose(np.asarray(2 - v * v), 2 - shadow * shadow, atol=1e-5)
    axis = tuple(range(0, v.ndim, 2))
    np.testing.assert_allclose(v.sum(axis), wide(shadow).sum(axis), atol=1e-3)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "ge"]
)
def test_operators_return_views(name):
    op = getattr(operator, name)
    a, b = bx.broadcast_views(jnp.array([[2.0], [3.0]]), np.array([1.0, 2.0, 4.0]))
    for x, y in [(a, b), (a, 2.0), (2.0, b), (np.float32(2), b), (a, jnp.ones(3))]:
        result = op(x, y)
        assert isinstance(result, bx.View)
        np.testing.assert_allclose(np.asarray(result), op(wide(x), wide(y)), rtol=1e-6)
    np.testing.assert_array_equal(np.asarray(abs(-a)), np.asarray(+a))


def test_scalars_keep_jaxs_meaning():
    v = bx.view(jnp.array([-2.0, 3.0], BF16))
    assert (v * 2.0).dtype == BF16
    np.testing.assert_array_equal(wide(v**2), [4, 9])
    assert jax.grad(lambda x: (bx.view(x) ** 2).sum())(jnp.array(-3.0)) == -6
    with pytest.raises(TypeError, match="unsupported operand"):
        v + "text"
    with pytest.raises(bx.BroadcastError):
        v + bx.view(jnp.ones(3))
    with pytest.raises(ValueError, match="ambiguous"):
        bool(v == v)


def test_gradients_through_operators_are_accumulated_in_float32():
    rows = bx.view(jnp.ones((32768, 3), BF16))
    gradient = jax.grad(lambda bias: (rows + bx.view(bias)).sum())
    np.testing.assert_array_equal(gradient(jnp.zeros(3, BF16)), np.full(3, 32768, BF16))
    assert bx.audit(gradient, jnp.zeros(3, BF16)).findings == []


def test_iteration():
    assert [row.offset for row in bx.view(jnp.ones((2, 3)))] == [0, 3]
    with pytest.raises(TypeError, match="no length"):
        iter(bx.view(1.0))


def test_arithmetic_on_windows_stays_within_the_base():
    windows = bx.view(jnp.arange(2.0**20)).sliding_window(2**19)
    result = 2 * windows + windows
    assert result.base.size == 2**20
    assert np.asarray(result)[5, 7] == 36


def test_elements_in_gaps_are_not_computed_on():
    x = jnp.array([1.0, 0, 1, 0, 1, 0, 1])
    gradient = jax.grad(lambda x: (1 / bx.view(x)[::2].sliding_window(2)).sum())(x)
    np.testing.assert_array_equal(gradient, [-1, 0, -2, 0, -2, 0, -1])


@pytest.mark.parametrize(
    ("x", "repeats", "expected"),
    [
        (np.array([True, False]), 300, np.int32(300)),
        (np.array([2**30], np.int32), 2**33 + 1, np.int32(2**30)),
        (np.ones(257, BF16), 3, BF16(772)),
        (np.array([np.inf], np.float32), 0, np.float32(0)),
        (np.array([np.inf + 1j], np.complex64), 2, np.complex64(np.inf + 2j)),
    ],
)
def test_sums_of_repeats(x, repeats, expected):
    got = bx.view(x).broadcast_to((repeats, x.size)).sum()
    assert (got.dtype, got.item()) == (expected.dtype, expected.item())


def test_a_view_is_an_array_argument():
    v = bx.view(jnp.arange(3.0)).broadcast_to((2, 3)).transpose()
    expected = np.asarray(v)
    np.testing.assert_array_equal(jnp.square(v), expected**2)
    np.testing.assert_array_equal(jnp.sum(v, 1), bx.sum_to_shape(v, 3, axes=0))
    np.testing.assert_array_equal(bx.broadcast_left(v, 1)[0], expected)
    np.testing.assert_array_equal(bx.as_strided(v, 6, 1), expected.ravel())
    np.testing.assert_array_equal(bx.sliding_window_view(v, 3, 0)[0], expected.T)
    assert bx.broadcast_like(1.0, v).shape == (3, 2)


@pytest.mark.parametrize(
    "mapped",
    [
        jax.vmap(lambda v: v.materialize()),
        jax.vmap(lambda v: jnp.zeros(v.shape)),
        jax.vmap(lambda v: v, out_axes=1),
        lambda v: jax.lax.scan(lambda c, row: (c, row.sum()), 0, v),
        lambda v: jax.vmap(bx.view)(v.base).materialize(),
    ],
)
def test_mapping_over_a_view_raises(mapped):
    with pytest.raises(ValueError, match=r"map over a View's base.*materialize"):
        mapped(bx.view(normal((3, 3))).transpose())


def test_a_view_that_is_not_mapped_works_under_vmap_and_scan():
    v = bx.view(jnp.arange(3.0)).flip()
    scaled = jax.vmap(lambda v, k: (v * k).materialize(), (None, 0))(v, jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(scaled, [[2, 1, 0], [4, 2, 0]])
    _, sums = jax.lax.scan(lambda v, _: (v, v.sum()), v, length=2)
    np.testing.assert_array_equal(sums, [3, 3])
    assert jax.eval_shape(lambda v: v[1:], v).shape == (2,)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": -1},
        {"axis": (0, 2), "keepdims": True},
        {"axis": 0, "dtype": np.int32},
        {"axis": 1, "dtype": np.float16, "initial": 5},
        {"axis": 0, "dtype": bool},
        {"axis": (0, 1), "where": np.array([True, False, True])},
    ],
)
def test_numpys_sum(options):
    v = bx.view(jnp.arange(4.0) * 1.5).sliding_window(3).broadcast_to((5, 2, 3))
    got, expected = np.sum(v, **options), np.sum(np.asarray(v), **options)
    np.testing.assert_array_equal(got, expected, strict=True)


def test_numpys_sum_costs_the_base_and_writes_nowhere():
    v = bx.view(jnp.ones(3)).broadcast_to((2**40, 3))
    assert np.sum(v, where=np.array([True, False, True])) == 2.0**41
    with pytest.raises(TypeError, match="out"):
        np.sum(v, out=np.zeros(()))


@pytest.mark.parametrize(
    "call",
    [
        *(np.mean, np.std, np.max, np.argmax, np.prod, np.any, np.cumsum, np.nansum, np.average),
        *(np.transpose, np.flip, np.ravel, np.squeeze, np.sort, np.exp, np.shape, np.size),
        lambda a: np.reshape(a, (2, 3)),
        lambda a: np.reshape(a, (2, 3), order="F"),
        lambda a: np.moveaxis(a, 0, 1),
    ],
)
def test_other_numpy_functions(call):
    v = bx.view(normal((2, 3))).transpose()
    np.testing.assert_allclose(np.asarray(call(v)), call(np.asarray(v)), rtol=1e-6, strict=True)
