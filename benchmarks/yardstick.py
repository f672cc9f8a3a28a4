"""`fast` against hand-written C loops, on 6,000 float32 points in three dimensions."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx

from . import pairwise
from .timing import describe_machine, mean_ratio, milliseconds, race, show

POINTS = 6000
WIDE = {"xla_cpu_prefer_vector_width": 512}
FLAGS = "-O3 -march=native -ffast-math -fopenmp -shared -fPIC".split()  # noqa: SIM905
kernel = partial(pairwise.gaussian_kernel, jnp)
PROGRAMS = {
    "forces": lambda x, y, v: pairwise.forces(jnp, x, v),
    "kernel": kernel,
    "kernel_gradient": jax.grad(pairwise.loss_of(kernel)),
    "nearest": lambda x, y, v: pairwise.squared_distances(x, y).min(1),
}


def libraries(folder):
    """The loops, for each width of vector that an x86 compiler may prefer."""
    os.environ["OMP_WAIT_POLICY"] = "passive"  # or its threads would spin through XLA's turn
    for bits in 256, 512:
        source, path = Path(__file__).with_name("loops.c"), Path(folder, f"{bits}.so")
        options = f"-mprefer-vector-width={bits}", source, "-o", path, "-lm"
        subprocess.run(["cc", *FLAGS, *options], check=True)
        yield f"C, {bits} bits", ctypes.CDLL(str(path))


def in_c(function, x, y, v, shape):
    def call():
        arrays = x.T.copy(), y.T.copy(), v, np.empty(shape, np.float32)
        function(len(x), len(y), *(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        return arrays[-1]

    return call


def main():
    if not shutil.which("cc"):
        print("Skipped: this needs a C compiler with OpenMP, as `cc`.", file=sys.stderr)
        return
    describe_machine()
    x, y, v = pairwise.Problem(None, [(POINTS, 3), (POINTS, 3), (POINTS,)]).arguments()
    with tempfile.TemporaryDirectory() as folder:
        built = dict(libraries(folder))
    rows = []
    for name, fn in PROGRAMS.items():
        args = jax.device_put((x, y, v))
        calls = {
            way: partial(jax.jit(bx.fast(fn), compiler_options=options), *args)
            for way, options in {"fast": None, "fast, 512 bits": WIDE}.items()
        }
        expected, others = calls["fast"](), x if name == "forces" else y
        for way, library in built.items():
            calls[way] = in_c(getattr(library, name), x, others, v, expected.shape)
            assert np.linalg.norm(calls[way]() - expected) < 1e-3 * np.linalg.norm(expected)
        times = race(calls, rounds=7)
        print(f"{name:16} {milliseconds(times)} ms", flush=True)
        rows.append(times | {"C": min(map(times.get, built))})
    for way in "fast", "fast, 512 bits":
        show(f"{way}: time over the better C's", mean_ratio(rows, way, "C"))


if __name__ == "__main__":
    main()
