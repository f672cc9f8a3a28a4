"""The gradient of `broadcast_to` on shapes from real models, and the cost of a tiny call."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx

from .summing import gradient_of, measure, summarize, worst
from .timing import data, describe_machine, milliseconds, race, show

CASES = {
    "dense bias": ((8192, 1024), (1024,)),
    "transformer bias": ((32, 512, 768), (768,)),
    "row statistic": ((8192, 1024), (8192, 1)),
    "NHWC bias": ((64, 56, 56, 64), (64,)),
    "NCHW bias": ((64, 64, 56, 56), (1, 64, 1, 1)),
    "squeeze-excite gate": ((64, 56, 56, 64), (64, 1, 1, 64)),
    "attention bias": ((16, 12, 256, 256), (1, 12, 256, 256)),
    "key bias": ((16, 12, 256, 256), (16, 1, 1, 256)),
    "grouped-query heads": ((8, 8, 4, 512, 64), (8, 8, 1, 512, 64)),
    "position embedding": ((48, 256, 512), (256, 512)),
    "point offset": ((2000000, 3), (3,)),
    "point weight": ((2000000, 3), (2000000, 1)),
    "pairwise forces": ((1024, 1024, 3), (1024, 1, 3)),
    "scalar": ((8388608,), ()),
}


def fused_scratch(large, small, dtype):
    x = jax.ShapeDtypeStruct(large, dtype)
    compiled = jax.jit(lambda g, x: bx.sum_to_shape(g * x, small)).lower(x, x).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (x.size * x.dtype.itemsize)


def accuracy():
    g = data((32, 32, 32, 16), jnp.bfloat16)
    exact = np.asarray(g, np.float64).sum((0, 1, 2))
    results = {
        "stock": gradient_of(jnp.broadcast_to, (16,))(g),
        "broadax": gradient_of(bx.broadcast_to, (16,))(g),
        "one rounding": exact.astype(g.dtype),
    }
    for name, got in results.items():
        error = np.linalg.norm(np.asarray(got, np.float64) - exact) / np.linalg.norm(exact)
        print(f"bfloat16 gradient error, {name:14} {error:.2%}")


def tiny_calls():
    x, g = jnp.ones(3), jnp.ones((4, 3))
    pairs = {
        "broadcast_to": (partial(bx.broadcast_to, x, (4, 3)), partial(jnp.broadcast_to, x, (4, 3))),
        "sum_to_shape": (partial(bx.sum_to_shape, g, (3,)), partial(jnp.sum, g, 0)),
        "broadcast_shapes": (
            partial(bx.broadcast_shapes, (4, 1), (3,)),
            partial(jnp.broadcast_shapes, (4, 1), (3,)),
        ),
    }

    def repeated(call):
        for _ in range(200):
            result = call()
        return result

    for name, pair in pairs.items():
        ours, stock = race({i: partial(repeated, c) for i, c in enumerate(pair)}, 10).values()
        show(f"{name} per call", f"{ours / stock:.2f} of stock ({ours / 200 * 1e6:.1f} us)")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    describe_machine()
    rows = []
    for name, (large, small) in CASES.items():
        for dtype in ("float32", "bfloat16"):
            times, facts = measure(large, small, jnp.dtype(dtype))
            facts["fused scratch"] = fused_scratch(large, small, dtype)
            rows.append({"name": f"{name}, {dtype}", **times, **facts})
            print(f"{rows[-1]['name']:30} {milliseconds(times)} ms", flush=True)
    print()
    summarize(rows)
    worst(rows)
    ratios = {row["name"]: row["broadax compile"] / row["stock compile"] for row in rows}
    slow = [f"{ratio:.1f} ({name})" for name, ratio in ratios.items() if ratio > 3]
    show("compile times over 3 times stock's", "; ".join(slow) or "none")
    accuracy()
    tiny_calls()


if __name__ == "__main__":
    main()
