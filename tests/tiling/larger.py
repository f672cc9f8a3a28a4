"""The random programs inside second derivatives, unrolled loops and networks on pairs.

Each is for judging memory, and takes the arguments of `programs.py`.
"""

import random

import jax
import jax.numpy as jnp

from tests.tiling import programs

EVERY = range(len(programs.INPUTS))


def shapes(seed, scale=1):
    i, j, k, wide = [(300, 400, 3, 5), (700, 200, 20, 2)][seed % 2]
    sizes = {"i": scale * i, "j": scale * j, "k": k, "l": wide}
    return [[sizes[a] for a in axes] for axes in programs.INPUTS]


def _loss(seed):
    return programs.loss_of(programs.program(seed))


def gradient(seed, fast):
    return jax.grad(fast(_loss(seed)), EVERY)


def hessian(seed, fast):
    """By a few parameters that scale the points, or times a vector."""

    def by_scales(x, *rest):
        return jax.hessian(fast(lambda scales: _loss(seed)(x * scales, *rest)))(x[0])

    def times_a_vector(x, *rest):
        return jax.jvp(jax.grad(fast(lambda x: _loss(seed)(x, *rest))), [x], [jnp.sin(x)])

    return [by_scales, times_a_vector][seed % 2]


def unrolled(seed, fast):
    def loss(x, *rest):
        for _ in range(3):
            x = x + jnp.tanh(_loss(seed)(x, *rest))
        return x.sum()

    return jax.grad(fast(loss), EVERY)


def concatenated(seed, fast):
    def loss(x, y, *_):
        rng, shape = random.Random(seed), (len(x), len(y), x.shape[1])
        sides = rng.choice(
            [
                lambda: [jnp.repeat(x[:, None], len(y), 1), jnp.tile(y[None], (len(x), 1, 1))],
                lambda: [jnp.broadcast_to(x[:, None], shape), jnp.broadcast_to(y, shape)],
                lambda: [jnp.broadcast_to(y, shape), x[:, None] - y, (x @ y.T)[..., None]],
            ]
        )
        h = jnp.concatenate(sides(), -1)
        h = h.reshape(-1, h.shape[-1]) if rng.random() < 0.3 else h
        for width in rng.choices([1, 8, 16, 40], k=rng.randint(1, 3)):
            weights = jnp.resize(y, (h.shape[-1], width))
            h = rng.choice(programs.UNARY[:4])(h @ weights)
        return jnp.sin(rng.choice(programs.REDUCTIONS[:7])(h.reshape(*shape[:2], -1), 1)).sum()

    return jax.grad(fast(loss), (0, 1))


KINDS = {fn.__name__: fn for fn in (gradient, hessian, unrolled, concatenated)}


def under_fast(kind, seed, fast):
    """With `fast` outside the derivative for some seeds, and inside for the others."""
    return KINDS[kind](seed, fast) if seed // 2 % 2 else fast(as_stock(kind, seed))


def as_stock(kind, seed):
    return KINDS[kind](seed, lambda fn: fn)
