"""Slicing a matmul's operand and not its result, as for the `logits[:, :-1]` of a language model.

A slice needs its axis whole, so no tile could be shorter than a sequence. Its derivative is a pad,
which moves the other way: past the matmuls of the backward pass.
"""

from typing import Any, TypeAlias

import numpy as np
from jax import lax
from jax.extend import core

from ..._arrays.rounding import round_p
from ..._arrays.sharding import explicit_sharding, partitions
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..analysis.rules import GROWTH, depth_of
from ..analysis.signatures import ELEMENTWISE, PLACEMENTS, Labels, Signature, signature_of
from .driver import Changes, Site, applied, large, rewrite
from .tidying import dead_code

Range: TypeAlias = tuple[int, int]
Ranges: TypeAlias = tuple[Range, ...]
"""For each axis, where a part starts and ends."""
ByLabel: TypeAlias = dict[int | None, Range]

_PASS_SLICES = ELEMENTWISE | primitives("broadcast_in_dim transpose dot_general")
_LINEAR = primitives("mul div neg convert_element_type transpose dot_general reduce_sum")
_PASS_ZEROS = _LINEAR | PLACEMENTS | {round_p}


@rewrite(large(lax.slice_p), together=True)
def slices_before_matmuls(_: Op, site: Site) -> Changes:
    scope, setting = site.scope, site.setting
    if not (trims := set(filter(_trims_a_matmul, site.matches))):
        return {}
    sizes = (zip(op.operands[0].shape, op.results[0].shape, strict=True) for op in trims)
    trimmed = {n for pairs in sizes for n, kept in pairs if n != kept}
    if any(trimmed & _sharded_sizes(x) for op in scope.ops for x in op.operands):
        return {}  # on an explicit mesh, such an operand could not be sliced
    parts = _Parts(trims, setting.least)
    changes = {op: parts.steps(op) for op in scope.ops}
    # If something else reads the whole result, it would now be computed twice.
    new = dead_code(applied(scope, changes), setting)
    return {} if _matmuls(new) > _matmuls(scope.body.jaxpr) else changes


def _sharded_sizes(value: Value) -> set[int]:
    parts = partitions(explicit_sharding(value.var.aval), len(value.shape))
    return {n for n, part in zip(value.shape, parts, strict=True) if part}


def _matmuls(jaxpr: core.Jaxpr) -> int:
    return sum(eqn.primitive is lax.dot_general_p for eqn in jaxpr.eqns)


def _trims_a_matmul(op: Op) -> bool:
    """Whether this slice keeps most of an array that follows elementwise from a matmul."""
    (x,), (part,) = op.operands, op.results

    def before(value: Value) -> list[Value]:
        passes = value.made_by in ELEMENTWISE
        return [each for each in value.made_from if passes and each.shape == x.shape]

    keeps_most = GROWTH * part.size > x.size and set(op.eqn.params["strides"] or [1]) == {1}
    return keeps_most and any(each.made_by is lax.dot_general_p for each in flood([x], before))


def _whole(value: Value) -> Ranges:
    return tuple((0, n) for n in value.shape)


def _by_label(value: Value, labels: Labels, ranges: Ranges) -> ByLabel:
    return {x: r for x, r, n in zip(labels, ranges, value.shape, strict=True) if r != (0, n)}


def _ranges(value: Value, labels: Labels, parts: ByLabel) -> Ranges:
    return tuple(map(parts.get, labels, _whole(value)))  # type: ignore[arg-type]


