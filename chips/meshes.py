"""Prints what a language model's head needs on each of four chips, with and without `fast`."""

import sys

import jax
import jax.numpy as jnp

import broadax as bx
from benchmarks.matmuls import both, head

from .__main__ import row
from .compilers import INSTALLED, array, compiled, mesh_of, scratch
from .traffic import traffic

LAYOUTS = {
    "Data-parallel": (["data"], []),
    "FSDP": (["data"], [None, "data"]),
    "The vocabulary split": ([], ["data"]),
}
"""The mesh axes of the tokens, and of the weights."""


def arguments(mesh, layout):
    tokens, weights = LAYOUTS[layout]
    return (
        array(mesh, (65_536, 2048), jnp.bfloat16, *tokens),
        array(mesh, (131_072, 2048), jnp.bfloat16, *weights),
        array(mesh, (65_536,), jnp.int32, *tokens),
    )


def main():
    if not INSTALLED:
        sys.exit('This needs the compilers: in an environment of its own, pip install ".[chips]"')
    print(f"Scratch and bytes received, in MiB for each device, with jax {jax.__version__}\n")
    ways = both(head), bx.fast(both(head)), both(bx.fast(head))
    row(["Chip", "Layout", "Stock JAX", "Gradient inside", "Gradient outside"])
    for chip in INSTALLED:
        for layout in LAYOUTS:
            programs = (compiled(fn, *arguments(mesh_of(chip, 4), layout)) for fn in ways)
            row([chip, layout, *(f"{scratch(x) >> 20}; {traffic(x) >> 20}" for x in programs)])


if __name__ == "__main__":
    main()
