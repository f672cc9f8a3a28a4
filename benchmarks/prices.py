"""`fast` against stock JAX on random programs. With `--fit`, the prices for its cost model."""

import argparse
import textwrap
from collections import Counter
from contextlib import contextmanager
from functools import partial
from statistics import geometric_mean
from unittest import mock

import jax
import numpy as np
from scipy.optimize import least_squares

import broadax as bx
from broadax._tiling.schedule import choosing
from broadax._tiling.schedule.candidates import Tiler
from broadax._tiling.schedule.costs import work_in
from broadax._tiling.schedule.stock import work_left_alone
from broadax._tiling.targets.cpu import CPU

from .random_pairs import problem
from .timing import describe_machine, race, seconds, show


@contextmanager
def forced(way):
    """Runs each region in a "sweep" or in a "tile" if it can. Gives each one's tiler and choice."""
    chosen = {}

    def why_alone(tiler, candidate, *_):
        chosen[tiler.region.largest] = tiler, candidate

    def faster_of(tiles, sweeps):
        return min([sweeps, tiles] if way == "sweep" else [tiles, sweeps], key=lambda x: x.flaws)

    with (
        mock.patch.object(Tiler, "why_alone", why_alone),
        mock.patch.object(choosing, "faster_of", faster_of),
    ):
        yield chosen.values()


def timed(programs, args):
    return race({way: partial(program, *args) for way, program in programs.items()}, 3, 0.008)


def samples(program, args):
    """For each way that it can run, its work and its nanoseconds."""
    work, programs = {"stock": Counter()}, {}
    for way in "sweep", "tile":
        with forced(way) as chosen:
            lowered = jax.jit(program(bx.fast)).lower(*args)
        if any(x.choice.sweeps == (way == "sweep") for _, x in chosen):
            nests = (work_in(nest, CPU) for _, x in chosen for nest in x.nests.values())
            work[way], programs[way] = sum(map(Counter, nests), Counter()), lowered.compile()
            work["stock"] = sum((Counter(work_left_alone(x.region)) for x, _ in chosen), Counter())
    if programs:
        programs["stock"] = jax.jit(program(lambda fn: fn)).lower(*args).compile()
    return [(work[way], 1e9 * time) for way, time in timed(programs, args).items()]


def fit(measured):
    """By least squares on the logarithm, with less weight on outliers.

    An error that all ways of a program share counts less too: the machine's speed drifts. Where the
    programs say little, a price keeps its present ratio to the others.
    """
    programs = [number for number, ways in enumerate(measured) for _ in ways]
    rows = [row for ways in measured for row in ways]
    names, old = zip(*sorted(CPU.prices.running.items()), strict=True)
    shares = np.array([[work[name] / time for name in names] for work, time in rows]) * old
    alike = np.equal.outer(programs, programs)
    centring = np.eye(len(rows)) - 0.7 * alike / alike.sum(0)
    best = least_squares(
        lambda x: np.r_[centring @ np.log(shares @ np.exp(x)), 0.3 * (x - x.mean())],
        np.zeros(len(names)),
        loss="soft_l1",
        f_scale=0.3,
    )
    prices = (float(f"{price:.2g}") for price in old * np.exp(best.x))
    items = (f'"{name}": {price:g},' for name, price in zip(names, prices, strict=True))
    for line in textwrap.wrap(
        " ".join(item.replace(" ", "_") for item in items), 96, break_on_hyphens=False
    ):
        print("    " + line.replace("_", " "))


def compare(name, program, args):
    """The time over stock JAX's, the seconds to compile, and stock JAX's scratch."""
    stock = jax.jit(program(lambda fn: fn)).lower(*args).compile()
    build, ours = seconds(lambda: jax.jit(program(bx.fast)).lower(*args).compile())
    times = timed({"stock": stock, "fast": ours}, args)
    ratio, milliseconds = times["fast"] / times["stock"], 1e3 * times["stock"]
    print(f"{ratio:5.2f} of {milliseconds:6.1f} ms, {build:.1f} s to compile: {name}", flush=True)
    return ratio, build, stock.memory_analysis().temp_size_in_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print a table for targets/cpu.py")
    parser.add_argument("--count", type=int, help="how many programs to draw")
    parser.add_argument("--first", type=int, help="the first seed")
    options = parser.parse_args()
    describe_machine()
    first, count = (0, 560) if options.fit else (30_000, 150)
    first, rows = options.first or first, []
    for seed in range(first, first + (options.count or count)):
        name, program, arrays = problem(seed)
        with jax.enable_x64(arrays[0].dtype == np.float64):
            args = jax.device_put(arrays)
            rows.append(samples(program, args) if options.fit else compare(name, program, args))
        jax.clear_caches()
    if options.fit:
        return fit(rows)
    ratios = [ratio for ratio, _, scratch in rows if scratch < 2**30]
    show("faster than stock JAX", f"{1 / geometric_mean(ratios):.2f}")
    show("over 1.2 times its time", f"{sum(ratio > 1.2 for ratio in ratios)} of {len(ratios)}")
    show("worst time over its", f"{max(ratios):.2f}")
    show("longest to compile", f"{max(build for _, build, _ in rows):.1f} s")


if __name__ == "__main__":
    main()
