"""Times attention and sums over pairs under masks, against the same under `fast` with no mask."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import dot_product_attention

import broadax as bx

from .pairwise import squared_distances
from .timing import data, describe_machine, race, seconds, show

WINDOW, DOCUMENTS = 1024, 16


def documents(length, count=DOCUMENTS):
    """The number of each token's document. Their lengths are random."""
    starts = np.random.default_rng(0).choice(length, count - 1, replace=False)
    return np.searchsorted(np.sort(starts), np.arange(length), "right").astype(np.int32)


def in_documents(q, k, v, ids):
    return dot_product_attention(q, k, v, mask=(ids[:, :, None] == ids[:, None])[:, None])


def with_sinks(q, k, v, _):
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(q.shape[1])
    return dot_product_attention(q, k, v, mask=(j <= i) & ((i - j < WINDOW) | (j < 4)))


ATTENTION = {
    "no mask": lambda q, k, v, _: dot_product_attention(q, k, v),
    "causal": lambda q, k, v, _: dot_product_attention(q, k, v, is_causal=True),
    "window": lambda q, k, v, _: dot_product_attention(
        q, k, v, is_causal=True, local_window_size=(WINDOW - 1, 0)
    ),
    "window and sinks": with_sinks,
    "documents": in_documents,
}


def _potential(keep, x):
    i = jnp.arange(len(x))
    return jnp.where(keep(i[:, None] - i), jax.lax.rsqrt(squared_distances(x, x) + 0.01), 0).sum()


PAIRS = {
    "no mask": lambda x: jax.lax.rsqrt(squared_distances(x, x) + 0.01).sum(),
    "each pair once": partial(_potential, lambda gap: gap < 0),
    "a band": partial(_potential, lambda gap: abs(gap) < WINDOW),
}


def loss_of(attention):
    return lambda *args: (attention(*args).astype(jnp.float32) ** 2).sum()


def compare(title, functions, args):
    built = {
        name: seconds(lambda fn=fn: jax.jit(fn).lower(*args).compile())
        for name, fn in functions.items()
    }
    times = race({name: partial(program, *args) for name, (_, program) in built.items()})
    print(title)
    for name, (compiling, _) in built.items():
        ratio = times[name] / times["no mask"]
        show(
            f"  {name}", f"{1e3 * times[name]:8.0f} ms  {ratio:.2f}  compiled in {compiling:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--outside", action="store_true", help="take the derivative outside")
    options = parser.parse_args()
    describe_machine()

    def derived(loss, count):
        derive = partial(jax.value_and_grad, argnums=range(count))
        return derive(bx.fast(loss)) if options.outside else bx.fast(derive(loss))

    q = data((1, options.tokens, options.heads, 64), np.float32)
    args = q, q[:, ::-1] / 2, q[..., ::-1], jnp.asarray(documents(options.tokens)[None])
    losses = {name: derived(loss_of(fn), 3) for name, fn in ATTENTION.items()}
    compare(f"The value and gradient of attention, float32{list(q.shape)}", losses, args)
    points = data((2 * options.tokens, 3), np.float32)
    losses = {name: derived(fn, 1) for name, fn in PAIRS.items()}
    compare(f"Those of a potential, float32{list(points.shape)}", losses, [points])


if __name__ == "__main__":
    main()
