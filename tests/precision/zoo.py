"""Unmodified CNNs and transformers in linen and Equinox, as a gradient function and arguments."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks import models
from tests.oracles import BF16, normal

TOKENS = jax.random.randint(jax.random.key(0), (16, 32), 0, 4)


def _linen(problem, **sizes):
    def build(dtype):
        loss, args = problem(dtype, **sizes)
        return jax.grad(loss), args

    return build


def loss_of(output):
    return jnp.mean((output.astype(jnp.float32) - 1) ** 2)


class EqxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    attend: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.embed = eqx.nn.Embedding(4, 32, key=key)
        self.norm = eqx.nn.LayerNorm(32)
        self.attend = eqx.nn.MultiheadAttention(2, 32, use_output_bias=True, key=key)
        self.mlp = eqx.nn.MLP(32, 8, 32, 1, key=key)

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        y = jax.vmap(self.norm)(x)
        return jax.vmap(self.mlp)(x + self.attend(y, y, y, mask=jnp.tri(len(x), dtype=bool)))


def _eqx_cnn(key):
    conv, layer = eqx.nn.Conv2d, eqx.nn.Lambda
    return eqx.nn.Sequential(
        [conv(3, 8, 3, key=key), eqx.nn.GroupNorm(2, 8), layer(jnp.tanh), conv(8, 8, 3, key=key)]
    )


def _equinox(make, x):
    def build(dtype):
        args = jax.tree.map(
            lambda a: a.astype(BF16).astype(dtype) if eqx.is_inexact_array(a) else a,
            (make(jax.random.key(0)), x),
        )
        return eqx.filter_grad(lambda m, x: loss_of(jax.vmap(m)(x))), args

    return build


MODELS = {
    "linen cnn": _linen(models.cnn, batch=16),
    "linen transformer": _linen(models.transformer, batch=16, length=32, layers=1),
    "equinox cnn": _equinox(_eqx_cnn, normal((16, 3, 24, 24))),
    "equinox transformer": _equinox(EqxTransformer, TOKENS),
}
