"""How long `fast` takes to trace and lower: with nothing to tile, and as a program grows."""

import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx

from .timing import describe_machine, seconds

LAYERS = 300


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def lowering(makers, *args):
    """For each, the best of five turns. Each gives a new function, so that JAX traces it anew."""

    def once(make):
        gc.collect()
        return seconds(lambda: jax.jit(make()).lower(*args))[0]

    return np.min([list(map(once, makers)) for _ in range(5)], axis=0)


def network(activation, wrap):
    def loss(layers, x):
        for w, b in layers:
            x = activation(x @ w + b)
        return (x**2).mean()

    return wrap(loss)


def reductions(count):
    def fn(x, y):
        d = ((x[:, None] - y) ** 2).sum(-1)
        return [jnp.exp(-d * (i + 1)).sum(i % 2) for i in range(count)]

    return bx.fast(fn)


WAYS = {
    "forward": (lambda f: f, bx.fast),
    "gradient inside": (jax.grad, lambda f: bx.fast(jax.grad(f))),
    "gradient outside": (jax.grad, lambda f: jax.grad(bx.fast(f))),
}


def main():
    describe_machine()
    print(f"{LAYERS} layers, time over stock JAX's")
    for activation in jnp.tanh, jax.nn.gelu:
        for rows, width in (32, 64), (4096, 1024), (65_536, 1024):
            args = [(array(width, width), array(width))] * LAYERS, array(rows, width)
            ratios = []
            for way, pair in WAYS.items():
                stock, ours = lowering([partial(network, activation, w) for w in pair], *args)
                ratios.append(f"{way} {ours / stock:.2f}")
            print(f"  {activation.__name__} {rows:6} x {width:4}: {', '.join(ratios)}", flush=True)
    makers = [partial(reductions, count) for count in (30, 300)]
    few, many = lowering(makers, array(5000, 3), array(6000, 3))
    print(f"30 and 300 reductions of one pairwise array: {few:.2f} and {many:.2f} s")


if __name__ == "__main__":
    main()
