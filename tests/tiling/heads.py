"""Losses on the result of a wide matmul, as people write them: `(h, w, labels)` to a scalar."""

import jax
import jax.numpy as jnp
import optax

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def plain(h, w, labels):
    return cross_entropy((h @ w.T).astype(jnp.float32), labels).mean()


def one_hot(h, w, labels):
    """An explicit mesh allows no plain gather along a sharded vocabulary."""
    logits = (h @ w.T).astype(jnp.float32)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, len(w))).mean()


def indexed(h, w, labels):
    scores = jax.nn.log_softmax((h @ w.T).reshape(labels.size, -1))
    return -scores[jnp.arange(labels.size), labels.ravel()].mean()


def masked_and_capped(h, w, labels):
    scores, counts = 30 * jnp.tanh((h @ w.T + w[:, 0]) / 30), labels % 5 > 0
    picked = jnp.take_along_axis(jax.nn.log_softmax(scores), labels[..., None], -1)
    return -(picked[..., 0] * counts).sum() / counts.sum()


def smoothed(h, w, labels):
    """It normalises twice, and has a z-loss."""
    scores, targets = h @ w.T, optax.smooth_labels(jax.nn.one_hot(labels, len(w)), 0.1)
    loss = optax.softmax_cross_entropy(jax.nn.log_softmax(scores), targets)
    return (loss + 1e-2 * jax.nn.logsumexp(scores, -1) ** 2).mean()


def shifted(h, w, labels):
    return cross_entropy(30 * jnp.tanh((h @ w.T + w[:, 0]) / 30)[:, :-1], labels[:, 1:]).mean()


def flattened(h, w, labels):
    logits = (h @ w.T).astype(jnp.float32)[:, :-1].reshape(-1, len(w))
    return cross_entropy(logits, labels[:, 1:].ravel()).mean()


def focal(h, w, labels):
    loss = cross_entropy(h @ w.T, labels)
    return ((1 - jnp.exp(-loss)) ** 2 * loss).mean()


HEADS = plain, indexed, masked_and_capped, smoothed, shifted, focal


def two_sided(a, b):
    scores, labels = a @ b.T, jnp.arange(len(a))
    return (cross_entropy(scores, labels) + cross_entropy(scores.T, labels)).mean()


def two_sided_by_diagonals(a, b):
    return -sum(jnp.diag(jax.nn.log_softmax(a @ b.T, axis)) for axis in (0, 1)).mean()


def sigmoid_pairs(a, b):
    return -jax.nn.log_sigmoid((2 * jnp.eye(len(a)) - 1) * (a @ b.T - 1)).mean()


CONTRASTIVE = two_sided, two_sided_by_diagonals, sigmoid_pairs
