import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax import lax
from jax.experimental import checkify

import broadax as bx
from tests.oracles import BF16, assert_rounded_once, exact_sum, normal, placements, pullback, wide


@given(placements())
def test_broadcast_and_sum_are_each_others_transpose(case):
    small, large, axes = case
    x, g = normal(small), normal(large)
    got = pullback(lambda x: bx.broadcast_to(x, large, axes=axes), x, g)
    np.testing.assert_allclose(got, exact_sum(g, small, axes), atol=1e-5, strict=False)
    assert got.shape == small
    got = pullback(lambda g: bx.sum_to_shape(g, small, axes=axes), g, x)
    np.testing.assert_array_equal(got, bx.broadcast_to(x, large, axes=axes), strict=True)


def ours(x):
    return bx.sum_to_shape(jnp.sin(bx.broadcast_to(x, (2, 3, 4)) * normal((2, 3, 4))), (3, 1))


def stock(x):
    return jnp.sin(jnp.broadcast_to(x, (2, 3, 4)) * normal((2, 3, 4))).sum((0, 2))[:, None]


def scalar(f):
    return lambda x: f(x).sum()


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(scalar(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": jax.hessian,
    "third order": lambda f: jax.jit(jax.jacrev(jax.jacfwd(jax.jacrev(f)))),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "linear_transpose": lambda f: lambda x: jax.linear_transpose(jax.linearize(f, x)[1], x)(x),
    "scan": lambda f: jax.grad(lambda x: lax.scan(lambda c, _: (f(c), 0), x, length=2)[0].sum()),
    "cond": lambda f: jax.grad(lambda x: lax.cond(x.sum() > -9, f, jnp.cos, x).sum()),
    "checkpoint": lambda f: jax.grad(scalar(jax.checkpoint(f))),
    "checkify": lambda f: (
        lambda x: checkify.checkify(jax.grad(scalar(f)), checkify.all_checks)(x)[1]
    ),
    **{
        f"vmap of grad, axis {axis}": lambda f, axis=axis: (
            lambda x: jax.vmap(jax.grad(scalar(f)), axis)(jnp.stack([x, 2 * x], axis))
        )
        for axis in range(3)
    },
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_agree_with_stock_jax(name):
    transform, x = TRANSFORMS[name], normal((3, 1))
    chex.assert_trees_all_close(transform(ours)(x), transform(stock)(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("axis", range(4))
def test_vmap_of_a_sum_on_any_axis(axis):
    x = normal((2, 3, 4, 5))
    rest = np.moveaxis(wide(x), axis, 0)
    got = jax.vmap(lambda x: bx.sum_to_shape(x, x.shape[1], axes=1), axis)(x)
    np.testing.assert_allclose(got, rest.sum((1, 3)), atol=1e-5)


BROADCASTS = {
    "broadcast_to": lambda b, x: bx.broadcast_to(b, x.shape),
    "expand": lambda b, x: bx.expand(b, (*x.shape[:-1], -1)),
    "broadcast_like": bx.broadcast_like,
    "broadcast_left": lambda b, x: bx.broadcast_left(b, x.shape[:-1]),
    "broadcast_arrays": lambda b, x: bx.broadcast_arrays(b, x)[0],
    "elementwise": bx.elementwise(lax.add),
}


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("name", BROADCASTS)
def test_narrow_gradients_are_rounded_once(name, dtype):
    g, bias = normal((32, 32, 32, 16), dtype), jnp.zeros(16, dtype)
    with jax.allow_f16_reductions(False):
        assert_rounded_once(
            pullback(lambda b: BROADCASTS[name](b, g), bias, g), exact_sum(g, (16,))
        )
        (got,) = jax.linear_transpose(lambda b: BROADCASTS["broadcast_to"](b, g), bias)(g)
    assert_rounded_once(got, exact_sum(g, (16,)))


@pytest.mark.parametrize(
    ("shape", "cotangent", "expected"),
    [
        ((1,), np.array([[256], [1], [1], [-256]], BF16), 2),
        ((1,), np.full((1600, 1), 0.1, BF16), 160),
        ((16,), np.ones((32, 32, 32, 16), BF16), 32768),
        ((4, 1), np.ones((4, 0), np.float32), 0),
        ((), np.ones((2, 3), np.float32), 6),
        ((1, 2, 1, 4), np.ones((1, 2, 3, 4), np.float32), 3),
        ((2,), np.full((3, 2), 1 + 1j, np.complex64), 3 + 3j),
        ((2,), np.ones((64, 2), jnp.float8_e4m3fn), 64),
    ],
)
def test_known_gradients(shape, cotangent, expected):
    x = jnp.zeros(shape, cotangent.dtype)
    got = pullback(lambda x: bx.broadcast_to(x, cotangent.shape), x, jnp.asarray(cotangent))
    np.testing.assert_array_equal(got, np.full(shape, expected, cotangent.dtype), strict=True)


def test_a_python_scalars_gradient_stays_weak():
    got = jax.grad(lambda x: bx.broadcast_to(x, (2, 3)).sum())(1.0)
    assert got == 6
    assert got.weak_type == jax.grad(lambda x: jnp.broadcast_to(x, (2, 3)).sum())(1.0).weak_type


def test_gradient_through_a_change_of_dtype():
    got = jax.grad(lambda x: 3 * bx.sum_to_shape(x, (), dtype=jnp.float32))(jnp.ones(4, BF16))
    np.testing.assert_array_equal(got, np.full(4, 3, BF16), strict=True)


def test_integer_operands_beside_differentiated_ones():
    def loss(x, counts):
        total = bx.sum_to_shape(bx.broadcast_to(counts, (2, 3)), 3)
        return (x * total.astype(x.dtype)).sum()

    got, _ = jax.grad(loss, (0, 1), allow_int=True)(jnp.ones(3), jnp.arange(3))
    np.testing.assert_array_equal(got, [0, 2, 4])
