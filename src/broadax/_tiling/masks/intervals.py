"""Interval arithmetic on the elementwise operations, in NumPy when planning and in JAX in a loop.

An interval holds all results that are numbers. Of a NaN it says nothing.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays.rounding import round_p
from ..._jaxpr.graph import Op
from ..._jaxpr.primitives import primitive, primitives
from ..analysis.signatures import IDENTITIES, neutral


class Interval(NamedTuple):
    """Its ends are arrays of the value's dtype, which broadcast."""

    low: Any
    high: Any

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    def equals(self, number: Any) -> Any:
        return (self.low == number) & (self.high == number)


def exactly(x: Any) -> Interval:
    return Interval(x, x)


def anything(dtype: np.dtype) -> Interval:
    return Interval(neutral("max", dtype), neutral("min", dtype))


def module_for(*arrays: Any) -> Any:
    """NumPy, unless one of them is traced."""
    return np if all(isinstance(x, np.ndarray | np.generic) for x in arrays) else jnp


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


_SAME_NAME = "add ceil exp exp2 expm1 floor sign tanh"
_MONOTONE = {
    **{primitive(name): name for name in _SAME_NAME.split()},
    **dict.fromkeys(IDENTITIES | {round_p, lax.convert_element_type_p}, "asarray"),
    primitive("add_any"): "add",
    lax.sub_p: "subtract",
    lax.mul_p: "multiply",
    lax.neg_p: "negative",
    lax.max_p: "maximum",
    lax.min_p: "minimum",
    lax.lt_p: "less",
    lax.le_p: "less_equal",
    lax.gt_p: "greater",
    lax.ge_p: "greater_equal",
}
"""These only rise or only fall with each operand, so their extremes are at the corners."""
_ROUGH = primitives("exp exp2 expm1 tanh")
_LOGIC = {lax.and_p: "bitwise_and", lax.or_p: "bitwise_or", lax.not_p: "invert"}
COMPARISONS = primitives("lt le gt ge eq ne")


def bounds_of(op: Op, operands: Sequence[Interval]) -> Interval:
    """Of an elementwise operation. It is exact for integers that are, if it knows `op`."""
    dtype, xp = op.results[0].dtype, module_for(*itertools.chain(*operands))
    kind, are_exact = op.primitive, all(x.is_exact for x in operands)
    with np.errstate(all="ignore"):
        if kind in _RULES and (found := _RULES[kind](xp, op, *operands)):
            return found
        if kind in _MONOTONE:
            found = at_corners(getattr(xp, _MONOTONE[kind]), operands, dtype)
            return _roughly(found) if kind in _ROUGH else found
        if kind in _LOGIC and (dtype == np.bool_ or are_exact):
            return at_corners(getattr(xp, _LOGIC[kind]), operands, dtype, may_wrap=False)
    return anything(dtype)


def at_corners(
    fn: Callable[..., Any], operands: Sequence[Interval], dtype: np.dtype, may_wrap: bool = True
) -> Interval:
    xp, wide = module_for(*itertools.chain(*operands)), anything(dtype)
    corners = list(itertools.product(*(x[: 2 - x.is_exact] for x in operands)))
    ends = [xp.asarray(fn(*corner)).astype(dtype) for corner in corners]
    if len(ends) == 1 and not is_float(dtype):
        return exactly(ends[0])
    if is_float(dtype):
        low, high = reduce(xp.fmin, ends), reduce(xp.fmax, ends)
        is_known = low == low
        if len(ends) == 1 and xp is np and is_known.all():
            return exactly(ends[0])
    else:
        low, high, is_known = reduce(xp.minimum, ends), reduce(xp.maximum, ends), np.True_
        for corner in corners if may_wrap and dtype != np.bool_ else ():
            rough = fn(*(xp.asarray(x).astype(np.float32) for x in corner))
            is_known &= (rough >= 0.99 * float(wide.low)) & (rough <= 0.99 * float(wide.high))
    return Interval(xp.where(is_known, low, wide.low), xp.where(is_known, high, wide.high))


def _roughly(x: Interval) -> Interval:
    """For an operation that each compiler rounds in its own way."""
    slack = np.array(1 + 4 * jnp.finfo(x.low.dtype).eps, x.low.dtype)
    xp = module_for(*x)
    return Interval(
        xp.minimum(x.low * slack, x.low / slack), xp.maximum(x.high * slack, x.high / slack)
    )


def chosen(condition: Any, this: Interval, other: Interval) -> Interval:
    xp = module_for(condition, *this, *other)
    if isinstance(condition, np.ndarray | np.generic) and (condition.all() or not condition.any()):
        return this if condition.all() else other
    if this.is_exact and other.is_exact:
        return exactly(xp.where(condition, this.low, other.low))
    return Interval(*(xp.where(condition, *pair) for pair in zip(this, other, strict=True)))


