"""Pairwise programs of two point sets, and comparing a transformed one with stock JAX."""

import re
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import broadax as bx
from tests.oracles import normal, quick_jit, scratch, wide

X, Y = normal((53, 3), seed=1), normal((47, 3), seed=2)
tiled = partial(bx.fast, max_bytes=4096)
CANCELLING = 1000
"""A row may be so many times smaller than the terms that it is the sum of."""


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def kernel(x, y):
    return jnp.exp(-distances(x, y))


def density(x, y):
    return jnp.log(kernel(x, y).sum(1)).sum()


def points(count, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((count, 3), dtype)


def loss_of(fn):
    def loss(*args):
        return sum(jnp.sin(x / 9).sum() for x in jax.tree.leaves(fn(*args)))

    return loss


def assert_same(got, expected, tolerance=2e-5):
    """Within `tolerance` of the largest element, and `CANCELLING` times that of the row's largest.

    Each element of a vector is a row.
    """
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = wide(a), wide(b)
        sizes = np.abs(np.nan_to_num(b, posinf=0, neginf=0))
        rows = sizes.max(-1, initial=0, keepdims=True) if b.ndim > 1 else sizes
        scale = np.minimum(sizes.max(initial=0), CANCELLING * np.where(rows, rows, np.inf))
        scale = np.where(scale, scale, 1e-100)
        np.testing.assert_allclose(a / scale, b / scale, rtol=0, atol=tolerance)


def assert_as_stock(fn, *args, fast=tiled, tolerance=2e-5):
    """Its values, and its gradients by all arguments on either side of `fast`."""
    gradient = partial(jax.grad, argnums=range(len(args)))

    def both(*args):
        return fn(*args), gradient(loss_of(fn))(*args)

    expected = quick_jit(both)(*args)
    assert_same(jax.jit(fast(both))(*args), expected, tolerance)
    assert_same(jax.jit(gradient(fast(loss_of(fn))))(*args), expected[1], tolerance)


def gradients_of(fn, count):
    """By `count` arguments, on either side of `fast`."""
    gradient = partial(jax.grad, argnums=range(count))
    return bx.fast(gradient(loss_of(fn))), gradient(bx.fast(loss_of(fn)))


def most_scratch(fn, *args):
    return max(scratch(gradient, *args) for gradient in gradients_of(fn, len(args)))


def largest_array(fn, *args):
    """The most elements of any array in its gradients as they are lowered. Nothing is compiled."""
    return max(largest_in(gradient, *args) for gradient in gradients_of(fn, len(args)))


def largest_in(fn, *args):
    shapes = set(re.findall(r"tensor<([\dx]+)x\D", jax.jit(fn).lower(*args).as_text()))
    return max(prod(map(int, shape.split("x"))) for shape in shapes)


def forces(x, y):
    d = x[:, None] - y
    return (d / (jnp.linalg.norm(d, axis=-1, keepdims=True) ** 3 + 1)).sum(1)


def components(x, y):
    d = x[:, None] - y
    return (jnp.arctan2(d[..., 0], d[..., 1]) * jnp.cross(d, y)[..., 2]).sum(1)


def sinkhorn_step(x, y):
    scores = -distances(x, y)
    scores -= jax.nn.logsumexp(scores, 0)
    return jax.nn.softmax(scores, 1) @ y


def attention(x, y):
    q, k = (jnp.stack([jnp.tile(v, 2), jnp.tile(-v, 2)], 1)[None] for v in (x, y))
    return jax.nn.dot_product_attention(q, k, k)


def full_covariance(x, y):
    root = jnp.tril(y[:3]) + 3 * jnp.eye(3)
    logpdf = partial(jax.scipy.stats.multivariate_normal.logpdf, x, cov=root @ root.T)
    return jax.nn.logsumexp(jax.vmap(logpdf)(y), 0)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, x), lambda x, g: (jnp.where(x < 2, g, 0),))


@jax.custom_vjp
def opaque_density(x, y):
    return density(x, y)


opaque_density.defvjp(
    lambda x, y: (density(x, y), (x, y)),
    lambda points, g: jax.vjp(density, *points)[1](2 * g),
)

WEIGHTS = np.float32([1, 2, 3])

PROGRAMS = {
    "density": density,
    "forces": forces,
    "components": components,
    "both axes": lambda x, y: ((k := kernel(x, y)).mean(0), k.sum(1), k.max()),
    "Chamfer": lambda x, y: distances(x, y).min(0).mean() + distances(x, y).min(1).mean(),
    "Chebyshev": lambda x, y: jnp.abs(x[:, None] - y).max(-1).sum(0),
    "nearest": lambda x, y: (y[distances(x, y).argmin(1)], x[kernel(x, y).argmax(0)]),
    "closest pair": lambda x, y: (
        x[distances(x, y).argmin() // len(y)] + y[kernel(y, x).argmax(0)].sum()
    ),
    "flattened": lambda x, y: jax.nn.logsumexp(-distances(x, y).ravel()),
    "repeated": lambda x, y: jnp.sin(jnp.repeat(x, len(y), 0) - jnp.tile(y, (len(x), 1))).sum(0),
    "nearest three": lambda x, y: lax.top_k(-distances(x, y), 3)[0],
    "median": lambda x, y: jnp.sort(distances(x, y), 1)[:, 20],
    "any and all": lambda x, y: x[:, 0] * ((d := distances(x, y)) < 1).any(1) * (d < 20).all(1),
    "each pair once": lambda x, y: jnp.triu(kernel(x, x), 1).sum(),
    "no diagonal": lambda x, y: (1 / jnp.where(jnp.eye(len(x)), 1, distances(x, x) + 1)).sum(1),
    "transposed": lambda x, y: ((k := jnp.sin(x[:, None, 0] - x[:, 1])) * k.T**2).sum(1),
    "softmax both ways": sinkhorn_step,
    "by matmuls": lambda x, y: jnp.exp(x @ y.T / 4).T @ x,
    "by wider matmuls": lambda x, y: jnp.tanh(jnp.tile(x, 3) @ jnp.tile(y, 3).T) @ jnp.tile(y, 2),
    "a quadratic form": lambda x, y: x[:, 0] @ kernel(x, y) @ y[:, 0],
    "attention": attention,
    "by vmap": jax.vmap(lambda p, y: jax.vmap(lambda q: jnp.sin(p @ q))(y).sum(), (0, None)),
    "by tile": lambda x, y: jnp.sin(jnp.tile(x[:, None], (1, len(y), 1)) - y).sum(1),
    "by broadax": lambda x, y: bx.sum_like(jnp.sin(bx.broadcast_left(y, len(x)) - x[:, None]), y),
    "picked": lambda x, y: jnp.take_along_axis(kernel(x, y), jnp.arange(len(x))[:, None] % 9, 1),
    "full covariance": full_covariance,
    "jit with constants": lambda x, y: jax.jit(lambda d: d * WEIGHTS)(x[:, None] - y).max(1),
    "custom_jvp": lambda x, y: jax.nn.softplus(jax.nn.relu(x[:, None] - y)).sum(1),
    "custom_vjp inside": lambda x, y: clipped(distances(x, y)).sum(1),
    "custom_vjp around": opaque_density,
    "checkpoint": jax.checkpoint(density),
    "by FFT": lambda x, y: jnp.fft.irfft(jnp.fft.rfft(x, 4)[:, None] * jnp.fft.rfft(y, 4)).max(1),
    "complex": lambda x, y: jnp.abs(jnp.exp(1j * x @ y.T).sum(0)),
}
