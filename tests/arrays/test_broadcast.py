import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import broadax as bx
from tests.oracles import BF16, normal, placements, pullback


@given(placements())
def test_values_are_numpys(case):
    small, large, positions = case
    x = normal(small)
    new = [i for i in range(len(large)) if i not in positions]
    expected = np.broadcast_to(np.expand_dims(np.asarray(x), new), large)
    np.testing.assert_array_equal(bx.broadcast_to(x, large, axes=positions), expected, strict=True)


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_every_function(self):
        def everything(x):
            return (
                bx.broadcast_to(x, (2, 2)),
                bx.expand(x, (2, -1)),
                bx.broadcast_left(x, 2),
                bx.broadcast_like(x, jnp.ones((2, 2))),
                bx.broadcast_arrays(x, jnp.ones((2, 1)))[0],
                bx.elementwise(jax.lax.mul)(x, jnp.ones((2, 1), int)),
                bx.broadcast_like(x, jnp.ones((2, 2)), axes=0).T,
                bx.broadcast_to(x, (2, 2), axes=-2).T,
            )

        for result in self.variant(everything)(np.array([1, 2])):
            assert isinstance(result, jax.Array)
            np.testing.assert_array_equal(result, [[1, 2], [1, 2]])


@pytest.mark.parametrize(
    "dtype", [bool, jnp.int8, jnp.uint32, jnp.float8_e4m3fn, BF16, jnp.float16, jnp.complex64]
)
def test_dtypes_are_kept(dtype):
    result = bx.broadcast_to(jnp.ones(3, dtype), (2, 3))
    np.testing.assert_array_equal(result, np.ones((2, 3), dtype), strict=True)


def test_bits_are_kept():
    bits = np.array([0x7D01, 0xFE55, 0x8000, 0x0001], np.uint16)
    result = bx.broadcast_to(bits.view(np.float16), (2, 4))
    np.testing.assert_array_equal(np.asarray(result).view(np.uint16), [bits, bits])


def test_weak_types_are_kept():
    assert bx.broadcast_to(1.0, (2,)).weak_type
    assert not bx.broadcast_to(np.float32(1), (2,)).weak_type


def test_prng_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    for call in (bx.broadcast_left, jax.jit(bx.broadcast_left, static_argnums=1)):
        assert (call(keys, 2)[1] == keys).all()
    assert jax.vmap(lambda key: bx.broadcast_to(key, 2))(keys).shape == (3, 2)
    with pytest.raises(TypeError, match="cannot sum"):
        bx.sum_to_shape(keys, ())


def test_nothing_to_do_returns_the_array_itself():
    x = jnp.ones((2, 3))
    assert bx.broadcast_to(x, [2, 3]) is x
    assert bx.broadcast_arrays(x, 1.0)[0] is x
    with pytest.raises(ValueError, match="axes=1"):
        bx.broadcast_to(x, (2, 3), axes=1)


@pytest.mark.parametrize("x", [None, "text", jax.ShapeDtypeStruct((), BF16)])
def test_what_is_no_array_is_refused(x):
    with pytest.raises(TypeError, match="expected an array"):
        bx.broadcast_to(x, 2)


def test_expand_refuses_other_negative_sizes():
    with pytest.raises(ValueError, match="-1 on a new axis"):
        bx.expand(jnp.ones(3), (-1, 3))
    with pytest.raises(ValueError, match="negative size -2"):
        bx.expand(jnp.ones(3), (-2,))
    with pytest.raises(bx.BroadcastError):
        bx.expand(jnp.ones((2, 3)), (-1,))


@pytest.mark.parametrize(
    "other", [jax.ShapeDtypeStruct((2, 3), jnp.int8), np.ones((2, 3)), [[1, 2, 3], [4, 5, 6]]]
)
def test_any_partner_lends_its_shape_only(other):
    result = bx.broadcast_like(jnp.ones(3, BF16), other)
    assert (result.shape, result.dtype) == ((2, 3), BF16)


def test_core_axes():
    a, b = jnp.ones((5, 1, 3, 4)), jnp.ones((7, 4))
    assert bx.broadcast_arrays() == ()
    assert [x.shape for x in bx.broadcast_arrays(a, b, core_ndim=(2, 1))] == [
        (5, 7, 3, 4),
        (5, 7, 4),
    ]
    for core_ndim in (3, -1, (1,)):
        with pytest.raises(ValueError, match="core_ndim="):
            bx.broadcast_arrays(a, b, core_ndim=core_ndim)


def test_elementwise_returns_gradients_in_each_shape():
    @jax.custom_vjp
    def multiply(a, b):
        return a * b

    multiply.defvjp(lambda a, b: (a * b, (a, b)), lambda saved, g: (g * saved[1], g * saved[0]))
    a, b = normal((4, 1)), normal(3)
    got = jax.grad(lambda *xs: bx.elementwise(multiply)(*xs).sum(), (0, 1))(a, b)
    chex.assert_trees_all_close(got, (jnp.full((4, 1), b.sum()), jnp.full(3, a.sum())), rtol=1e-5)
    assert bx.elementwise(lambda a, b, *, label: label)(a, b, label="kept") == "kept"


def test_without_jit():
    with jax.disable_jit():
        got = pullback(lambda x: bx.broadcast_to(x, (2, 3)), jnp.ones(3), jnp.ones((2, 3)))
    np.testing.assert_array_equal(got, [2, 2, 2])
