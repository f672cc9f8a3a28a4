"""The table of accumulations: how to spot each in fewer than 32 bits, and how to widen it.

`precise` applies the fixes to backward passes; `audit` reports where they would apply.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend import core

from .._arrays.operands import is_narrow
from .._arrays.primitives import sum_p
from .._arrays.rounding import round_p
from .._compat import open_jaxpr, with_jaxpr

Eqn: TypeAlias = Any
"""A jaxpr equation. JAX's own annotations hide the shapes and dtypes of its variables."""
Pair = tuple[Any, Any]


class Rule(NamedTuple):
    what: str
    """The accumulation, in a user's words."""
    find: Callable[[Eqn], list[Pair]]
    """The operand and the result of each narrow accumulation in an equation."""
    fix: Callable[[Eqn], list[Eqn]]
    """Equations to stand in its place, with the same operands and results."""


def _narrow(var: Any) -> bool:
    return isinstance(var.aval, jax.core.ShapedArray) and is_narrow(var.aval.dtype)


def _when(adds: Callable[[Eqn], bool], operand: int = 0) -> Callable[[Eqn], list[Pair]]:
    def find(eqn: Eqn) -> list[Pair]:
        pairs = zip(eqn.invars[operand:], eqn.outvars, strict=False)
        return [(x, out) for x, out in pairs if _narrow(out) and adds(eqn)]

    return find


def _wide(var: Any) -> core.Var:
    return core.Var(var.aval.update(dtype=np.dtype(np.float32), weak_type=False))


def _conversion(like: Eqn, source: Any, target: Any) -> Eqn:
    params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type, "sharding": None}
    return like.replace(
        primitive=lax.convert_element_type_p,
        invars=[source],
        outvars=[target],
        params=params,
        effects=core.no_effects,
    )


def _rounding(like: Eqn, source: Any, target: Any) -> Eqn:
    cast = _conversion(like, source, target)
    if target.aval.weak_type:
        return cast
    return cast.replace(primitive=round_p, params={"dtype": target.aval.dtype})


def _widened(eqn: Eqn, operands: Iterable[int], results: Iterable[int], **params: Any) -> list[Eqn]:
    """`eqn` with the given operands and results in float32, between conversions."""
    invars, outvars = list(eqn.invars), list(eqn.outvars)
    before, after = [], []
    for i in operands:
        invars[i] = _wide(invars[i])
        before.append(_conversion(eqn, eqn.invars[i], invars[i]))
    for i in results:
        outvars[i] = _wide(outvars[i])
        after.append(_rounding(eqn, outvars[i], eqn.outvars[i]))
    return [
        *before,
        eqn.replace(invars=invars, outvars=outvars, params=eqn.params | params),
        *after,
    ]


def _in_float32(eqn: Eqn, **params: Any) -> list[Eqn]:
    operands = [i for i, var in enumerate(eqn.invars) if _narrow(var)]
    return _widened(eqn, operands, [i for i, v in enumerate(eqn.outvars) if _narrow(v)], **params)


def _planned_sum(eqn: Eqn) -> list[Eqn]:
    x, out = eqn.invars[0].aval, eqn.outvars[0].aval
    params = {
        "shape": out.shape,
        "positions": tuple(i for i in range(x.ndim) if i not in eqn.params["axes"]),
        "sharding": eqn.params["out_sharding"],
        "dtype": out.dtype,
    }
    return [eqn.replace(primitive=sum_p, params=params)]


def _wide_scatter(eqn: Eqn) -> list[Eqn]:
    scalar = jax.ShapeDtypeStruct((), np.float32)
    return _in_float32(eqn, update_jaxpr=open_jaxpr(jax.make_jaxpr(lax.add)(scalar, scalar)))


def _running_sums(eqn: Eqn) -> list[tuple[int, int, list[Eqn]]]:
    """A `scan`'s narrow carries that are only added to: operand number, result number, additions.

    That is how the backward pass collects the cotangent of a constant that the body closes over.
    """
    body = open_jaxpr(eqn.params["jaxpr"])

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carries = unstacked(eqn.outvars, body.outvars)
    first = unstacked(eqn.invars, body.invars) - carries
    reads = [(v, e) for e in body.eqns for v in e.invars if isinstance(v, core.Var)]
    uses = Counter([v for v, _ in reads] + [v for v in body.outvars if isinstance(v, core.Var)])
    reader = dict(reads)
    found = []
    for carry in range(carries):
        var, chain = body.invars[first + carry], []
        while uses[var] == 1 and var in reader and reader[var].primitive.name == "add_any":
            chain.append(reader[var])
            (var,) = reader[var].outvars
        if chain and var is body.outvars[carry] and uses[var] == 1 and _narrow(var):
            found.append((first + carry, carry, chain))
    return found


def _find_running_sums(eqn: Eqn) -> list[Pair]:
    return [(eqn.invars[i], eqn.outvars[j]) for i, j, _ in _running_sums(eqn)]


def _wide_scan(eqn: Eqn) -> list[Eqn]:
    body = open_jaxpr(eqn.params["jaxpr"])
    invars, outvars = list(body.invars), list(body.outvars)
    sums = _running_sums(eqn)
    replacements = {}
    for i, j, chain in sums:
        old, total = invars[i], _wide(invars[i])
        invars[i] = total
        for add in chain:
            (term,) = (var for var in add.invars if var is not old)
            wide_term, (old,) = _wide(term), add.outvars
            wide_add = add.replace(invars=[total, wide_term], outvars=[total := _wide(old)])
            replacements[id(add)] = [_conversion(add, term, wide_term), wide_add]
        outvars[j] = total
    eqns = [new for old in body.eqns for new in replacements.get(id(old), [old])]
    jaxpr = with_jaxpr(eqn.params["jaxpr"], body.replace(invars=invars, outvars=outvars, eqns=eqns))
    return _widened(eqn, [i for i, _, _ in sums], [j for _, j, _ in sums], jaxpr=jaxpr)


def _overlapping(spacing: str) -> Callable[[Eqn], bool]:
    return lambda eqn: any(
        size > step
        for size, step in zip(eqn.params["window_dimensions"], eqn.params[spacing], strict=True)
    )


def _long(eqn: Eqn, axes: Iterable[int]) -> bool:
    return any(eqn.invars[0].aval.shape[axis] not in (0, 1) for axis in axes)


_ACROSS_DEVICES = Rule("a sum across devices", _when(lambda eqn: True), _in_float32)

RULES = {
    "reduce_sum": Rule("a sum", _when(lambda e: _long(e, e.params["axes"])), _planned_sum),
    "scatter-add": Rule(
        "a gather's gradient", _when(lambda e: not e.params["unique_indices"], 2), _wide_scatter
    ),
    "scan": Rule("the gradient of a constant in a scan", _find_running_sums, _wide_scan),
    "cumsum": Rule("a running sum", _when(lambda e: _long(e, [e.params["axis"]])), _in_float32),
    "reduce_window_sum": Rule(
        "a pooling gradient", _when(_overlapping("base_dilation")), _in_float32
    ),
    "select_and_scatter_add": Rule(
        "a pooling gradient", _when(_overlapping("window_strides")), _in_float32
    ),
    "psum": _ACROSS_DEVICES,
    "psum_invariant": _ACROSS_DEVICES,
    "reduce_scatter": _ACROSS_DEVICES,
}
