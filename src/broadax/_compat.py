"""Everything that differs between the supported JAX versions."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

MAX_KEPT_RUN = 16384 if jax.__version_info__ < (0, 12) else math.inf
"""Beyond this innermost kept run, the CPU kernel library of jaxlib 0.10 is 20 to 100 times
slower. That of 0.12 has no such limit; 0.11 is unmeasured, and the limit is the safe guess."""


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
        return any(aval.is_high for aval in avals) or bool(unreduced and _UNREDUCED_IS_HIGH)

    def to_lojax(self, *args: Any, **params: Any) -> jax.Array:
        return self.expansion(*args, **params)


_UNREDUCED_IS_HIGH = jax.__version_info__ >= (0, 11)
