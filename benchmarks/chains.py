"""Times layers, scans, random bits and factorisations in float32, against stock JAX."""

import argparse
from functools import partial

import jax
import numpy as np

import broadax as bx
from chips import chains
from chips.compilers import scratch

from .timing import data, describe_machine, race, show

_STATES = (1024, 8, 2304), (1024, 8, 2304), (2304, 16), (1024, 8, 16), (1024, 8, 16)
_UP, _DOWN = (256, 1024), (1024, 256)
PROGRAMS = {
    "feed-forward": (chains.feed_forward, (81_920, 256), _UP, _DOWN),
    "feed-forward, wide": (chains.feed_forward, (20_480, 1024), (1024, 4096), (4096, 1024)),
    "gated": (chains.gated, (81_920, 256), _UP, _UP, _DOWN),
    "experts": (chains.experts, (20_480, 128), (8, 128, 512), (8, 512, 128), (128, 8)),
    "a network on pairs": (chains.on_pairs, (1024, 64), (128, 128), (128, 1)),
    "clipped": (chains.clipped, (384, 32, 256), _UP, _DOWN),
    "state space": (partial(chains.state_space, chains.by_scan), *_STATES),
    "state space, associative": (partial(chains.state_space, chains.by_associative_scan), *_STATES),
    "sampled": (chains.sampled, (2048, 256), (256, 50_257)),
    "dropout": (chains.with_dropout, *[(8, 4096, 64)] * 3),
    "convolved": (chains.convolved, (576, 128, 128, 3), (3, 3, 3, 32), (3, 3, 32, 32)),
    "factorised": (chains.factorised, (18_432, 128, 3), (18_432, 128)),
    "variances": (chains.variances, (512, 512), (512, 3), (600_000, 3)),
}
FORWARD_ONLY = "clipped", "sampled", "variances"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the names of some programs")
    parser.add_argument("--outside", action="store_true", help="take the derivative outside")
    options = parser.parse_args()
    describe_machine()
    for name in options.only or PROGRAMS:
        fn, *shapes = PROGRAMS[name]
        args = [data(shape, np.float32) / 8 for shape in shapes]
        derive = partial(jax.value_and_grad, argnums=range(len(args)))
        derive = jax.jit if name in FORWARD_ONLY else derive
        own = derive(bx.fast(fn)) if options.outside else bx.fast(derive(fn))
        programs = [jax.jit(x).lower(*args).compile() for x in (derive(fn), own)]
        stock, fast = race(dict(enumerate(partial(x, *args) for x in programs)), 2).values()
        before, after = (scratch(x) / 2**20 for x in programs)
        show(name, f"{stock:6.2f} s  {fast / stock:.2f}  {before:6.0f} to {after:4.0f} MiB")


if __name__ == "__main__":
    main()