class _Parts:
    """Makes the equations for parts of values. Those that nothing needs are dropped afterwards."""

    def __init__(self, trims: set[Op], least: int) -> None:
        self._trims, self._least = trims, least
        self._shapes = {op.operands[0].shape for op in trims}
        self._variables: dict[tuple[Value, Ranges], Any] = {}
        self._padded: dict[Value, Ranges] = {}
        """The values that are zero outside these ranges."""

    def steps(self, op: Op) -> list[Eqn]:
        """What takes the place of `op`. The operations come in program order."""
        self._like, self._eqns, params = op.eqn, list[Eqn](), op.eqn.params
        if op in self._trims:
            ranges = tuple(zip(params["start_indices"], params["limit_indices"], strict=True))
            self._compute(op.operands[0], ranges, op.results[0].var)
        elif not self._passes_zeros(op):
            self._eqns.append(op.eqn)
            if op.primitive is lax.pad_p and op.results[0].shape in self._shapes:
                self._note_zeros(op)
        return self._eqns

    def _part(self, value: Value, ranges: Ranges, only_slice: bool = False) -> Any:
        if ranges == _whole(value):
            return value.var
        if (value, ranges) not in self._variables:
            self._compute(value, ranges, _variable(value, ranges), only_slice)
        return self._variables[value, ranges]

    def _compute(self, value: Value, ranges: Ranges, var: Any, only_slice: bool = False) -> None:
        """From the parts of its operands, or else by a slice."""
        self._variables[value, ranges], op = var, value.maker
        may_pass = not only_slice and value.footprint > self._least
        if may_pass and isinstance(op, Op) and op.primitive in _PASS_SLICES:
            signature = signature_of(op)
            if signature and None not in (parts := _by_label(value, signature.results[0], ranges)):
                return self._on_parts(op, signature, parts, var)
        like, ends = self._like.replace(outvars=[var]), zip(*ranges, strict=True)
        self._eqns += traced_as(like, lambda x: lax.slice(x, *ends), [value.var])

    def _on_parts(self, op: Op, signature: Signature, parts: ByLabel, var: Any) -> None:
        """Runs `op` within these ranges of its labels. What feeds the matmul is only sliced."""
        operands = [
            self._part(
                x, _ranges(x, labels, parts), depth_of(op) > 0 and x.shape not in self._shapes
            )
            for x, labels in zip(op.operands, signature.operands, strict=True)
        ]
        params = op.eqn.params | dict.fromkeys(op.eqn.params.keys() & {"shape"}, var.aval.shape)
        self._eqns.append(op.eqn.replace(invars=operands, outvars=[var], params=params))

    def _note_zeros(self, pad: Op) -> None:
        (inner, filler), edges = pad.operands, pad.eqn.params["padding_config"]
        is_plain = all(low >= 0 and high >= 0 and not between for low, high, between in edges)
        if is_plain and filler.is_number(0):
            ranges = tuple((x[0], x[0] + n) for x, n in zip(edges, inner.shape, strict=True))
            self._padded[pad.results[0]] = ranges
            self._variables[pad.results[0], ranges] = inner.var

    def _passes_zeros(self, op: Op) -> bool:
        """If `op` is linear in a padded operand, runs it unpadded, and pads the result."""
        places = [i for i, x in enumerate(op.operands) if x in self._padded]
        adds = op.primitive in primitives("add add_any") and len(places) == 2
        is_divisor = op.primitive is lax.div_p and places != [0]
        scales = op.primitive in _PASS_ZEROS and places and not is_divisor
        signature = signature_of(op) if adds or scales else None
        if not signature or len({self._padded[op.operands[i]] for i in places}) > 1:
            return False
        x, (result,) = op.operands[places[0]], op.results
        parts = _by_label(x, signature.operands[places[0]], self._padded[x])
        ranges = _ranges(result, signature.results[0], parts)
        inner = self._variables[result, ranges] = _variable(result, ranges)
        self._on_parts(op, signature, parts, inner)
        edges = [(low, n - high, 0) for (low, high), n in zip(ranges, result.shape, strict=True)]
        zero = np.zeros((), result.dtype)
        self._eqns += traced_as(op.eqn, lambda part: lax.pad(part, zero, edges), [inner])
        if ranges != _whole(result) and result.size == x.size:
            self._padded[result] = ranges
        return True


def _variable(value: Value, ranges: Ranges) -> core.Var:
    return core.Var(value.var.aval.update(shape=tuple(end - start for start, end in ranges)))
