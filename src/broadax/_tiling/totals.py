"""Joining the tiles' shares of a reduction over the axis that is cut."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from .blocks import JOINS

MAX_PLAIN_STEPS = 256
"""With more tiles than this, a running sum also keeps what its roundings have lost."""


def neutral(name: str, dtype: np.dtype) -> np.ndarray:
    """The value that changes nothing in a reduction."""
    if name in ("sum", "or", "prod"):
        return np.array(name == "prod", dtype)
    if name == "and":
        return ~np.zeros((), dtype)
    if dtype == np.bool_:
        return np.array(name == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(getattr(jnp.iinfo(dtype), "min" if name == "max" else "max"), dtype)
    most = np.inf if np.isinf(np.array(np.inf).astype(dtype)) else float(jnp.finfo(dtype).max)
    end = -most if name == "max" else most
    return np.array(complex(end, end) if jnp.issubdtype(dtype, jnp.complexfloating) else end, dtype)


class Total(NamedTuple):
    """The reduction `name` over so many tiles. Its state is a pair, whose last is the result."""

    name: str
    tiles: int

    def empty(self, share: Any) -> tuple[Any, jax.Array]:
        """From the type of a share."""

        def filled(aval: Any, name: str) -> jax.Array:
            return jnp.full_like(ad.zeros_like_aval(aval), neutral(name, aval.dtype))

        if self.name not in JOINS:
            return filled(share[0], self.name.removeprefix("arg")), filled(share[1], "sum")
        total = filled(share, self.name)
        inexact = self.name == "sum" and jnp.issubdtype(share.dtype, jnp.inexact)
        return total if inexact and self.tiles > MAX_PLAIN_STEPS else None, total

    def joined(self, state: tuple[Any, jax.Array], share: Any) -> tuple[Any, jax.Array]:
        if self.name not in JOINS:  # as in one array, the first extreme wins, and a NaN is one
            (old, was), (new, place) = state, share
            better = new < old if self.name == "argmin" else new > old
            better |= (new != new) & (old == old)
            return jnp.where(better, new, old), jnp.where(better, place, was)
        lost, total = state
        if lost is None:
            return None, JOINS[self.name](total, share)
        share += lost
        new = total + share
        return jnp.where(jnp.isfinite(new), share - (new - total), jnp.zeros_like(new)), new
