import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import broadax as bx
from tests.oracles import BF16, assert_rounded_once, exact_sum, normal, placements, wide


@given(placements())
def test_values_are_numpys(case):
    small, large, positions = case
    x = normal(large)
    got = bx.sum_to_shape(x, small, axes=positions)
    assert got.shape == small
    np.testing.assert_allclose(got, exact_sum(x, small, positions), atol=1e-5)


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_narrow_floats_are_rounded_once(self):
        for dtype in (BF16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2):
            x = normal((700, 24), dtype)
            got = self.variant(lambda x: bx.sum_to_shape(x, 24))(x)
            assert got.dtype == dtype
            assert_rounded_once(got, exact_sum(x, (24,)))


@pytest.mark.parametrize("shape", [(3,), (300, 3)])
@pytest.mark.parametrize("dtype", [bool, jnp.int8, jnp.uint8, jnp.int32, jnp.complex64])
def test_result_dtype_is_jnp_sums(dtype, shape):
    x = jnp.ones((300, 3), dtype)
    expected = jnp.sum(x, axis=0 if shape == (3,) else ())
    np.testing.assert_array_equal(bx.sum_to_shape(x, shape), expected, strict=True)


@pytest.mark.parametrize(
    ("source", "dtype", "expected"),
    [
        (jnp.float16, jnp.float32, 70000),
        (jnp.float32, BF16, 70144),
        (jnp.int8, BF16, 70144),
        (bool, jnp.float32, 70000),
        (BF16, jnp.complex64, 70000),
        (BF16, jnp.int32, 70000),
        (jnp.int32, bool, True),
    ],
)
def test_requested_dtype(source, dtype, expected):
    got = bx.sum_to_shape(jnp.ones(70000, source), (), dtype=dtype)
    assert (got.shape, got.dtype, wide(got)) == ((), dtype, expected)


def test_float64():
    with jax.enable_x64():
        x = normal((5000, 3), np.float64)
        np.testing.assert_allclose(bx.sum_to_shape(x, 3), exact_sum(x, (3,)), rtol=1e-13)
        x = normal((5000, 3))
        got = bx.sum_to_shape(x, 3, dtype=float)
        np.testing.assert_allclose(got, exact_sum(x, (3,)), rtol=1e-13)


@pytest.mark.parametrize("dtype", [jnp.float32, BF16, jnp.float16])
@pytest.mark.parametrize("rows", [5, 4099])
def test_infinities_and_nans_stay_in_their_own_element(rows, dtype):
    x = np.zeros((rows, 4), dtype)
    x[0, 0], x[-1, 1], x[2, 2] = np.inf, np.nan, -np.inf
    np.testing.assert_array_equal(wide(bx.sum_to_shape(x, 4)), [np.inf, np.nan, -np.inf, 0])


@pytest.mark.parametrize("lead", [(3, 1, 2, 2), (3, 1, 2, 64), (1, 3, 1, 2, 40)])
def test_high_rank_product_that_crashes_jnp_sum(lead):
    x = jnp.ones((*lead, 8, 8, 8))
    shape = (*lead[:-1], 1, 8, 8, 8)
    got = jax.jit(lambda a, b: bx.sum_to_shape(a * b, shape))(x, x)
    np.testing.assert_array_equal(got, np.full(shape, lead[-1]))


def test_sum_like_takes_shape_and_dtype():
    x = normal((900, 4, 3))
    got = bx.sum_like(x, jax.ShapeDtypeStruct((4,), BF16), axes=1)
    assert got.dtype == BF16
    assert_rounded_once(got, exact_sum(x, (4,), (1,)))
    assert bx.sum_like(jnp.ones(257, BF16), 1.0) == 257
    assert bx.sum_like(jnp.full(3, 1 + 2j), 1.0) == 3
    assert bx.sum_like(jnp.ones(3, int), np.int8(0)).dtype == jnp.int8


def test_float64_that_is_traced_under_x64_and_lowered_without():
    def fn():
        y = jnp.asarray(x)
        return bx.sum_to_shape(y, (3,)), bx.sliding_window_view(y, 2, 0)

    x = 1 + 1e-9 * np.arange(6000.0).reshape(-1, 3)
    with jax.enable_x64():
        traced = jax.jit(fn).trace()
    total, windows = map(np.asarray, traced.lower().compile()())
    np.testing.assert_allclose(total, x.sum(0), rtol=1e-13)
    np.testing.assert_array_equal(windows[..., 1], x[1:])
