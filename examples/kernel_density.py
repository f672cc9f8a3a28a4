"""Fitting a kernel density to the 273,280 pixels of a photo, with and without `fast`.

Each step compares every pixel with every centre. Stock JAX stores those pairs; `fast` does not.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_sample_image

import broadax as bx

optimizer = optax.adam(0.02)


def loss(params, pixels):
    """The mean negative log density of the colours, under one Gaussian around each centre."""
    centres, log_widths = params
    distances = ((pixels[:, None] - centres) ** 2).sum(-1)
    logs = -0.5 * distances * jnp.exp(-2 * log_widths) - 3 * log_widths - 1.5 * jnp.log(2 * jnp.pi)
    return jnp.log(len(centres)) - jax.nn.logsumexp(logs, axis=1).mean()


def step(params, state, pixels):
    value, (moves, growths) = jax.value_and_grad(loss)(params, pixels)
    (moves, growths), state = optimizer.update((moves, growths), state)
    return optax.apply_updates(params, (moves / 20, growths * 10)), state, value


def compiled(fn, *args):
    """The program, and the scratch memory that it needs, in MiB."""
    program = jax.jit(fn).lower(*args).compile()
    return program, program.memory_analysis().temp_size_in_bytes / 2**20


def timed(program, *args):
    start = time.perf_counter()
    result = jax.block_until_ready(program(*args))
    return result, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--centres", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    draws = np.random.default_rng(0)
    colours = load_sample_image("china.jpg").reshape(-1, 3)
    # Colours are whole numbers. Without the jitter, a centre could shrink onto one of them.
    pixels = jnp.float32(draws.permutation(colours + draws.random(colours.shape)) / 256)
    params = pixels[-options.centres :], jnp.full(options.centres, -3.0, jnp.float32)
    state = optimizer.init(params)

    few = pixels[:16_384]
    print(f"One step on {len(few):,} pixels and {options.centres:,} centres")
    for name, fn in {"stock JAX": step, "broadax": bx.fast(step)}.items():
        program, memory = compiled(fn, params, state, few)
        runs = [timed(program, params, state, few) for _ in range(2)]
        (*_, value), seconds = min(runs, key=lambda run: run[1])
        print(f"  {name:10} {seconds:6.3f} s {memory:8,.0f} MiB   loss {value:.4f}")

    program, memory = compiled(bx.fast(step), params, state, pixels)
    stock = compiled(step, params, state, pixels)[1]
    print(f"All {len(pixels):,} pixels: {memory:,.0f} MiB, where stock JAX needs {stock:,.0f}")
    for number in range(options.steps):
        (params, state, value), seconds = timed(program, params, state, pixels)
        print(f"  step {number} {seconds:10.3f} s   loss {value:.4f}")


if __name__ == "__main__":
    main()
