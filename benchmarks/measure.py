"""`measure` on the bfloat16 gradients of four models; with `--cost`, its time and memory."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

import broadax as bx

from . import models
from .timing import describe_machine, seconds

MODELS = {
    "cnn": models.cnn,
    "gru": models.scanned_gru,
    "embedding": models.hot_embedding,
    "distilgpt2": models.distilgpt2,
}


def show_errors(name, html):
    loss, args = MODELS[name](jnp.bfloat16)
    measurement = bx.measure(jax.grad(loss), *args)
    print(f"== {name}: the loss is {jax.jit(loss)(*args):.3f}\n{measurement}\n", flush=True)
    if html:
        (html / f"{name}.html").write_text(measurement._repr_html_())


def peak_bytes():
    """Of the device, or on a CPU of the process."""
    on_device = jax.devices()[0].memory_stats()
    if on_device:
        return on_device["peak_bytes_in_use"]
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cost(layers, measured):
    """Seconds and peak bytes, in a process that has compiled and run no gradient before."""
    loss, args = models._text(models.Transformer(jnp.bfloat16, layers, 256, 1000), 16, 128, 1000)
    gradient = jax.grad(loss)
    jax.block_until_ready(args)
    call = (lambda: bx.measure(gradient, *args)) if measured else (lambda: jax.jit(gradient)(*args))
    return seconds(lambda: jax.block_until_ready(call()))[0], peak_bytes()


def show_cost():
    """The targets, for 12 layers: at most 8 times the time, and 3 times the memory."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        pool.submit(describe_machine).result()
        for layers in (3, 6, 12, 24):
            (t, m), (ours_t, ours_m) = pool.map(cost, [layers] * 2, [False, True])
            print(
                f"{layers:2} layers  jit {t:5.1f} s {m / 2**30:5.2f} GiB   measure {ours_t:5.1f} s "
                f"{ours_m / 2**30:5.2f} GiB   time {ours_t / t:.1f}x  memory {ours_m / m:.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--html", type=Path, help="a folder to write each result to")
    parser.add_argument("--cost", action="store_true")
    options = parser.parse_args()
    if options.cost:
        show_cost()
    else:
        describe_machine()
        for name in options.models:
            show_errors(name, options.html)
