"""Times the large programs of `chips.speed` on JAX's default device, and compares their results.

They are sized for a card with 80 GB. The exit status is 1 if a result of `fast` is not stock JAX's.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp

import broadax as bx
from benchmarks.masks import WINDOW, loss_of
from benchmarks.timing import race

from .__main__ import row
from .compilers import scratch
from .problems import PROBLEMS, chosen, ways_of

TOLERANCE = 0.03
"""Of the relative L2 difference. Stock JAX adds some of these gradients up in bfloat16."""
BY_CUDNN = {
    "attention": {},
    "attention, causal": {"is_causal": True},
    "attention, window": {"is_causal": True, "local_window_size": (WINDOW - 1, 0)},
}
"""For these, cuDNN's kernel takes the place of a loop by hand."""


def ways_for(name):
    *ways, by_hand = ways_of(problem := PROBLEMS[name])
    if name in BY_CUDNN:
        kernel = partial(jax.nn.dot_product_attention, implementation="cudnn", **BY_CUDNN[name])
        by_hand = problem.derive(loss_of(kernel))
    return *ways, by_hand


def drawn(problem):
    """Arguments whose products are of order one, and labels for each word."""

    def draw(key, shape, dtype):
        if dtype == jnp.int32:
            return jax.random.randint(key, shape, 0, problem.arguments[1][0][0])
        scale = 1 if problem.kind in ("attention", "masks") else shape[-1] ** -0.25
        return (scale * jax.random.normal(key, shape)).astype(dtype)

    def arguments(key):
        keys = jax.random.split(key, len(problem.arguments))
        return [draw(key, *each) for key, each in zip(keys, problem.arguments, strict=True)]

    return jax.jit(arguments)(jax.random.key(0))


@jax.jit
def difference(got, expected):
    """The worst result's. For indices, which close scores may swap, the share that differs."""

    def one(a, b):
        if not jnp.issubdtype(a.dtype, jnp.floating):
            return (a != b).mean()
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)

    return jnp.stack(list(map(one, jax.tree.leaves(got), jax.tree.leaves(expected)))).max()


def if_it_fits(call):
    try:
        return jax.block_until_ready(call())
    except jax.errors.JaxRuntimeError as failure:
        if "RESOURCE_EXHAUSTED" not in str(failure):
            raise
        return None


def measured(ways, args):
    """The seconds, compiled program and result of each of `ways` that fits in memory."""
    lowered = {name: jax.jit(fn).lower(*args) for name, fn in ways.items() if fn}
    with ThreadPoolExecutor() as pool:
        programs = pool.map(if_it_fits, [each.compile for each in lowered.values()])
    calls = {name: partial(x, *args) for name, x in zip(lowered, programs, strict=True) if x}
    results = {name: x for name, call in calls.items() if (x := if_it_fits(call)) is not None}
    times = race({name: calls[name] for name in results})
    return {name: (times[name], calls[name].func, x) for name, x in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the names of some problems, or their kinds")
    names, columns = chosen(parser.parse_args().only), ["Derivative outside", "By hand, or cuDNN"]
    print(f"broadax {bx.__version__} and jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    row(["Milliseconds (GiB of scratch)", "Stock JAX", "`fast`", *columns, "Difference"])
    row(["---"] * 6)
    worst = []
    for name in names:
        ways = dict(enumerate(ways_for(name)))
        runs = measured(ways, drawn(PROBLEMS[name]))
        cells = {i: "out of memory" if fn else "" for i, fn in ways.items()}
        cells |= {i: f"{1e3 * t:.1f} ({scratch(x) / 2**30:.1f})" for i, (t, x, _) in runs.items()}
        ours = [float(difference(runs[i][2], runs[0][2])) for i in (1, 2) if {0, i} <= runs.keys()]
        worst += ours
        row([name, *cells.values(), ", ".join(f"{x:.0e}" for x in ours)])
    return 0 if all(x <= TOLERANCE for x in worst) else 1


if __name__ == "__main__":
    sys.exit(main())
