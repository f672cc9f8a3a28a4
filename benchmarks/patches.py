"""Image patches, forward and backward, and `fold`, beside a convolution and PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import broadax as bx

from .timing import data, describe_machine, finish, mean_ratio, milliseconds, race, to_torch, torch

# NCHW shape, window, hop, dilation
CASES = [
    ((8, 16, 56, 56), (3, 3), 1, 1),
    ((8, 64, 56, 56), (3, 3), 1, 2),
    ((4, 32, 65, 65), (3, 3), 1, 6),
    ((8, 32, 64, 64), (3, 3), 2, 1),
    ((8, 32, 64, 64), (3, 3), 2, 3),
    ((2, 8, 128, 128), (5, 5), 1, 4),
    ((4, 3, 224, 224), (7, 7), 2, 1),
    ((1, 3, 256, 256), (16, 16), 8, 1),
    ((8, 64, 1, 4096), (1, 3), 1, 64),
    ((16, 1, 1, 48_000), (1, 40), 16, 3),
]


def by_broadax(window, hop, dilation, x):
    return bx.sliding_window_view(x, window, (2, 3), step=hop, dilation=dilation)


def by_convolution(window, hop, dilation, x):
    return lax.conv_general_dilated_patches(
        x, window, (hop, hop), "VALID", rhs_dilation=(dilation, dilation)
    )


@partial(jax.jit, static_argnums=(0, 1))
def backward(patches, shape, g):
    return jax.linear_transpose(patches, jax.ShapeDtypeStruct(shape, g.dtype))(g)


def measure(shape, window, hop, dilation):
    """Times forward, and times backward. Each library has the patches in its own axis order."""
    x = data(shape, jnp.float32)
    ours, convolution = (
        jax.jit(partial(way, window, hop, dilation)) for way in (by_broadax, by_convolution)
    )
    fold = jax.jit(partial(bx.fold, shape=shape, axis=(2, 3), step=hop, dilation=dilation))
    forwards = {"broadax": partial(ours, x), "convolution": partial(convolution, x)}
    backwards = {
        "broadax": partial(fold, ours(x)),
        "convolution": partial(backward, convolution, shape, convolution(x)),
    }
    if (tensor := to_torch(x)) is not None:
        functions, geometry = torch.nn.functional, (window, dilation, 0, hop)
        columns = functions.unfold(tensor, *geometry)
        forwards["torch"] = lambda: finish(functions.unfold(tensor, *geometry))
        backwards["torch"] = lambda: finish(functions.fold(columns, shape[2:], *geometry))
    return race(forwards, rounds=5), race(backwards, rounds=5)


def main():
    describe_machine()
    rows = {"forward": [], "backward": []}
    for case in CASES:
        for way, times in zip(rows, measure(*case), strict=True):
            rows[way].append(times)
            print(f"{case!s:42} {way:9} {milliseconds(times)} ms", flush=True)
    rows["both"] = [
        {name: forth[name] + back[name] for name in forth}
        for forth, back in zip(*rows.values(), strict=True)
    ]
    print()
    for way, times in rows.items():
        print(
            f"{way}: {mean_ratio(times, 'convolution', 'broadax')} times faster than the "
            f"convolution, {mean_ratio(times, 'torch', 'broadax')} than PyTorch"
        )


if __name__ == "__main__":
    main()
