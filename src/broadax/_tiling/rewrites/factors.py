"""Letting a `logsumexp` and its gradient share one pass, and one exponential.

`sum(g * e / sum(e) * x)` needs a pass for `sum(e)` first. `g / sum(e) * sum(e * x)` does not. But
without their factor the terms could overflow, and scaled down they could underflow. So they are
scaled up, and only if a sum overflows is it taken again, scaled down. See `emit/attempts.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._arrays.exponents import decomposed, joined
from ..._cpu.tiles import MAX_FEATURES
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..analysis.rules import depth_of
from ..analysis.signatures import signature_of, unstretched
from ..markers import retried_p, scale_p
from .driver import Changes, Site, large, rewrite

_ADDS = primitives("add add_any sub")
_LINEAR = _ADDS | primitives("mul div neg broadcast_in_dim transpose reduce_sum dot_general")
_KEEP_ORDER = primitives("broadcast_in_dim stop_gradient")

_HEADROOM = 24
"""For so many bits of `g`, in either direction, the terms are as safe as they are with it."""


class _Factor(NamedTuple):
    divides: bool
    array: Value
    rows: Sequence[int]
    """The axes of the exponentials that it varies along."""


class _Terms(NamedTuple):
    """A value that is linear in the exponentials."""

    axes: dict[int, int]
    """Where their axes lie in it."""
    factors: tuple[_Factor, ...]
    """Those that it is computed without."""


class _Powers(NamedTuple):
    """`exp(x - x.max(axes))`."""

    peak: Op
    guarded: bool
    """Whether the shift is 0 where the maximum is not finite."""


def _is_number(x: Value, number: float) -> bool:
    return unstretched(x)[0].is_number(number)


def _as_powers(exp: Op) -> _Powers | None:
    (x,), guarded = exp.operands, False
    if not (x.made_by is lax.sub_p and x.dtype in (np.float32, np.float64)):
        return None
    scores, shift = x.made_from
    _, rows = unstretched(shift)
    while shift.maker:
        match shift.maker.primitive, shift.made_from:
            case lax.reduce_max_p, [source] if source is scores:
                axes = shift.op.eqn.params["axes"]
                kept = [i for i, n in enumerate(scores.shape) if n != 1 and i not in axes]
                return _Powers(shift.op, guarded) if kept == rows else None
            case lax.max_p, [lowest, rest] if _is_number(lowest, -np.inf):
                shift = rest
            case lax.select_n_p, [test, zero, rest] if _is_number(zero, 0) and test.maker:
                if test.maker.primitive is not lax.is_finite_p or test.made_from != [rest]:
                    return None
                shift, guarded = rest, True
            case kind, [rest] if kind in _KEEP_ORDER:
                shift = rest
            case _:
                return None
    return None


@rewrite(large(lax.exp_p, on=lambda setting: setting.target.has_sweeps and not setting.devices))
def shared_powers(exp: Op, _: Site) -> Changes:
    """A `logsumexp` guards its shift, and the softmax in its gradient does not.

    They differ only where the maximum is not finite, and there the sum is its exponential. So both
    get the same equations, which `duplicates` then merges.
    """
    powers, readers = _as_powers(exp), exp.results[0].reader_ops
    if not (powers and powers.guarded and len(readers) == len(exp.results[0].readers) == 1):
        return {}
    (total,), peak = readers, powers.peak
    scores, axes = peak.operands[0], peak.eqn.params["axes"]
    near = (op for sub in scores.reader_ops for op in sub.results[0].reader_ops)
    twins = [op for op in near if op.primitive is lax.exp_p and _as_powers(op) == (peak, False)]
    if not twins or total.primitive is not lax.reduce_sum_p or total.eqn.params["axes"] != axes:
        return {}
    ends = [scores.var, peak.results[0].var]
    changes = {op: traced_as(op.eqn, partial(_powers, axes=axes), ends) for op in (exp, *twins)}
    return changes | {total: _followed_by(total, _unless_infinite, peak.results)}


def _powers(scores: jax.Array, peak: jax.Array, axes: Sequence[int]) -> jax.Array:
    return lax.exp(scores - lax.expand_dims(peak, axes))


def _unless_infinite(total: jax.Array, peak: jax.Array) -> jax.Array:
    return lax.select(lax.is_finite(peak), total, lax.exp(peak))


def _followed_by(op: Op, fn: Callable[..., jax.Array], others: Sequence[Value]) -> list[Eqn]:
    bare = core.Var(op.results[0].var.aval)
    rest = traced_as(op.eqn, fn, [bare, *(x.var for x in others)])
    return [op.eqn.replace(outvars=[bare]), *rest]


@rewrite(large(lax.exp_p, on=lambda setting: setting.target.has_lanes and not setting.devices))
def late_factors(exp: Op, _: Site) -> Changes:
    """Moves the factors of a softmax behind its sums, if all that they go into ends in such sums.

    The result may run only if `has_its_attempts` holds for its schedule.
    """
    if not (found := _as_powers(exp)):
        return {}
    powers, peak = exp.results[0], found.peak
    terms = {powers: _Terms({i: i for i, n in enumerate(powers.shape) if n != 1}, ())}
    waiting, changes = set(powers.reader_ops), Changes()
    summed = terms[powers].axes.keys() & peak.eqn.params["axes"]
    count = prod(powers.shape[axis] for axis in summed)
    shifts = _HEADROOM, -_HEADROOM - count.bit_length()
    while waiting and summed:
        waiting.remove(op := min(waiting, key=lambda op: op.number))
        x, new = next(x for x in op.operands if x in terms), _after(op, terms, peak)
        if new is None:
            if any(terms[each].factors for each in op.operands if each in terms):
                return {}
            continue
        (result,) = op.results
        if new.factors != terms[x].factors:
            scaled = partial(_scaled, None if terms[x].factors else shifts)
            changes[op] = traced_as(op.eqn, scaled, [x.var])
        if not summed.isdisjoint(new.axes):
            if new.factors and len(result.reader_ops) < len(result.readers):
                return {}
            terms[result] = new
            waiting.update(result.reader_ops)
        elif new.factors:
            arrays = [factor.array for factor in new.factors]
            changes[op] = _followed_by(op, partial(_with_factors, new, shifts), arrays)
    return changes


def _after(op: Op, terms: dict[Value, _Terms], peak: Op) -> _Terms | None:
    """What the result of `op` is, or `None` if the factors cannot pass it."""
    places = [i for i, x in enumerate(op.operands) if x in terms]
    own, result = terms[op.operands[places[0]]], op.results[0]
    if op.primitive not in _LINEAR or not (signature := signature_of(op)):
        return None
    if op.primitive in _ADDS:
        return own if [terms.get(x) for x in op.operands] == [own, own] else None
    if len(places) > 1 or (op.primitive is lax.div_p and places != [0]):
        return None
    labels, kept = signature.operands[places[0]], signature.results[0]
    axes = {i: kept.index(labels[at]) for i, at in own.axes.items() if labels[at] in kept}
    new = prod(n for label, n in zip(kept, result.shape, strict=True) if label not in labels)
    if (
        result.dtype != op.operands[places[0]].dtype
        or (depth_of(op) and new > MAX_FEATURES)
        or not all(axis in axes for factor in own.factors for axis in factor.rows)
    ):
        return None
    factors = own.factors
    if op.primitive in (lax.mul_p, lax.div_p) and op.operands[places[0]].shape == result.shape:
        array, along = unstretched(op.operands[1 - places[0]])
        rows = {at: i for i, at in axes.items() if i not in peak.eqn.params["axes"]}
        if rows.keys() >= set(along) and _waits_for(array, peak):
            factors += (_Factor(op.primitive is lax.div_p, array, [rows[at] for at in along]),)
    return _Terms(axes, factors)


def _waits_for(x: Value, peak: Op) -> bool:
    """Whether `x` follows from the maximum. Any other factor, such as a bandwidth, stays put."""

    def later_sources(value: Value) -> list[Value]:
        return value.made_from if value.maker and value.op.number > peak.number else []

    return peak.results[0] in flood([x], later_sources)


def _scaled(shifts: Sequence[int] | None, x: jax.Array) -> jax.Array:
    return x * scale_p.bind(shifts=shifts, dtype=x.dtype) if shifts else x


def _with_factors(
    terms: _Terms, shifts: Sequence[int], first: jax.Array, *arrays: jax.Array
) -> jax.Array:
    """The exponents are kept apart, so that nothing overflows or underflows before the end."""
    fits = lax.is_finite(first)
    total, exponent = decomposed(lax.select(fits, first, retried_p.bind(first)))
    exponent -= jnp.where(fits, np.int32(shifts[0]), np.int32(shifts[1]))
    for factor, array in zip(terms.factors, arrays, strict=True):
        places = [terms.axes[axis] for axis in factor.rows]
        ordered = array.squeeze().transpose(np.argsort(places))
        mantissa, bits = decomposed(lax.broadcast_in_dim(ordered, total.shape, sorted(places)))
        total = total / mantissa if factor.divides else total * mantissa
        exponent = exponent - bits if factor.divides else exponent + bits
    return joined(total, exponent)
