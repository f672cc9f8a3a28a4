"""Train a small bfloat16 CNN on scikit-learn's digits, with broadax's broadcast and with JAX's."""

import timeit
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import broadax as bx

TRAIN, BATCH, STEPS = 1500, 500, 150
digits = load_digits()
images, labels = jnp.float32(digits.images[..., None] / 16), jnp.int32(digits.target)


def initial_layers():
    rng = np.random.default_rng(0)
    return [
        (jnp.float32(rng.normal(0, (2 / np.prod(shape[:-1])) ** 0.5, shape)), jnp.zeros(shape[-1]))
        for shape in [(3, 3, 1, 16), (3, 3, 16, 16), (8 * 8 * 16, 10)]
    ]


def predict(layers, x, broadcast_to, dtype):
    (*convolutions, (weights, last_bias)), x = jax.tree.map(lambda a: a.astype(dtype), (layers, x))
    for kernel, bias in convolutions:
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + broadcast_to(bias, x.shape))
    x = x.reshape(len(x), -1) @ weights
    return (x + broadcast_to(last_bias, x.shape)).astype(jnp.float32)


@partial(jax.jit, static_argnums=(3, 4))
def step(layers, x, y, broadcast_to, dtype=jnp.bfloat16):
    def loss(layers):
        log_probabilities = jax.nn.log_softmax(predict(layers, x, broadcast_to, dtype))
        return -log_probabilities[jnp.arange(len(y)), y].mean()

    grads = jax.grad(loss)(layers)
    return jax.tree.map(lambda p, g: p - 0.1 * g, layers, grads), grads


batch = images[:BATCH], labels[:BATCH]
_, reference = step(initial_layers(), *batch, jnp.broadcast_to, jnp.float32)

rivals = {"broadax": bx.broadcast_to, "stock JAX": jnp.broadcast_to}
first_steps = {name: partial(step, initial_layers(), *batch, fn) for name, fn in rivals.items()}
times = {name: [] for name in rivals}
for _ in range(50):  # in turns, so that both see the same noise
    for name, run in first_steps.items():
        times[name].append(timeit.timeit(lambda run=run: jax.block_until_ready(run()), number=1))

print("           bias gradients' error against float32   step time   test accuracy")
for name, broadcast_to in rivals.items():
    errors = "".join(
        f"{np.linalg.norm(got - exact) / np.linalg.norm(exact):12.2%}"
        for (_, got), (_, exact) in zip(first_steps[name]()[1], reference, strict=True)
    )
    layers = initial_layers()
    for i in range(STEPS):
        rows = slice(i * BATCH % TRAIN, i * BATCH % TRAIN + BATCH)
        layers, _ = step(layers, images[rows], labels[rows], broadcast_to)
    guesses = predict(layers, images[TRAIN:], broadcast_to, jnp.bfloat16).argmax(-1)
    accuracy = float((guesses == labels[TRAIN:]).mean())
    print(f"{name:12}{errors}{1e3 * min(times[name]):9.1f} ms{accuracy:16.1%}")
