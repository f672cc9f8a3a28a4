"""`fast` on programs that broadcast and reduce, and on models that should gain nothing."""

import argparse
import importlib.util
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import broadax as bx

from . import keops, models
from .pairwise import UNSUITED, loss_of, problems
from .timing import describe_machine, mean_ratio, race, seconds, show, to_torch, torch

LIBRARY_OFF = {"xla_cpu_experimental_ynn_fusion_type": ""}


def compiled(fn, args, options=None):
    """The seconds to trace and compile `fn` from nothing, and the program."""
    jax.clear_caches()
    return seconds(lambda: jax.jit(fn).lower(*args).compile(options))


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes / 2**20


def in_torch(fn, args, backward):
    """A call of a PyTorch function, or of its gradient."""
    first, *rest = map(to_torch, args)
    first.requires_grad_(backward)

    def call():
        result = fn(first, *rest)
        result = torch.autograd.grad(result, first)[0] if backward else result
        return result.cpu().numpy()

    return call


def rivals_of(name, problem, args, backward):
    if not torch or name.startswith("NumPyro") or to_torch(args[0]) is None:
        return {}
    shaped = loss_of if backward else lambda fn: fn
    torch.compiler.reset()
    fns = {"torch.compile": torch.compile(shaped(partial(problem.fn, torch)))}
    if importlib.util.find_spec("pykeops") and problem.fn in keops.TWINS:
        fns["KeOps"] = shaped(keops.TWINS[problem.fn])
    return {rival: in_torch(fn, args, backward) for rival, fn in fns.items()}


def measure(name, fn, args, rivals=None, rounds=3):
    ways = {"stock": (fn, None), "fast": (bx.fast(fn), None)}
    if jax.default_backend() == "cpu":
        ways["library off"] = fn, LIBRARY_OFF
    builds = {way: compiled(f, args, options) for way, (f, options) in ways.items()}
    calls = {way: partial(program, *args) for way, (_, program) in builds.items()} | (rivals or {})
    results = {
        way: np.concatenate([np.ravel(x) for x in jax.tree.leaves(call())])
        for way, call in calls.items()
    }
    for way, result in results.items():
        if not np.linalg.norm(result - results["fast"]) <= 0.01 * np.linalg.norm(results["fast"]):
            print(f"  {way} disagrees with fast")
    row = race(calls, rounds)
    times = "  ".join(f"{way} {1e3 * value:7.1f}" for way, value in row.items())
    (stock_build, stock), (fast_build, fast) = builds["stock"], builds["fast"]
    print(
        f"{name:27} {times} ms; {scratch(stock):.0f} -> {scratch(fast):.0f} MiB; "
        f"compiled in {stock_build:.2f} -> {fast_build:.2f} s",
        flush=True,
    )
    better = min(row["stock"], row.get("library off", np.inf))
    strongest = min(time for way, time in row.items() if way != "fast")
    facts = {"name": name, "scratch": scratch(fast), "build": fast_build / stock_build}
    return row | {"better": better, "strongest": strongest} | facts


def both_passes(problem):
    fn = partial(problem.fn, jnp)
    return {"": fn, ", gradient": jax.grad(loss_of(fn))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-torch", action="store_true", help="leave out torch.compile and KeOps")
    parser.add_argument(
        "--json", type=Path, help="write the figures of the many pairs to this file"
    )
    options = parser.parse_args()
    describe_machine()
    titles = "30 million pairs or more", "2 to 6 million elements", "unsuited", "models"
    groups = {title: [] for title in titles}
    large, medium, unsuited, others = groups.values()
    ten_times = []
    for (name, problem), larger in zip(problems().items(), problems(10).values(), strict=True):
        args = list(map(jnp.asarray, problem.arguments()))
        for suffix, fn in both_passes(problem).items():
            rivals = {} if options.no_torch else rivals_of(name, problem, args, bool(suffix))
            rows, rounds = (large, 2) if problem.pairs else (medium, 7)
            rows.append(measure(name + suffix, fn, args, rivals, rounds))
            if problem.pairs:
                shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in larger.shapes]
                ten_times.append(scratch(compiled(bx.fast(fn), shapes)[1]))
    for name, problem in UNSUITED.items():
        args = list(map(jnp.asarray, problem.arguments()))
        unsuited += [measure(name + key, fn, args) for key, fn in both_passes(problem).items()]
    for model in (models.mlp, models.cnn, models.transformer):
        loss, args = model(jnp.float32)
        others.append(measure(f"{model.__name__}, gradient", jax.grad(loss), args, rounds=15))

    for title, rows in groups.items():
        print(f"\n{title}")
        labels = {"better": "the better of stock and off", "strongest": "each one's best rival"}
        for rival in ("stock", "torch.compile", "KeOps", *labels):
            show(f"faster than {labels.get(rival, rival)}", mean_ratio(rows, rival, "fast"))
        show("worst time over stock's", f"{max(r['fast'] / r['stock'] for r in rows):.2f}")
        show("most scratch", f"{max(row['scratch'] for row in rows):.0f} MiB")
        show("worst tracing and compiling over stock's", f"{max(r['build'] for r in rows):.1f}")
    show("\nmost scratch at ten times the pairs", f"{max(ten_times):.0f} MiB")
    if options.json:
        options.json.write_text(json.dumps({"jax": jax.__version__, "rows": large}))


if __name__ == "__main__":
    main()
