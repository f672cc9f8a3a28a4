"""Chains with an axis along which nothing interacts: layers, scans, random bits, factorisations."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import gelu, relu, silu, softmax

F32 = jnp.float32


def squared(y):
    return (y.astype(F32) ** 2).mean()


def feed_forward(x, up, down):
    return squared(gelu(x @ up) @ down)


def gated(x, gate, up, down):
    return squared(x + (silu(x @ gate) * (x @ up)) @ down)


def experts(x, up, down, router):
    each = jnp.einsum("tef,efd->ted", gelu(jnp.einsum("td,edf->tef", x, up)), down)
    return squared(jnp.einsum("te,ted->td", softmax(x @ router), each))


def on_pairs(x, first, second):
    n = len(x)
    pairs = jnp.concatenate([jnp.repeat(x[:, None], n, 1), jnp.tile(x[None], (n, 1, 1))], -1)
    return (relu(pairs @ first) @ second).max(1).sum()


def clipped(x, first, second):
    """The sum of each example's gradient, clipped by its norm over both layers."""

    def own(x):
        return jax.grad(lambda w: squared(jnp.tanh(x @ w[0]) @ w[1] - x))((first, second))

    each = jax.vmap(own)(x)
    norms = jnp.sqrt(sum((g**2).sum((1, 2)) for g in each))
    return [jnp.einsum("b,bij->ij", jnp.minimum(1, 0.1 / norms), g) for g in each]


def by_scan(decay, push):
    def step(h, given):
        return (h := given[0] * h + given[1]), h

    return lax.scan(step, jnp.zeros_like(push[0]), (decay, push))[1]


def by_associative_scan(decay, push):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (decay, push))[1]


def state_space(scan, dt, x, a, b, c):
    states = scan(jnp.exp(-abs(dt)[..., None] * abs(a)), (dt * x)[..., None] * b[:, :, None])
    return squared(jnp.einsum("tbdn,tbn->tbd", states, c))


def sampled(h, w):
    return jax.random.categorical(jax.random.key(0), h @ w)


def with_dropout(q, k, v):
    weights = softmax((q @ k.mT).astype(F32) / 8).astype(v.dtype)
    keep = jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape)
    return squared(jnp.where(keep, weights / 0.9, 0) @ v)


def convolved(images, first, second):
    conv = partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    hidden = relu(conv(images, first))
    pooled = lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return squared(conv(pooled, second).mean((1, 2)))


def kernel(x, y):
    return jnp.exp(-((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1))


def factorised(x, y):
    """The likelihoods of many small Gaussian processes."""
    root = jnp.linalg.cholesky(kernel(x, x) + jnp.eye(x.shape[1]))
    white = jax.scipy.linalg.solve_triangular(root, y[..., None], lower=True)
    return (white**2).sum() / 2 + jnp.log(jnp.diagonal(root, 0, 1, 2)).sum()


def solved(x, y):
    return squared(jnp.linalg.solve(kernel(x, x) + jnp.eye(x.shape[1]), y[..., None]))


def variances(root, x, new):
    root = jnp.tril(root) / len(x) + jnp.eye(len(x))
    return (jax.scipy.linalg.solve_triangular(root, kernel(x, new), lower=True) ** 2).sum(0)


def llama(weights, tokens):
    """The loss of a Llama-shaped model with heads of 128 features, and checkpointed blocks."""

    def normed(x):
        return (x * lax.rsqrt((x.astype(F32) ** 2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)

    def turned(x):
        angles = jnp.arange(len(x))[:, None, None] * 1e4 ** -(jnp.arange(64) / 64)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    @jax.checkpoint
    def block(x, own):
        q, k, v = ((normed(x) @ own[name]).reshape(len(x), -1, 128) for name in "qkv")
        attended = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
        h = normed(x := x + attended.reshape(x.shape) @ own["out"])
        return x + (silu(h @ own["gate"]) * (h @ own["up"])) @ own["down"]

    x = reduce(block, weights["blocks"], weights["words"][tokens])
    logs = jax.nn.log_softmax((normed(x) @ weights["head"]).astype(F32))
    return -jnp.take_along_axis(logs[:-1], tokens[1:, None], 1).mean()
