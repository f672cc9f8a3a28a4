"""Prints a floor on the time of large programs for an H100, and their scratch. Nothing is run."""

import argparse
import sys
from statistics import mean

from .__main__ import row
from .compilers import INSTALLED, array, compiled, mesh_of, scratch
from .floor import floor_of
from .problems import PROBLEMS, chosen, ways_of


def compiled_for(problem, fn, devices=1):
    """On four devices, the batch is split among them, and is four times as large."""
    mesh = mesh_of("H100", devices)

    def argument(number, shape, dtype):
        if number not in problem.split or devices == 1:
            return array(mesh, shape, dtype)
        return array(mesh, (devices * shape[0], *shape[1:]), dtype, "data")

    return compiled(fn, *(argument(i, *each) for i, each in enumerate(problem.arguments)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the names of some problems, or their kinds")
    parser.add_argument("--devices", type=int, choices=(1, 4), default=1)
    options = parser.parse_args()
    if "H100" not in INSTALLED:
        sys.exit('This needs pip install ".[examples,gpu-compiler]", and JAX_PLATFORMS=cpu')
    row(["Floor (GiB of scratch)", "Stock JAX, ms", "`fast`", "Derivative outside", "By hand"])
    row(["---"] * 5)
    ratios = {}
    for name in chosen(options.only):
        problem = PROBLEMS[name]
        stock, *others, by_hand = ways_of(problem)
        ways = stock, *others, by_hand if options.devices == 1 else None
        programs = [fn and compiled_for(problem, fn, options.devices) for fn in ways]
        first, *rest = (x and floor_of(x).seconds for x in programs)
        times = [f"{1e3 * first:.1f}", *(x and f"{x / first:.2f}" for x in rest)]
        pairs = zip(times, programs, strict=True)
        row([name, *(f"{time} ({scratch(x) / 2**30:.1f})" if x else "" for time, x in pairs)])
        ratios.setdefault(problem.kind, []).append(rest[0] / first)
    for kind, each in ratios.items():
        print(f"{kind}: {mean(each):.2f} of stock JAX's floor on average, {max(each):.2f} at worst")


if __name__ == "__main__":
    main()
