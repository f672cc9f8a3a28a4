"""Ordinary Flax models, which know nothing of broadax, each with a batch and a loss."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn


class CNN(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), dtype=self.dtype)(x))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        return nn.Dense(10, dtype=self.dtype)(x.mean((1, 2)))


class Transformer(nn.Module):
    dtype: jnp.dtype
    layers: int = 2
    width: int = 64
    words: int = 100

    @nn.compact
    def __call__(self, tokens):
        mask = nn.combine_masks(
            nn.make_causal_mask(tokens), nn.make_attention_mask(tokens >= 0, tokens >= 0)
        )
        x = nn.Embed(self.words, self.width, dtype=self.dtype)(tokens)
        x += nn.Embed(tokens.shape[1], self.width, dtype=self.dtype)(jnp.arange(tokens.shape[1]))
        for _ in range(self.layers):
            y = nn.LayerNorm(dtype=self.dtype)(x)
            x += nn.MultiHeadDotProductAttention(4, dtype=self.dtype)(y, mask=mask)
            y = nn.Dense(4 * self.width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
            x += nn.Dense(self.width, dtype=self.dtype)(nn.gelu(y))
        return nn.Dense(self.words, dtype=self.dtype)(x)


class GRU(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, tokens):
        cell, outputs = nn.GRUCell(64, dtype=self.dtype), []
        state = jnp.zeros((len(tokens), 64), self.dtype)
        for x in nn.Embed(100, 64, dtype=self.dtype)(tokens.T):
            state, y = cell(state, x)
            outputs.append(y)
        return nn.Dense(100, dtype=self.dtype)(jnp.stack(outputs, 1))


class ScannedGRU(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(100, 64, dtype=self.dtype)(tokens)
        return nn.Dense(100, dtype=self.dtype)(nn.RNN(nn.GRUCell(64, dtype=self.dtype))(x))


def _problem(model, inputs, labels):
    """The loss, and its arguments. Parameters are float32, whatever the model computes in."""

    def loss(params, inputs, labels):
        logits = model.apply(params, inputs).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss, (jax.jit(model.init)(jax.random.key(0), inputs), inputs, labels)


def mlp(dtype, batch=2048):
    dense = partial(nn.Dense, dtype=dtype)
    model = nn.Sequential([dense(512), nn.relu, dense(512), nn.relu, dense(10)])
    inputs = jax.random.normal(jax.random.key(1), (batch, 784))
    return _problem(model, inputs, jax.random.randint(jax.random.key(2), (batch,), 0, 10))


def cnn(dtype, batch=64, side=32):
    images = jax.random.normal(jax.random.key(1), (batch, side, side, 3))
    return _problem(CNN(dtype), images, jax.random.randint(jax.random.key(2), (batch,), 0, 10))


def _text(model, batch, length, words=100):
    """Predicting the next token. Their frequencies follow Zipf's law, as in text."""
    frequencies = -jnp.log(jnp.arange(1.0, words + 1))
    tokens = jax.random.categorical(jax.random.key(1), frequencies, shape=(batch, length + 1))
    return _problem(model, tokens[:, :-1], tokens[:, 1:])


def transformer(dtype, batch=32, length=128, layers=2):
    return _text(Transformer(dtype, layers), batch, length)


def large_transformer(dtype):
    """With the depth, width and vocabulary of distilgpt2."""
    return _text(Transformer(dtype, 6, 768, 50257), 2, 128, 50257)


def distilgpt2(dtype, batch=4, length=128, checkpoints=False):
    """With its published weights, on English prose."""
    from examples import finetune_distilgpt2 as example  # only this needs the `pretrained` extra

    tokens = jnp.asarray(example.load_tokens()[: batch * (length + 1)]).reshape(batch, -1)
    loss = partial(example.loss, dtype=dtype, checkpoints=checkpoints)
    return loss, (example.load_weights(), tokens[:, :-1], tokens[:, 1:])


def unrolled_gru(dtype):
    return _text(GRU(dtype), 32, 32)


def scanned_gru(dtype):
    return _text(ScannedGRU(dtype), 32, 256)


def hot_embedding(dtype, lookups=65536):
    """A click model: nine lookups in ten go to 8 of its 10,000 rows."""
    keys = jax.random.split(jax.random.key(1), 4)
    hot, cold = (
        jax.random.randint(k, (lookups,), 0, n) for k, n in zip(keys[:2], (8, 10_000), strict=True)
    )
    items = jnp.where(jax.random.bernoulli(keys[2], 0.9, (lookups,)), hot, cold)
    model = nn.Sequential([nn.Embed(10_000, 32, dtype=dtype), nn.Dense(2, dtype=dtype)])
    return _problem(model, items, jax.random.bernoulli(keys[3], 0.1, (lookups,)).astype(int))
