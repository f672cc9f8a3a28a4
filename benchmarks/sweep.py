"""The gradient of `broadcast_to` on random shapes, and how it scales with size."""

import argparse
from math import log, prod

import jax.numpy as jnp
import numpy as np

from .summing import measure, summarize, worst
from .timing import describe_machine, milliseconds

SMALLEST, LARGE, LARGEST = 1_000, 1_000_000, 16_000_000


def next_prime(n):
    return n if all(n % k for k in range(2, int(n**0.5) + 1)) else next_prime(n + 1)


def draw(rng):
    """Ranks 1 to 6, any summed axes; sizes arbitrary, odd, prime or a power of two."""
    while True:
        low, high = (LARGE, LARGEST) if rng.random() < 0.6 else (SMALLEST, LARGE)
        shares = rng.dirichlet(np.ones(rng.integers(1, 7)))
        sizes = np.exp(shares * rng.uniform(log(low), log(high))).round().astype(int).tolist()
        kinds = [lambda n: n, lambda n: n | 1, next_prime, lambda n: 2 ** round(log(n, 2))]
        large = tuple(kinds[rng.integers(4)](size) for size in sizes)
        small = tuple(1 if rng.random() < 0.5 else size for size in large)
        if small != large and low <= prod(large) <= high:
            return (
                large,
                small,
                str(rng.choice(["float32", "bfloat16", "float16"])),
                rng.random() < 0.5,
            )


def scaling():
    print("\nat ten times the size (80 million elements over 8 million):")
    for name, shapes in {
        "dense bias": lambda k: ((8192 * k, 1024), (1024,)),
        "point offset": lambda k: ((2_666_667 * k, 3), (3,)),
        "point weight": lambda k: ((2_666_667 * k, 3), (2_666_667 * k, 1)),
        "position embedding": lambda k: ((48, 174_763 * k), (174_763 * k,)),
    }.items():
        (one, facts), (ten, more) = (measure(*shapes(k), jnp.bfloat16) for k in (1, 10))
        print(
            f"{name:20} time {ten['broadax'] / one['broadax']:5.1f}x "
            f"(flat read {ten['flat'] / one['flat']:4.1f}x), scratch over input "
            f"{facts['broadax scratch']:.2f} and {more['broadax scratch']:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--scaling", action="store_true", help="also run ten times the usual size")
    options = parser.parse_args()
    describe_machine()
    rng, rows = np.random.default_rng(options.seed), []
    for _ in range(options.cases):
        large, small, dtype, fused = draw(rng)
        times, facts = measure(large, small, jnp.dtype(dtype), fused)
        name = f"{large} to {small}, {dtype}{', fused' * fused}"
        rows.append({"name": name, "elements": prod(large), **times, **facts})
        print(f"{milliseconds(times)} ms  {name}", flush=True)
    large_rows = [row for row in rows if row["elements"] >= LARGE]
    print(f"\n{len(large_rows)} cases of a million elements or more:")
    summarize(large_rows)
    print("\nall sizes:")
    worst(rows)
    if options.scaling:
        scaling()


if __name__ == "__main__":
    main()
