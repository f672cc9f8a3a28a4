"""Keeping XLA from changing how a value is rounded. See NOTE [Ties]."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..targets.target import Target


def hidden(number: Any) -> Any:
    """A number that the compiler does not know while it simplifies loops and branches."""
    return lax.optimization_barrier(number)


def hidden_zero() -> jax.Array:
    """-0.0, which changes nothing that it is added to. So a fused `a * b + zero` is `a * b`.

    It comes out of a loop, since jaxlib 0.10 drops barriers before it fuses.
    """
    return lax.fori_loop(np.int32(0), hidden(np.int32(1)), lambda _, x: -x, np.float32(0))


def isolated(arrays: Any, target: Target) -> Any:
    """A tree of arrays, in memory. XLA may not keep a narrow float in float32 instead."""

    def rounded(x: jax.Array) -> jax.Array:
        if not (jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2):
            return x
        return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)

    return target.barrier(jax.tree.map(rounded, arrays))
