"""`fast` on the results of wide matmuls: a loss head's time and memory, and others' scratch."""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import broadax as bx

from .models import distilgpt2
from .timing import describe_machine, race

both = partial(jax.value_and_grad, argnums=(0, 1))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
MIB = 2**20


def head(h, w, labels):
    return cross_entropy((h @ w.T).astype(jnp.float32), labels).mean()


def chunked(rows, h, w, labels):
    """The value and gradient of `head` by hand, with three matmuls and a float32 total."""

    def step(total, chunk):
        value, (dh, dw) = both(lambda h, w: head(h, w, chunk[1]) / count)(chunk[0], w)
        return (total[0] + value, total[1] + dw), dh

    count = len(h) // rows
    chunks = h.reshape(count, rows, -1), labels.reshape(count, rows)
    (value, dw), dh = lax.scan(step, (jnp.float32(0), jnp.zeros(w.shape, jnp.float32)), chunks)
    return value, (dh.reshape(h.shape), dw.astype(w.dtype))


def head_problem():
    """The ways to run it, and its arguments."""
    on_cpu = jax.default_backend() == "cpu"
    tokens, width, words = (4096, 256, 16_384) if on_cpu else (65_536, 2048, 131_072)
    dtype, keys = jnp.float32 if on_cpu else jnp.bfloat16, jax.random.split(jax.random.key(0), 3)
    h = jax.random.normal(keys[0], (tokens, width), dtype)
    w = jax.random.normal(keys[1], (words, width), dtype) / width**0.5
    ways = {
        "stock": both(head),
        "fast": bx.fast(both(head)),
        "fast, gradient outside": both(bx.fast(head)),
        **{
            f"by hand, {n} rows": partial(chunked, n)
            for n in ((256, 512) if on_cpu else (2048, 8192))
        },
    }
    return ways, (h, w, jax.random.randint(keys[2], (tokens,), 0, words))


def resident(way):
    """By how many MiB running it raises the peak of a new process, its results included."""
    ways, args = head_problem()
    program = jax.jit(ways[way]).lower(*jax.block_until_ready(args)).compile()
    with open("/proc/self/statm") as status:
        before = int(status.read().split()[1]) * resource.getpagesize()
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    jax.block_until_ready(program(*args))
    with open("/proc/self/status") as status:
        (line,) = (line for line in status if line.startswith("VmHWM"))
    return (int(line.split()[1]) * 1024 - before) / MIB


def time_the_head():
    ways, args = head_problem()
    print(f"A head: {args[0].dtype}{list(args[0].shape)} times {list(args[1].shape)}")
    programs = {way: jax.jit(fn).lower(*args).compile() for way, fn in ways.items()}
    times = race({way: partial(program, *args) for way, program in programs.items()}, rounds=9)
    for way, program in programs.items():
        scratch = program.memory_analysis().temp_size_in_bytes / MIB
        line = f"  {way:24} {1e3 * times[way]:7.0f} ms {scratch:7.0f} MiB of scratch"
        if jax.default_backend() == "cpu":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                line += f" {pool.submit(resident, way).result():5.0f} MiB resident"
        print(line, flush=True)


def contrastive(a, b):
    scores, labels = a @ b.T, jnp.arange(len(a))
    return (cross_entropy(scores, labels) + cross_entropy(scores.T, labels)).mean()


def causal(q, k):
    return (jax.nn.dot_product_attention(q, k, k, is_causal=True) ** 2).sum()


def gram(x, z):
    k = jnp.exp(-((x[:, None] - z) ** 2).sum(-1))
    return k.T @ k


LARGE = {
    "a head's gradient": (both(head), (8192, 1024), (128_256, 1024), (8192,)),
    "a contrastive gradient": (both(contrastive), (32_768, 512), (32_768, 512)),
    "nearest neighbours": (lambda q, db: lax.top_k(q @ db.T, 10), (10**4, 768), (10**6, 768)),
    "attention's gradient": (both(causal), (1, 32_768, 8, 256), (1, 32_768, 8, 256)),
    "a kernel's Gram matrix": (gram, (10**6, 3), (1000, 3)),
}


def compile_the_large():
    print("\nScratch, in float32")
    for name, (fn, *shapes) in LARGE.items():
        args = [jax.ShapeDtypeStruct(x, np.float32 if len(x) > 1 else np.int32) for x in shapes]
        show_plan(name, bx.plan(fn, *args))


def show_plan(name, plan):
    print(
        f"  {name:40} {plan.stock_scratch / MIB:7.0f} -> {plan.scratch / MIB:5.0f} MiB", flush=True
    )


def run_distilgpt2():
    print("\nA step of distilgpt2 in float32, on 8 x 1,024 tokens")
    for checkpoints in False, True:
        loss, args = distilgpt2(jnp.float32, 8, 1024, checkpoints)
        name = "with checkpoints" if checkpoints else "without checkpoints"
        show_plan(name, bx.plan(jax.value_and_grad(loss), *args))
        show_plan(f"{name}, gradient outside", bx.plan(jax.value_and_grad(bx.fast(loss)), *args))
    ways = {"stock": jax.value_and_grad(loss), "fast": bx.fast(jax.value_and_grad(loss))}
    programs = {way: jax.jit(fn).lower(*args).compile() for way, fn in ways.items()}
    (theirs, expected), (ours, got) = (jax.device_get(f(*args)) for f in programs.values())
    errors = (np.linalg.norm(got[key] - x) / np.linalg.norm(x) for key, x in expected.items())
    print(f"  loss {theirs:.6f} -> {ours:.6f}; the worst gradient differs by {max(errors):.1e}")
    times = race({way: partial(program, *args) for way, program in programs.items()}, rounds=1)
    print(f"  with checkpoints, {times['stock']:.1f} -> {times['fast']:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", action="store_true", help="download and run distilgpt2 too")
    options = parser.parse_args()
    describe_machine()
    time_the_head()
    compile_the_large()
    if options.pretrained:
        run_distilgpt2()


if __name__ == "__main__":
    main()
