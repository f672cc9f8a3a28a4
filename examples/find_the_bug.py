"""A regression that trains without an error and learns nothing. The audit finds out why."""

import jax
import jax.numpy as jnp

import broadax as bx

x = jax.random.normal(jax.random.key(0), (256, 3))
y = x @ jnp.array([1.0, -2.0, 0.5]) + 3
start = {"weights": jnp.zeros((3, 1)), "bias": jnp.zeros(1)}


def predict(params, x):
    return x @ params["weights"] + params["bias"]


def buggy_loss(params, x, y):
    return jnp.mean((predict(params, x) - y) ** 2)


@bx.strict  # raises if the bug ever comes back
def fixed_loss(params, x, y):
    return jnp.mean((predict(params, x).squeeze(-1) - y) ** 2)


def train(loss):
    params, gradient = start, jax.jit(jax.grad(loss))
    for _ in range(200):
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient(params, x, y))
    return [round(weight, 2) for weight in params["weights"].ravel().tolist()]


print(f"weights learned with the bug: {train(buggy_loss)}\n")
print(bx.audit(jax.grad(buggy_loss), start, x, y))
print(f"\nweights learned after the fix: {train(fixed_loss)}")
