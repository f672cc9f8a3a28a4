"""Timing on a noisy machine, and printing the results."""

import gc
import importlib.util
import os
import platform
import random
import time
from statistics import geometric_mean

import jax
import numpy as np

if importlib.util.find_spec("torch"):
    import torch
else:
    torch = None


_TURNS = random.Random(0)


def describe_machine():
    jax.jit(lambda x: (x.sum(0), x + 1))(np.ones((99, 99)))  # the first compilation is slow
    gc.freeze()  # or a collection over the imported modules lands in some compile time
    device = jax.devices()[0]
    cores = f"{platform.machine()}, {os.cpu_count()} cores"
    rival = f"torch {torch.__version__}" if torch else "no torch"
    print(f"jax {jax.__version__} on {device.device_kind} ({cores}); {rival}\n", flush=True)


def race(calls, rounds=3, slice_seconds=0.02):
    """The best time of each call, in seconds. The calls take turns, so they share the noise."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        # In a new order each time: PyTorch's threads spin for a while, and slow whoever is next.
        for name, call in _TURNS.sample(list(calls.items()), len(calls)):
            deadline = time.perf_counter() + slice_seconds
            while (start := time.perf_counter()) < deadline:
                jax.block_until_ready(call())
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def seconds(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


_POOL = np.random.default_rng(0).normal(0.1, 1, 1_000_003).astype(np.float32)


def data(shape, dtype):
    """Draws from N(0.1, 1), repeating after a prime number of elements."""
    return jax.device_put(np.resize(_POOL.astype(dtype), shape))


def to_torch(x):
    """A copy on the same kind of device, or `None` if PyTorch cannot go there."""
    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if not torch or not device or (device == "cuda" and not torch.cuda.is_available()):
        return None
    return torch.tensor(
        np.asarray(x, np.float32), dtype=getattr(torch, str(x.dtype)), device=device
    )


def finish(tensor):
    if tensor.is_cuda:
        torch.cuda.synchronize()


def mean_ratio(rows, numerator, denominator):
    ratios = [
        row[numerator] / row[denominator] for row in rows if row.keys() >= {numerator, denominator}
    ]
    return f"{geometric_mean(ratios):.2f}" if ratios else "not measured"


def milliseconds(times):
    return "  ".join(f"{name} {1e3 * value:8.3f}" for name, value in times.items())


def show(label, value):
    print(f"{label:43} {value}", flush=True)
