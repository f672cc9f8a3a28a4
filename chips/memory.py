"""Draws the scratch that a language model's head needs on an H100, against its number of tokens."""

import argparse
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import broadax as bx
from benchmarks.matmuls import both, chunked, head

from .__main__ import row
from .compilers import INSTALLED, array, compiled, mesh_of, scratch

FEATURES, WORDS, CARD_GIB = 2048, 131_072, 80
TOKENS = [2**n for n in range(11, 19)]
WAYS = {
    "stock JAX": (both(head), {"color": "C1", "marker": "s"}),
    "bx.fast": (bx.fast(both(head)), {"color": "C0", "marker": "o", "linewidth": 2.5}),
    "by hand, 1,024 rows": (partial(chunked, 1024), {"color": "0.4", "marker": "^"}),
}


def gibibytes(fn, tokens):
    shaped = partial(array, mesh_of("H100"))
    weights = (shaped((rows, FEATURES), jnp.bfloat16) for rows in (tokens, WORDS))
    return scratch(compiled(fn, *weights, shaped((tokens,), jnp.int32))) / 2**30


def draw(sizes, image):
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for way, (_, style) in WAYS.items():
        axes.loglog(TOKENS, sizes[way], **style)
        end, label = (TOKENS[-1], sizes[way][-1]), f"{way}: {sizes[way][-1]:.3g}"
        axes.annotate(label, end, (8, -3), textcoords="offset points", color=style["color"])
    axes.axhline(CARD_GIB, color="0.4", linestyle=":")
    axes.text(TOKENS[0], 1.1 * CARD_GIB, "all of the card's memory", color="0.4")
    axes.minorticks_off()
    axes.set_xticks(TOKENS, [f"{n:,}" for n in TOKENS])
    axes.set_yticks(ticks := [1, 4, 16, 64, 256], map(str, ticks))
    axes.set(xlabel="tokens in a step", ylabel="GiB of scratch, on a log scale")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    figure.suptitle(
        f"Gradient of a bfloat16 cross-entropy head: {FEATURES:,} features, {WORDS:,} words\n"
        f"Compiled for an H100 with jax {jax.__version__}, and not run",
        fontsize=11,
    )
    figure.savefig(image, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    image = parser.parse_args().image
    if "H100" not in INSTALLED:
        sys.exit('This needs pip install ".[gpu-compiler,bench]", and JAX_PLATFORMS=cpu')
    sizes = {way: [gibibytes(fn, n) for n in TOKENS] for way, (fn, _) in WAYS.items()}
    row(["GiB, by tokens", *(f"{n:,}" for n in TOKENS)])
    for way, each in sizes.items():
        row([way, *(f"{size:.2f}" for size in each)])
    draw(sizes, image)


if __name__ == "__main__":
    main()
