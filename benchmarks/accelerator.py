"""Checks and times `fast`, `precise` and the sums on JAX's default device, as a Markdown table.

It is sized for one GPU or TPU with 16 GiB. The exit status is 1 if a result of broadax's is wrong.
"""

import argparse
import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import broadax as bx

from . import models
from .matmuls import both, chunked, contrastive, head
from .summing import gradient_of
from .timing import data, race

BF16, GIB = jnp.bfloat16, 2**30
CHUNKS = 8, 32
"""A loop by hand is tried with each of these many steps."""


class Problem(NamedTuple):
    what: str
    args: tuple
    rivals: dict[str, Callable]
    ours: dict[str, Callable]
    reference: object
    """The right result."""


def in_float32(fn, args):
    """The result of `fn` in true float32, without the TF32 or bfloat16 passes of a matmul."""
    args = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == BF16 else x, args)
    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(fn)(*args))


def draw(seed, *shape, dtype=np.float32):
    """Rows of about unit length, drawn on the host, so that nothing is compiled for them."""
    x = np.random.default_rng(seed).standard_normal(shape, np.float32) / shape[-1] ** 0.5
    return jnp.asarray(x.astype(dtype))


def in_chunks(fn, count, x):
    """`fn` on `count` chunks of rows in turn. The backward pass computes each again."""
    return lax.map(jax.checkpoint(fn), x.reshape(count, -1, *x.shape[1:]))


