"""Planning, for the CPU, the sums that are not tiled, in view of what produces their operands."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..._arrays.operands import is_narrow
from ..._arrays.primitives import as_sum_to_shape, lowered_sum_p
from ..._compat import LIBRARY_FUSES_WRONGLY, MAX_KEPT_RUN, unfused
from ..._cpu.sum_plan import MIN_RUN, NEGLIGIBLE
from ..._cpu.tiles import LONG_ROW, MIN_BYTES, SLOW_FUNCTIONS
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..analysis.fusion import ends_of, readers_past_moves
from ..analysis.rules import GROWTH
from ..analysis.signatures import ELEMENTWISE

_ARITHMETIC = primitives(
    "add add_any sub mul div neg square integer_pow abs exp log "
    "sqrt rsqrt tanh logistic log1p sin cos max min"
)
"""XLA keeps all operands of these. It may simplify a `where` to one branch, which could be a
broadcast."""
_REDUCES = primitives(
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor "
    "reduce_window reduce_window_sum reduce_window_max reduce_window_min"
)

_ELEMENTWISE_OR_SHIFTS = ELEMENTWISE | primitives("concatenate pad slice")


def _fused_operands(value: Value) -> Iterable[Value]:
    op = value.maker
    return op.operands if isinstance(op, Op) and op.primitive not in _REDUCES else ()


def _places(axis: tuple[Value, int]) -> Iterator[tuple[Value, int]]:
    """The axes of the operands that this axis of a value is computed along."""
    value, place = axis
    if not isinstance(op := value.maker, Op) or op.eqn.params.get("y") == 0:  # `x ** 0`
        return
    for x in op.operands if op.primitive in (*_ARITHMETIC, lax.broadcast_in_dim_p) else ():
        places = op.eqn.params.get("broadcast_dimensions", range(len(x.shape)))
        yield from ((x, i) for i, at in enumerate(places) if at == place and x.shape[i] != 1)


def _is_clear_of_the_faults(x: Value, in_memory: Collection[Value]) -> bool:
    """Whether `x` varies along every axis and comes from no matmul: see `LIBRARY_FUSES_WRONGLY`."""
    return all(
        n == 1 or any(value in in_memory for value, _ in flood([(x, axis)], _places))
        for axis, n in enumerate(x.shape)
    ) and all(
        value.maker.primitive is not lax.dot_general_p
        if value.maker
        else value in in_memory or not value.shape
        for value in flood([x], _fused_operands)
    )


def _reads_shifted_slices(x: Value) -> bool:
    """Whether it is like `abs(a[1:] - a[:-1])`, whose slices the library would have stored."""

    def before(value: Value) -> list[Value]:
        fused = value.made_by in _ELEMENTWISE_OR_SHIFTS
        return [y for y in value.made_from if fused and GROWTH * y.size > x.size]

    ops = {y.maker for y in flood([x], before) if before(y)}
    reads = [y for op in ops if op for y in set(op.operands)]
    slices = (op for op in ops if op and op.primitive is lax.slice_p)
    return any(reads.count(op.operands[0]) > 1 for op in slices)


def _is_summed_and_read_again(value: Value) -> bool:
    """Whether the loop of a guarded sum would compute it, and so would some other kernel."""
    ends = ends_of(value)
    return len(ends) > 1 and any(isinstance(x, Op) and as_sum_to_shape(x.eqn) for x in ends)


def planned(
    op: Op, in_memory: Collection[Value], room: int, left_alone: Collection[core.Var]
) -> Sequence[Eqn]:
    """What to run for `op`. A slow function is stored where a guarded sum would repeat it."""
    is_slow = op.primitive in SLOW_FUNCTIONS and op.eqn.outvars[0] in left_alone
    if LIBRARY_FUSES_WRONGLY and is_slow and _is_summed_and_read_again(op.results[0]):
        fn = partial(op.primitive.bind, **op.eqn.params)
        return traced_as(op.eqn, lambda x: unfused(fn(x)), op.eqn.invars)
    return [_planned(op, in_memory, room, left_alone)]


def _planned(
    op: Op, in_memory: Collection[Value], room: int, left_alone: Collection[core.Var]
) -> Eqn:
    """The equation of `op`, or its replacement if it is a sum of floats.

    A sum that the library may get wrong always gets a plan. But a plan may store an operand that
    XLA would fuse away, so any other of over `room` bytes gets none. It would also break up what
    the library fuses well: a computed operand with long rows, a far larger array that reads the
    sum, and the regions that are faster as they are, whose results are `left_alone`.
    """
    params, (x, *_) = as_sum_to_shape(op.eqn), op.operands or op.results
    if params is None or not jnp.issubdtype(x.dtype, jnp.floating):
        return op.eqn
    params |= {"dtype": op.results[0].dtype, "in_place": False}
    at_risk = LIBRARY_FUSES_WRONGLY and not _is_clear_of_the_faults(x, in_memory)
    if at_risk or (x.footprint > MIN_BYTES and _reads_shifted_slices(x)):
        return op.eqn.replace(primitive=lowered_sum_p, params=params)
    is_elementwise = x.made_by in ELEMENTWISE
    if is_elementwise and x.footprint > room and not is_narrow(x.dtype):
        return op.eqn
    long_rows = x.maker and LONG_ROW <= min(x.shape[-1:], default=0) <= MAX_KEPT_RUN
    is_plain = op.primitive is lax.reduce_sum_p and not is_narrow(x.dtype)
    fed = (y for reader in readers_past_moves(op.results[0]) for y in reader.results)
    is_minor = any(y.size > NEGLIGIBLE * x.size for y in fed)
    if is_plain and (long_rows or is_minor or op.eqn.outvars[0] in left_alone):
        return op.eqn
    # The library computes an operand row by row, and pays for each. A loop does not.
    short_rows = is_elementwise and min(x.shape[-1:], default=0) < MIN_RUN
    return op.eqn.replace(primitive=lowered_sum_p, params=params | {"in_place": not short_rows})
