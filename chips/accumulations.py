"""One small program for each kind of sum, in stock JAX and with broadax."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

import broadax as bx

from .reading import COLLECTIVES

ROWS, WIDTH = 8192, 256
BF16 = jnp.bfloat16
VECTOR, BATCH = ((WIDTH,), BF16), ((ROWS, WIDTH), BF16, "data")
TABLE, INDICES = ((WIDTH, WIDTH), BF16), ((ROWS,), jnp.int32, "data")


class Accumulation(NamedTuple):
    stock: Callable
    arguments: list
    """The shape, dtype and partitions of each."""
    operations: tuple[str, ...]
    """The operations that hold the running total in the compiled program."""
    devices: int = 1
    ours: Callable | None = None
    """By default, `stock` under `precise`."""


def gradient(fn):
    """From the first argument of `fn`, a cotangent and the other arguments, to a cotangent."""
    return lambda x, g, *rest: jax.vjp(lambda x: fn(x, *rest), x)[1](g)[0]


def mapped(fn, *specs, out=None):
    """`fn` under `shard_map`, on whichever mesh each call is compiled for."""
    return lambda *args: jax.shard_map(fn, in_specs=specs, out_specs=P(out))(*args)


bias = gradient(lambda b: jnp.broadcast_to(b, (ROWS, WIDTH)))
embedding = gradient(lambda table, indices: table[indices])
local_bias = gradient(mapped(lambda b, x: x + b, P(), P("data"), out="data"))
weight = gradient(lambda w, x: x @ w)
_WINDOWS = 16 * np.arange(ROWS)[:, None], np.arange(WIDTH)
_SIGNAL = (16 * (ROWS - 1) + WIDTH,), BF16

ACCUMULATIONS = {
    "A bias's gradient": Accumulation(bias, [VECTOR, BATCH], ("reduce",)),
    "The same in float16": Accumulation(
        bias, [((WIDTH,), jnp.float16), ((ROWS, WIDTH), jnp.float16)], ("reduce",)
    ),
    "An embedding's gradient": Accumulation(embedding, [TABLE, BATCH, INDICES], ("scatter",)),
    "A constant's gradient in a `scan`": Accumulation(
        gradient(lambda w, xs: lax.map(lambda x: x * w, xs)), [VECTOR, BATCH, BATCH], ("while",)
    ),
    "The gradient of overlapping windows": Accumulation(
        gradient(lambda x: x[jnp.add(*jnp.broadcast_arrays(*_WINDOWS))]),
        [_SIGNAL, BATCH],
        ("scatter", "add"),
        ours=gradient(lambda x: bx.sliding_window_view(x, WIDTH, step=16)),
    ),
    "A bias's all-reduce, on an automatic mesh": Accumulation(
        bias, [VECTOR, BATCH], COLLECTIVES, 4
    ),
    "A bias's all-reduce, in `shard_map`": Accumulation(
        local_bias, [((1, WIDTH), BF16), BATCH, BATCH], COLLECTIVES, 4
    ),
    "An embedding's all-reduce": Accumulation(embedding, [TABLE, BATCH, INDICES], COLLECTIVES, 4),
    "A weight's all-reduce": Accumulation(weight, [TABLE, BATCH, BATCH], COLLECTIVES, 4),
    "The gradient of a value used 8 times": Accumulation(
        lambda x, *gs: gradient(lambda x: (x,) * 8)(x, gs), [TABLE] * 9, ("add",)
    ),
    "A forward `segment_sum`": Accumulation(
        lambda x, ids: jax.ops.segment_sum(x, ids, WIDTH), [BATCH, INDICES], ("scatter",)
    ),
}
