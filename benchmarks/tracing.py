"""How long `fast` takes to trace and lower: with nothing to tile, and as a program grows."""

import gc

import jax
import jax.numpy as jnp

import broadax as bx

from .timing import describe_machine, seconds

LAYERS = 300


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def lowering(make, *args):
    """The best of three. `make` gives a new function each time, so that JAX traces it anew."""

    def once():
        gc.collect()
        return seconds(lambda: jax.jit(make()).lower(*args))[0]

    return min(once() for _ in range(3))


def network(activation):
    def loss(layers, x):
        for w, b in layers:
            x = activation(x @ w + b)
        return (x**2).mean()

    return loss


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
                stock, ours = (
                    lowering(lambda w=w, a=activation: w(network(a)), *args) for w in pair
                )
                ratios.append(f"{way} {ours / stock:.2f}")
            print(f"  {activation.__name__} {rows:6} x {width:4}: {', '.join(ratios)}", flush=True)
    for count in 30, 300:
        time = lowering(lambda count=count: reductions(count), array(5000, 3), array(6000, 3))
        print(f"{count} reductions of one pairwise array: {time:.2f} s")


if __name__ == "__main__":
    main()
