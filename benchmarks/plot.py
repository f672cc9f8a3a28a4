"""Draw the manual's plot from the file that `benchmarks.fast` writes with `--json`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter

RIVALS = {
    "stock": ("stock JAX", "x"),
    "library off": ("JAX, kernel library off", "s"),
    "torch.compile": ("torch.compile", "+"),
    "KeOps": ("KeOps", "^"),
}


def draw(axes, rows):
    def scatter(key, **style):
        own = [row for row in rows if key in row]
        if own:
            axes.scatter([1e3 * row[key] for row in own], [row["name"] for row in own], **style)

    scatter("fast", label="bx.fast", s=48, zorder=3)
    for key, (label, marker) in RIVALS.items():
        scatter(key, label=label, s=24, marker=marker)
    axes.set(xscale="log", xlabel="milliseconds, on a log scale", ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(alpha=0.3, which="both")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("title")
    options = parser.parse_args()
    run = json.loads(options.run.read_text())
    figure, axes = plt.subplots(figsize=(8, 1.4 + 0.2 * len(run["rows"])), layout="constrained")
    draw(axes, run["rows"])
    figure.suptitle(f"{options.title}, jax {run['jax']}")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
