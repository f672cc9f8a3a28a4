"""Everything that differs between the supported JAX versions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

_BEFORE_0_12 = jax.__version_info__ < (0, 12)

MAX_KEPT_RUN = 16384 if _BEFORE_0_12 else math.inf
"""Beyond this innermost kept run, the CPU kernel library of jaxlib 0.10 is 20 to 100 times
slower. That of 0.12 has no such limit; 0.11 is unmeasured, and the limit is the safe guess."""


def axes_to_reduce(shape: Sequence[Any], axes: Sequence[int]) -> tuple[int, ...]:
    """`axes`, and before JAX 0.12 the size-1 axes too.

    XLA drops a kept size-1 axis with a reshape. Between a fused producer and the reduce, that makes
    the CPU library of jaxlib 0.10 up to 50 times slower, and crashes it at rank 7.
    """
    return tuple(i for i, size in enumerate(shape) if i in axes or (size == 1 and _BEFORE_0_12))


def open_jaxpr(value: Any) -> core.Jaxpr:
    """The equations of a jaxpr, closed or not. In JAX 0.12 the two are one class."""
    return value if isinstance(value, core.Jaxpr) else value.jaxpr


def with_jaxpr(value: Any, jaxpr: core.Jaxpr) -> Any:
    """`jaxpr`, closed like `value`."""
    return jaxpr if isinstance(value, core.Jaxpr) else value.replace(jaxpr=jaxpr)


class Primitive(core.Primitive):
    """A primitive that `expansion` can write in `lax` operations.

    JAX 0.12 asks for that before lowering wherever a type is unreduced. JAX 0.10 does not.
    """

    def __init__(self, name: str, expansion: Callable[..., jax.Array]) -> None:
        super().__init__(name)
        self.expansion = expansion

    def is_high(self, *avals: Any, **params: Any) -> bool:
        sharding = params.get("sharding")
        unreduced = sharding is not None and sharding.spec.unreduced
        return any(aval.is_high for aval in avals) or bool(unreduced and not _BEFORE_0_12)

    def to_lojax(self, *args: Any, **params: Any) -> jax.Array:
        return self.expansion(*args, **params)
