"""Sliding windows, forward plus backward, and an eager broadcast view."""

from functools import partial

import jax
import jax.numpy as jnp

import broadax as bx

from .timing import data, describe_machine, finish, mean_ratio, milliseconds, race, to_torch, torch

# batch, length, window, hop
CASES = {
    "audio": [
        (16, 160_000, 400, 160),
        (8, 160_000, 512, 256),
        (8, 220_500, 1024, 256),
        (1, 2_000_000, 2048, 512),
        (8, 441_000, 2048, 1024),
    ],
    "rolling": [(1, 1_000_000, 5, 1), (64, 4096, 16, 1), (32, 5000, 31, 1), (1, 100_000, 64, 1)],
}


def by_index(x, window, hop):
    starts = hop * jnp.arange((x.shape[1] - window) // hop + 1)
    return x[:, starts[:, None] + jnp.arange(window)]


def by_broadax(x, window, hop):
    return bx.sliding_window_view(x, window, 1, step=hop)


@partial(jax.jit, static_argnums=(0, 1, 2))
def both_ways(frame, window, hop, x, g):
    frames, pullback = jax.vjp(lambda x: frame(x, window, hop), x)
    return frames, pullback(g)


def measure(batch, length, window, hop):
    x = data((batch, length), jnp.float32)
    g = data((batch, (length - window) // hop + 1, window), jnp.float32)
    calls = {
        "broadax": partial(both_ways, by_broadax, window, hop, x, g),
        "gather": partial(both_ways, by_index, window, hop, x, g),
    }
    if (tensor := to_torch(x)) is not None:
        tensor, cotangent = tensor.requires_grad_(), to_torch(g)
        calls["torch"] = lambda: finish(
            torch.autograd.grad(tensor.unfold(1, window, hop).contiguous(), tensor, cotangent)[0]
        )
    return race(calls, rounds=8)


def eager_broadcast():
    x, shape = data((4096,), jnp.float32), (16384, 4096)
    calls = {
        "view": lambda: bx.view(x).broadcast_to(shape),
        "jnp.broadcast_to": lambda: jnp.broadcast_to(x, shape),
    }
    for name, time in race(calls).items():
        held = sum(leaf.nbytes for leaf in jax.tree.leaves(calls[name]()))
        print(f"{x.shape} to {shape}, {name:17} {1e3 * time:8.3f} ms, {held:,} bytes")


def main():
    describe_machine()
    for kind, cases in CASES.items():
        rows = [measure(*case) for case in cases]
        for case, row in zip(cases, rows, strict=True):
            print(f"{case!s:26} {milliseconds(row)} ms")
        print(
            f"{kind}: {mean_ratio(rows, 'gather', 'broadax')} times faster than the gather, "
            f"{mean_ratio(rows, 'torch', 'broadax')} than PyTorch\n"
        )
    eager_broadcast()


if __name__ == "__main__":
    main()
