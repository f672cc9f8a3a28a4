"""Two ways to make a Pallas kernel broadcast. The kernel itself needs operands of one shape."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

import broadax as bx


def multiply(a, b):
    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = a_ref[...] * b_ref[...]

    out = jax.ShapeDtypeStruct(a.shape, a.dtype)
    return pl.pallas_call(kernel, out_shape=out, interpret=jax.default_backend() == "cpu")(a, b)


# 1. Write the rule for operands of one shape, and wrap the result in `elementwise`.
@jax.custom_vjp
def same_shape(a, b):
    return multiply(a, b)


same_shape.defvjp(
    lambda a, b: (multiply(a, b), (a, b)),
    lambda saved, g: (multiply(g, saved[1]), multiply(g, saved[0])),
)
wrapped = bx.elementwise(same_shape)


# 2. Broadcast inside the rule, and finish with `sum_like`. This saves only the small operands.
@jax.custom_vjp
def by_hand(a, b):
    return multiply(*bx.broadcast_arrays(a, b))


def backward(saved, g):
    a, b = saved
    return bx.sum_like(by_hand(g, b), a), bx.sum_like(by_hand(g, a), b)


by_hand.defvjp(lambda a, b: (by_hand(a, b), (a, b)), backward)

x, scale = jax.random.normal(jax.random.key(0), (64, 128)), jnp.linspace(1, 2, 128)


def gradients(fn):
    return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(x, scale)


for name, fn in [("elementwise", wrapped), ("sum_like", by_hand)]:
    got = gradients(fn)
    for ours, stock in zip(got, gradients(jnp.multiply), strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-4)
    print(f"{name}: gradients of shapes {got[0].shape} and {got[1].shape} match stock JAX's")