def product(a: Interval, b: Interval, dtype: np.dtype) -> Interval:
    """Zero times anything is zero."""
    with np.errstate(all="ignore"):
        plain = at_corners(module_for(*a, *b).multiply, [a, b], dtype)
    return chosen(a.equals(0) | b.equals(0), exactly(np.zeros((), dtype)), plain)


def magnitude(x: Interval) -> Any:
    xp = module_for(*x)
    return xp.maximum(abs(x.low), abs(x.high))


def _select(xp: Any, op: Op, which: Interval, *cases: Interval) -> Interval | None:
    if op.operands[0].dtype != np.bool_ or len(cases) != 2:
        return None
    if which.is_exact:
        return chosen(which.low, cases[1], cases[0])
    either = Interval(xp.minimum(*(x.low for x in cases)), xp.maximum(*(x.high for x in cases)))
    return chosen(which.low, cases[1], chosen(which.high, either, cases[0]))


def _compared(xp: Any, op: Op, a: Interval, b: Interval) -> Interval | None:
    """For `==`, `!=`, and the `xor` of booleans."""
    if op.results[0].dtype != np.bool_:
        return None
    may = xp.asarray((a.low <= b.high) & (b.low <= a.high))
    must = may if a.is_exact and b.is_exact else may & (a.low == a.high) & (b.low == b.high)
    if op.primitive is lax.eq_p:
        return Interval(must, may)
    return exactly(~may) if must is may else Interval(~may, ~must)


def _converted(xp: Any, op: Op, x: Interval) -> Interval | None:
    if op.results[0].dtype != np.bool_:
        return None
    return _compared(xp, op, x, exactly(np.zeros((), op.operands[0].dtype)))


def _absolute(xp: Any, op: Op, x: Interval) -> Interval:
    dtype = op.results[0].dtype
    ends, zero = at_corners(abs, [x], dtype), np.zeros((), dtype)
    crosses = (x.low < 0) & (x.high > 0) & (ends.low >= 0)
    return chosen(crosses, Interval(zero, ends.high), ends)


def _power(xp: Any, op: Op, x: Interval) -> Interval | None:
    exponent = op.eqn.params.get("y", 2)
    base = x if exponent % 2 else _absolute(xp, op, x)
    return at_corners(lambda y: y**exponent, [base], op.results[0].dtype) if exponent > 0 else None


def _quotient(xp: Any, op: Op, a: Interval, b: Interval) -> Interval:
    dtype = op.results[0].dtype

    def truncated(x: Any, y: Any) -> Any:
        return (x - xp.fmod(x, y)) // y

    has_no_zero = (b.low > 0) | (b.high < 0)
    if not is_float(dtype):
        return chosen(has_no_zero, at_corners(truncated, [a, b], dtype), anything(dtype))
    plain = chosen(has_no_zero, _roughly(at_corners(xp.divide, [a, b], dtype)), anything(dtype))
    return chosen(a.equals(0), exactly(np.zeros((), dtype)), plain)


def _remainder(xp: Any, op: Op, a: Interval, b: Interval) -> Interval | None:
    """It rises with `a` for as long as the quotient stays."""
    if is_float(dtype := op.results[0].dtype):
        return None
    first, last = _quotient(xp, op, a, b)
    rises = (first == last) & (b.low == b.high)
    return chosen(rises, at_corners(xp.fmod, [a, b], dtype), anything(dtype))


def _of_positives(xp: Any, op: Op, x: Interval) -> Interval:
    zero = np.zeros((), op.results[0].dtype)
    inside = Interval(*(xp.maximum(end, zero) for end in x))
    return _roughly(at_corners(getattr(xp, op.primitive.name), [inside], zero.dtype))


def _up_to_one(xp: Any, op: Op, x: Interval) -> Interval:
    return Interval(*np.array([-1, 1], op.results[0].dtype))


_RULES: dict[Any, Callable[..., Interval | None]] = {
    **dict.fromkeys(primitives("eq ne xor"), _compared),
    **dict.fromkeys(primitives("integer_pow square"), _power),
    **dict.fromkeys(primitives("log sqrt"), _of_positives),
    **dict.fromkeys(primitives("cos erf logistic sin"), _up_to_one),
    lax.abs_p: _absolute,
    lax.convert_element_type_p: _converted,
    lax.div_p: _quotient,
    lax.mul_p: lambda _, op, a, b: product(a, b, op.results[0].dtype),
    lax.rem_p: _remainder,
    lax.select_n_p: _select,
}
