"""Measuring one sum: the gradient of `broadcast_to`, beside its rivals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx

from .timing import data, finish, mean_ratio, race, seconds, show, to_torch

RIVALS = {
    "stock": "stock's gradient",
    "jnp.sum": "jnp.sum",
    "torch": "PyTorch",
    "strongest": "each one's best rival",
}


def gradient_of(broadcast_to, small):
    def gradient(g):
        return jax.vjp(lambda x: broadcast_to(x, g.shape), jnp.zeros(small, g.dtype))[1](g)[0]

    return gradient


def strongest(row):
    return min(row[rival] for rival in ("stock", "jnp.sum", "torch") if rival in row)


def slowdown(row):
    return row["broadax"] / min(row["stock"], row["jnp.sum"])


def measure(large, small, dtype, fused=False):
    """Times in seconds, and what the compiler reports. `fused` sums `g * x` instead of `g`."""
    args = [data(large, dtype) for _ in range(1 + fused)]
    flat = [x.ravel() for x in args]
    axes = bx.broadcast_axes(small, large)
    sums = {
        "broadax": (gradient_of(bx.broadcast_to, small), args),
        "stock": (gradient_of(jnp.broadcast_to, small), args),
        "jnp.sum": (lambda g: g.sum(axes).reshape(small), args),
        "flat": (jnp.sum, flat),
    }
    calls, facts = {}, {"dtype": str(np.dtype(dtype))}
    for name, (total, inputs) in sums.items():
        program = jax.jit(lambda g, *x, total=total: total(g * x[0] if x else g))
        facts[f"{name} compile"], compiled = seconds(
            lambda p=program, i=inputs: p.lower(*i).compile()
        )
        facts[f"{name} scratch"] = compiled.memory_analysis().temp_size_in_bytes / args[0].nbytes
        calls[name] = partial(compiled, *inputs)

    g, *x = map(to_torch, args)
    if g is not None:
        calls["torch"] = lambda: finish((g * x[0] if x else g).sum_to_size(small))
    times = race(calls)
    if slowdown(times) > 1.1:  # a candidate for the worst case: look longer, at everyone
        again = race(calls, rounds=12)
        times = {name: min(times[name], again[name]) for name in times}
    return times, facts


def summarize(rows):
    """For each dtype by itself, since the gains differ widely."""
    for dtype in sorted({row["dtype"] for row in rows}):
        own = [row | {"strongest": strongest(row)} for row in rows if row["dtype"] == dtype]
        print(f"{dtype}, {len(own)} cases")
        for rival, label in RIVALS.items():
            show(f"  times faster than {label}", mean_ratio(own, rival, "broadax"))
        show("  times slower than the flat read", mean_ratio(own, "broadax", "flat"))
        show("  compile time over stock's", mean_ratio(own, "broadax compile", "stock compile"))
    scratch = max(max(row["broadax scratch"], row.get("fused scratch", 0)) for row in rows)
    show("most scratch over input bytes", f"{scratch:.2f}")


def worst(rows):
    slowest = max(rows, key=slowdown)
    show("worst against stock or jnp.sum", f"{slowdown(slowest):.2f}  {slowest['name']}")
    show("cases over 1.3", f"{sum(slowdown(row) > 1.3 for row in rows)} of {len(rows)}")
