"""Draw the performance page's plots from the files that `sums` and `sweep` write with `--json`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

RIVALS = {
    "stock": ("stock JAX's gradient", "x"),
    "torch": ("PyTorch", "+"),
    "broadax": ("broadax", "o"),
}


def draw(axes, rows):
    sweep = "elements" in rows[0]
    for key, (label, marker) in RIVALS.items():
        points = [
            (row["elements" if sweep else "name"], row[key] / row["flat"])
            for row in rows
            if key in row
        ]
        places, ratios = [p[0] for p in points], [p[1] for p in points]
        axes.scatter(
            *((places, ratios) if sweep else (ratios, places)), s=16, marker=marker, label=label
        )
    measure = "time over a flat jnp.sum of the same bytes"
    if sweep:
        axes.set(xscale="log", yscale="log", xlabel="elements", ylabel=measure)
    else:
        axes.set(xscale="log", xlabel=measure, ylim=(len(rows), -1))
    axes.label_outer()
    axes.grid(alpha=0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="one panel is drawn for each")
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.runs]
    figure, (panels,) = plt.subplots(
        1, len(runs), figsize=(11, 6), sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for axes, run in zip(panels, runs, strict=True):
        draw(axes, run["rows"])
        axes.set_title(f"jax {run['jax']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(options.image, dpi=90)


if __name__ == "__main__":
    main()