def tiling(what, args, fn, by_hand, shrink, derive=None):
    """A problem for `fast`. `by_hand` takes a number of chunks, and then the arguments."""
    fast = partial(bx.fast, max_bytes=None if shrink == 1 else GIB // shrink**2)
    whole = derive(fn) if derive else fn
    rivals = {"stock JAX": whole} | {f"by hand, {n} chunks": partial(by_hand, n) for n in CHUNKS}
    ours = {"`fast`": fast(whole)} | (
        {"`fast`, gradient outside": derive(fast(fn))} if derive else {}
    )
    return Problem(what, args, rivals, ours, in_float32(partial(by_hand, max(CHUNKS)), args))


def language_head(shrink):
    tokens, width, words = 16_384 // shrink, 2048 // shrink, 65_536 // shrink
    labels = jnp.asarray(np.random.default_rng(0).integers(words, size=tokens, dtype=np.int32))
    args = (
        draw(1, tokens, width, dtype=BF16) * width**0.5,
        draw(2, words, width, dtype=BF16),
        labels,
    )

    def by_hand(count, *args):
        return chunked(tokens // count, *args)

    what = f"A head's gradient, bfloat16: {tokens:,} tokens, {width:,} features, {words:,} words"
    return tiling(what, args, head, by_hand, shrink, both)


def contrastive_loss(shrink):
    pairs, width = 24_576 // shrink, 512 // shrink

    def by_hand(count, *args):
        def chunk(b, a):
            scores = a @ b.T
            return jax.nn.logsumexp(scores, 1), jax.nn.logsumexp(scores, 0)

        def loss(a, b):
            rows, columns = in_chunks(partial(chunk, b), count, a)
            return (rows.ravel() + jax.nn.logsumexp(columns, 0) - 2 * (a * b).sum(1)).mean()

        return both(loss)(*args)

    what = f"A contrastive gradient, float32: {pairs:,} pairs, {width} features"
    args = 10 * draw(1, pairs, width), draw(2, pairs, width)
    return tiling(what, args, contrastive, by_hand, shrink, both)


def nearest_neighbours(shrink):
    queries, keys, width = 4096 // shrink, 131_072 // shrink, 256 // shrink

    def nearest(k, q):
        """Only the scores are compared, since rounding may swap the indices of close ones."""
        return lax.top_k(q @ k.T, 10)[0]

    def by_hand(count, k, q):
        def chunk(q):  # without the barrier, XLA:GPU can fail to compile the loop
            return lax.optimization_barrier(nearest(k, q))

        return in_chunks(chunk, count, q).reshape(queries, -1)

    what = f"The 10 nearest, float32: {queries:,} queries, {keys:,} keys, {width} features"
    return tiling(what, (draw(1, keys, width), draw(2, queries, width)), nearest, by_hand, shrink)


def kernel_density(shrink):
    points = 20_480 // shrink

    def density(y, x):
        return jax.nn.logsumexp(-10 * ((x[:, None] - y) ** 2).sum(-1), 1).mean()

    def by_hand(count, *args):
        return both(lambda y, x: in_chunks(partial(density, y), count, x).mean())(*args)

    what = f"A kernel density's gradient, float32: {points:,} points in 3 dimensions"
    return tiling(what, (draw(1, points, 3), draw(2, points, 3)), density, by_hand, shrink, both)


def chamfer(shrink):
    """A gradient is lost if the distances that find a minimum differ from those that meet it."""
    points, width = 12_288 // shrink, 16

    def distances(y, x):
        return ((x[:, None] - y) ** 2).sum(-1)

    def loss(x, y):
        return (d := distances(y, x)).min(0).mean() + d.min(1).mean()

    def by_hand(count, *args):
        def one_way(x, y):
            nearest = in_chunks(lambda x: distances(y, x).argmin(1), count, x).ravel()
            return ((x - y[nearest]) ** 2).sum(-1).mean()

        return both(lambda x, y: one_way(x, y) + one_way(y, x))(*args)

    args = tuple(draw(seed, points, width) for seed in (1, 2))
    what = f"Chamfer's gradient, float32: {points:,} points in {width} dimensions"
    return tiling(what, args, loss, by_hand, shrink, both)


def widening(what, model, batch, shrink):
    """A problem for `precise`. The parameters are float32, and the same for either dtype."""
    batch = max(batch // shrink**2, 2)
    (loss, args), (wide, _) = (model(dtype, batch) for dtype in (BF16, jnp.float32))
    rivals, ours = {"stock JAX": jax.grad(loss)}, {"`precise`": bx.precise(jax.grad(loss))}
    return Problem(what.format(batch), args, rivals, ours, in_float32(jax.grad(wide), args))


def summing(large, small, dtype, shrink):
    """The gradient of a broadcast."""
    large = max(large[0] // shrink**2, 2), *large[1:]
    g, axes = data(large, dtype), bx.broadcast_axes(small, large)
    rivals = {
        "stock JAX": gradient_of(jnp.broadcast_to, small),
        "`jnp.sum`": lambda g: g.sum(axes).reshape(small),
    }
    ours = {"`broadcast_to`": gradient_of(bx.broadcast_to, small)}
    what = f"The gradient of a broadcast, {g.dtype}: {small} to {large}"
    return Problem(what, (g,), rivals, ours, np.asarray(g).sum(axes, np.float64).reshape(small))


PROBLEMS = {
    "head": language_head,
    "bias": partial(summing, (131_072, 1024), (1024,), BF16),
    "cnn": partial(widening, "A CNN's gradient, bfloat16: {:,} images", models.cnn, 1024),
    "contrastive": contrastive_loss,
    "neighbours": nearest_neighbours,
    "density": kernel_density,
    "chamfer": chamfer,
    "channels": partial(summing, (512, 64, 56, 56), (64, 1, 1), BF16),
    "offset": partial(summing, (2**25, 3), (3,), jnp.float32),
    "embedding": partial(
        widening, "An embedding's gradient, bfloat16: {:,} lookups", models.hot_embedding, 2**20
    ),
    "transformer": partial(
        widening, "A transformer's gradient, bfloat16: {:,} sequences", models.transformer, 256
    ),
}
"""One of each kind comes first, in case time runs out."""


def error(got, reference):
    """The relative L2 error of the worst result. A model's gradients count as one result."""

    def flat(tree):
        return np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])

    def results(tree):
        return map(flat, jax.tree.leaves(tree, lambda x: isinstance(x, dict)))

    pairs = zip(results(got), results(reference), strict=True)
    return np.max([np.linalg.norm(x - exact) / np.linalg.norm(exact) for x, exact in pairs])


def is_right(own, rivals):
    """Up to three times the error of the most accurate rival is put down to rounding."""
    return own <= 3 * min(rivals, default=0) + 1e-4


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def report(problem):
    """Prints the rows of one problem, and says whether all of broadax's results are right."""
    ways, calls, errors = problem.rivals | problem.ours, {}, {}
    for way, fn in ways.items():
        try:
            call = partial(jax.jit(fn).lower(*problem.args).compile(), *problem.args)
            errors[way], calls[way] = error(call(), problem.reference), call
        except jax.errors.JaxRuntimeError as failure:
            if "RESOURCE_EXHAUSTED" not in str(failure):
                raise
    times = race(calls, rounds=5)
    rivals = [errors[way] for way in problem.rivals if way in errors]
    wrong = [way for way in problem.ours if way in errors and not is_right(errors[way], rivals)]
    for number, way in enumerate(ways):
        cells = ["out of memory", "", "", ""]
        if way in calls:
            scratch = calls[way].func.memory_analysis().temp_size_in_bytes / 2**20
            verdict = "**WRONG**" if way in wrong else "ok" if way in problem.ours else ""
            cells = [f"{1e3 * times[way]:,.2f}", f"{scratch:,.0f}", f"{errors[way]:.1e}", verdict]
        row("" if number else problem.what, way, *cells)
    return not wrong


def main(arguments=None):
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument(
        "--shrink",
        type=int,
        choices=(1, 2, 4, 8, 16, 32, 64),
        help="divides lengths by this, and the bound of `fast` by its square; 8 on a CPU, else 1",
    )
    parser.add_argument("--minutes", type=float, default=6, help="no problem starts after this")
    options = parser.parse_args(arguments)
    device = jax.devices()[0]
    shrink = options.shrink or (8 if device.platform == "cpu" else 1)

    print(
        f"broadax {bx.__version__} and jax {jax.__version__} on {device.device_kind} "
        f"({platform.machine()}), with `--shrink {shrink}`.\n"
    )
    row("Problem", "Way", "Milliseconds", "Scratch, MiB", "Relative error", "Values")
    row("---", "---", "---:", "---:", "---:", "---")
    verdicts = []
    for name in options.only:
        if time.monotonic() - start < 60 * options.minutes:
            verdicts.append(report(PROBLEMS[name](shrink)))
        else:
            row(name, "", "out of time", "", "", "")
    print(
        f"\n{sum(verdicts)} of {len(verdicts)} problems that ran had no wrong value, in "
        f"{time.monotonic() - start:.0f} s. Times are the best of five turns or more. Errors are "
        "against float32 at the highest matmul precision, and for sums against float64."
    )
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
