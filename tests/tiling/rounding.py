"""A compiler that rounds differently in each place, and running an accelerator's loops on the CPU.

`jittered(x)` is `x`, with 0 or 1 added to its last bit. Which of the two depends on the value, and
on the place in the lowered program. So equal elements stay equal in one place, and a result that
needs two places to agree comes out wrong.
"""

import itertools
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from broadax._tiling.frontend import lowering
from broadax._tiling.targets import target_for

_MARK = lax.Tolerance(ulps=77)
"""`fast` must know the primitive, so it is a `tan` that asks for this accuracy."""
_places = itertools.count(1)


def _with_last_bit_changed(x, salt):
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    mixed = bits.astype(np.uint32) + np.uint32(salt * 0x9E3779B9 % 2**32)
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(factor)
    changed = lax.bitcast_convert_type(bits + (mixed >> 31).astype(bits.dtype), x.dtype)
    return jnp.where(jnp.isfinite(x) & jnp.isfinite(changed) & (x != 0), changed, x)


def _lower(context, x, *, accuracy):
    if accuracy != _MARK:
        return [stablehlo.tan(x)]
    changed = partial(_with_last_bit_changed, salt=next(_places))
    return mlir.lower_fun(changed, multiple_results=False)(context, x)


mlir.register_lowering(lax.tan_p, _lower, cacheable=False)


@jax.custom_jvp
def jittered(x):
    return lax.tan(x, accuracy=_MARK)


jittered.defjvp(lambda primals, tangents: (jittered(*primals), tangents[0]))


def as_on_a_gpu(fn):
    """`fn` with the loops that a GPU gets. XLA:CPU cannot run all that an export for one holds."""

    def target(_, max_bytes):
        return target_for("cuda", max_bytes)

    def call(*args):
        with mock.patch.object(lowering, "target_for", target):
            return jax.jit(lambda *args: fn(*args))(*args)

    return call


LOOPS = {"cpu": jax.jit, "gpu": as_on_a_gpu}
