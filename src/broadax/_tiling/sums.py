"""Planning, for the CPU, the sums that are not tiled, in view of what produces their operands."""

from collections.abc import Collection, Iterable

import jax.numpy as jnp

from .._arrays.primitives import as_sum_to_shape, lowered_sum_p
from .._compat import LIBRARY_FUSES_WRONGLY
from .._cpu.sum_plan import MIN_RUN
from .._jaxpr.graph import Op, Value, flood
from .._jaxpr.parameters import Eqn
from .signatures import ELEMENTWISE

_ARITHMETIC = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "square", "integer_pow", "abs", "exp", "log"}
)
"""Operations that XLA does not simplify until an operand is gone, as it may a `where`."""


def _operands(value: Value, names: Collection[str] | None = None) -> Iterable[Value]:
    op = value.maker
    if not isinstance(op, Op) or op.eqn.params.get("y") == 0:  # `x ** 0`
        return ()
    fused = not op.name.startswith("reduce_") if names is None else op.name in names
    return op.operands if fused else ()


def _is_clear_of_the_faults(x: Value, in_memory: Collection[Value]) -> bool:
    """Whether `x` varies along every axis and comes from no matmul: see `LIBRARY_FUSES_WRONGLY`."""
    sources = flood([x], lambda value: _operands(value, _ARITHMETIC))
    if not any(value in in_memory and value.shape == x.shape for value in sources):
        return False
    return all(
        value.maker.name != "dot_general" if value.maker else value in in_memory or not value.shape
        for value in flood([x], _operands)
    )


def planned(op: Op, in_memory: Collection[Value]) -> Eqn:
    """The equation of `op`, or its replacement if it is a sum of floats."""
    params, (x, *_) = as_sum_to_shape(op.eqn), op.operands or op.results
    if params is None or not jnp.issubdtype(x.dtype, jnp.floating):
        return op.eqn
    # The library computes an operand row by row, and pays for each. A loop does not.
    short_rows = x.maker and x.maker.name in ELEMENTWISE and min(x.shape[-1:], default=0) < MIN_RUN
    safe = not LIBRARY_FUSES_WRONGLY or _is_clear_of_the_faults(x, in_memory)
    params |= {"dtype": op.results[0].dtype, "in_place": safe and not short_rows}
    return op.eqn.replace(primitive=lowered_sum_p, params=params)
