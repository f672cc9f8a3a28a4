"""What `watch` costs a training loop, in time and in memory."""

import argparse
import resource
from contextlib import nullcontext
from functools import partial
from statistics import median

import jax
import jax.numpy as jnp
import optax

import broadax as bx

from . import models
from .timing import data, describe_machine, seconds


def mlp(rows, width, layers):
    def loss(weights, x):
        for w, b in weights:
            x = jnp.tanh(x @ w + b)
        return jnp.mean(x**2)

    layer = data((width, width), jnp.float32) / width, jnp.zeros(width)
    return loss, ([layer] * layers, data((rows, width), jnp.float32))


def transformer():
    model, tokens = models.Transformer(jnp.float32, 4, 32), jnp.ones((8, 48), int)
    loss = lambda parameters, tokens: model.apply(parameters, tokens).var()  # noqa: E731
    return loss, (model.init(jax.random.key(0), tokens), tokens)


MODELS = {"2-layer MLP": lambda: mlp(2048, 256, 2), "4-layer transformer": transformer}


def training(loss, args):
    """A function that takes so many Adam steps, and the state's array count."""
    optimizer, (parameters, *batch) = optax.adam(1e-4), args
    state = parameters, optimizer.init(parameters)

    @jax.jit
    def step(state, batch):
        value, gradients = jax.value_and_grad(loss)(state[0], *batch)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def run(steps, waiting=True):
        nonlocal state
        for _ in range(steps):
            state, value = step(state, batch)
            if waiting:
                float(value)
        float(value)

    return run, len(jax.tree.leaves(state))


def show_time(name, rounds, steps=10):
    run, arrays = training(*MODELS[name]())
    compiling, _ = seconds(lambda: run(2))
    with bx.watch("raise"):
        reading, _ = seconds(lambda: run(2))
    print(f"{name}, {arrays} arrays: {reading:.2f} s to read, beside {compiling:.2f} s to compile")
    for waiting, label in ((True, "reading each loss"), (False, f"reading each {steps}th")):
        pairs = []
        for turn in range(rounds):
            times = {}
            for watched in (True, False) if turn % 2 else (False, True):
                with bx.watch("raise") if watched else nullcontext():
                    times[watched] = seconds(partial(run, steps, waiting))[0] / steps
            pairs.append((times[False], times[True]))
        print(
            f"  {label:20} step {1e3 * median(a for a, _ in pairs):6.2f} ms  "
            f"watched {1e3 * median(b - a for a, b in pairs):+.2f} ms, "
            f"{median(b / a - 1 for a, b in pairs):+.1%}",
            flush=True,
        )


def show_eager():
    loss, args = mlp(8, 8, 2)
    for name, fn in (("loss", loss), ("gradient", jax.grad(loss))):
        best = lambda fn=fn: min(seconds(lambda: fn(*args))[0] for _ in range(50))  # noqa: E731
        plain = best()
        with bx.watch("raise"):
            print(f"tiny MLP's eager {name:9} {1e3 * plain:.2f} ms, watched {1e3 * best():.2f} ms")


def show_memory():
    run, _ = training(*mlp(8, 8, 2))
    peaks = []
    with bx.watch("raise"):
        for _ in range(10):
            run(1000)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print("peak MiB after each 1,000 watched steps:", *(f"{peak:.1f}" for peak in peaks))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    describe_machine()
    show_memory()  # first, while it sets the peak itself
    for name in MODELS:
        show_time(name, options.rounds)
    show_eager()


if __name__ == "__main__":
    main()
