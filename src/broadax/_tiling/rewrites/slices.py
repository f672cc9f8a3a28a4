"""Slicing a matmul's operand and not its result, as for the `logits[:, :-1]` of a language model.

What is cut off is then never computed. And a slice needs its axis whole, so no tile could have been
shorter than a sequence. Its derivative is a pad, which moves the other way: past the matmuls of the
backward pass.
"""

from collections.abc import Collection
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ..._arrays.rounding import round_p
from ..._arrays.sharding import explicit_sharding, partitions
from ..._compat import open_jaxpr
from ..._jaxpr.equations import dead_in
from ..._jaxpr.graph import Op, Value, flood
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import primitives
from ..analysis.precheck import is_large
from ..analysis.rules import GROWTH, depth_of
from ..analysis.signatures import ELEMENTWISE, PLACEMENTS, Labels, Signature, is_move, signature_of
from .driver import Changes, Site, applied, large, rewrite

Range: TypeAlias = tuple[int, int]
Ranges: TypeAlias = tuple[Range, ...]
"""For each axis, where a part starts and ends."""
ByLabel: TypeAlias = dict[int | None, Range]

_PASS_SLICES = ELEMENTWISE | primitives(
    "broadcast_in_dim transpose dot_general iota reduce_max reduce_sum"
)
_SHAPES = {"shape", "new_sizes"}
_EXACT = primitives("convert_element_type select_n")
LINEAR = (
    PLACEMENTS
    | {round_p}
    | primitives(
        "mul div neg convert_element_type broadcast_in_dim transpose reshape dot_general reduce_sum"
    )
)


@rewrite(large(lax.slice_p, at=0), together=True)
def costly_slices_before_matmuls(_: Op, site: Site) -> Changes:
    """Moves those that spare much work, or a huge pad, before any derivative, tiles or no tiles."""
    is_short = any(GROWTH * op.results[0].size <= op.operands[0].size for op in site.matches)
    is_huge = any(
        is_large(op.eqn.invars[0], site.setting.target.bounds.kept) for op in site.matches
    )
    return _moved(site) if is_short or is_huge else {}


@rewrite(large(lax.slice_p), together=True)
def slices_before_matmuls(_: Op, site: Site) -> Changes:
    return _moved(site)


@rewrite(large(lax.slice_p, at=0))
def slices_of_masks(op: Op, _: Site) -> Changes:
    """A model may build its mask for the longest sequence. Only the part that it takes is made."""
    (x,) = op.operands

    def is_large(y: Value) -> bool:
        return GROWTH * y.size > x.size

    chain = flood([x], lambda y: filter(is_large, y.made_from))
    is_exact = all(
        y.made_by in _PASS_SLICES - {lax.dot_general_p} and not _sharded_sizes(y) for y in chain
    ) and not any(map(_may_round, chain))
    return {op: _Parts({op}, chain).steps(op)} if is_exact and _is_dense(op) else {}


def _may_round(x: Value) -> bool:
    """If so, its part could differ from the whole, which something else may read."""
    is_exact = x.made_by in _EXACT or (is_move(x.op) and x.made_by is not lax.iota_p)
    return jnp.issubdtype(x.dtype, jnp.inexact) and not is_exact


def _is_dense(op: Op) -> bool:
    return set(op.eqn.params["strides"] or [1]) == {1}


def _moved(site: Site) -> Changes:
    scope, dense = site.scope, filter(_is_dense, site.matches)
    if not (trims := {op for op in dense if follows_a_matmul(op.operands[0])}):
        return {}
    sizes = (zip(op.operands[0].shape, op.results[0].shape, strict=True) for op in trims)
    trimmed = {n for pairs in sizes for n, kept in pairs if n != kept}
    if any(
        trimmed & _sharded_sizes(x) for op in filter(signature_of, scope.ops) for x in op.operands
    ):
        return {}  # on an explicit mesh, such an operand could not be sliced
    parts = _Parts(trims, chain_around([op.operands[0] for op in trims]))
    return if_less_work({op: parts.steps(op) for op in scope.ops}, site)


def if_less_work(changes: Changes, site: Site) -> Changes:
    """If something else reads the whole result of a matmul, it would now be computed twice."""
    old, new = (open_jaxpr(applied(site.scope, each)) for each in ({}, changes))
    unused = {id(new.eqns[i]) for i in dead_in(new)}
    needed = {op: [eqn for eqn in eqns if id(eqn) not in unused] for op, eqns in changes.items()}
    return needed if _multiply_adds(new) < _multiply_adds(old) else {}


def _sharded_sizes(value: Value) -> set[int]:
    parts = partitions(explicit_sharding(value.var.aval), len(value.shape))
    return {n for n, part in zip(value.shape, parts, strict=True) if part}


def _multiply_adds(jaxpr: Any) -> int:
    dead, matmuls = dead_in(jaxpr), ((i, x) for i, x in enumerate(jaxpr.eqns) if depth_of(x))
    counts = (depth_of(x) * x.outvars[0].aval.size for i, x in matmuls if i not in dead)
    return sum(n for n in counts if type(n) is int)


def follows_a_matmul(x: Value) -> bool:
    """Elementwise, or in another shape."""

    def before(value: Value) -> list[Value]:
        passes = value.made_by in ELEMENTWISE or value.made_by in (lax.reshape_p, lax.transpose_p)
        return [each for each in value.made_from if passes and each.size == x.size]

    return any(each.made_by is lax.dot_general_p for each in flood([x], before))


def chain_around(values: Collection[Value]) -> set[Value]:
    """The matmuls' results that `values` follow from, and all that follows up to the next matmul.

    A part of one of these is made from parts, as are the sums of a softmax on the way.
    """
    least = min(x.size for x in values)

    def before(x: Value) -> list[Value]:
        return [y for y in x.made_from if not depth_of(x.op) and y.size >= least]

    def after(x: Value) -> list[Value]:
        return [y for op in x.reader_ops if not depth_of(op) for y in op.results]

    return flood((x for x in flood(values, before) if x.maker), after)


def _signature_of(op: Op) -> Signature | None:
    """Also of a reshape that only adds or drops size-1 axes, as the gradient of `keepdims` does."""
    if op.primitive is not lax.reshape_p:
        return signature_of(op)
    shapes = op.operands[0].shape, op.results[0].shape
    if op.eqn.params["dimensions"] or len({tuple(n for n in x if n != 1) for x in shapes}) > 1:
        return None
    old, new = (
        tuple(None if n == 1 else i - x[:i].count(1) for i, n in enumerate(x)) for x in shapes
    )
    return Signature([old], [new])


def _whole(value: Value) -> Ranges:
    return tuple((0, n) for n in value.shape)


def _by_label(value: Value, labels: Labels, ranges: Ranges) -> ByLabel:
    return {x: r for x, r, n in zip(labels, ranges, value.shape, strict=True) if r != (0, n)}


def _ranges(value: Value, labels: Labels, parts: ByLabel) -> Ranges:
    return tuple(map(parts.get, labels, _whole(value)))  # type: ignore[arg-type]


class _Parts:
    """Makes the equations for parts of values. Those that nothing needs are dropped afterwards."""

    def __init__(self, trims: set[Op], chain: Collection[Value]) -> None:
        """A part of a value in the `chain` is made from parts."""
        self._trims, self._chain = trims, chain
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
        may_pass = not only_slice and value in self._chain
        may_pass &= value.made_by is not lax.iota_p or value.dtype.kind in "iu"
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
        params = op.eqn.params | dict.fromkeys(op.eqn.params.keys() & _SHAPES, var.aval.shape)
        new = op.eqn.replace(invars=operands, outvars=[var], params=params)
        if op.primitive is lax.iota_p and (start := parts.get(params["dimension"], [0])[0]):
            offset = np.array(start, params["dtype"])
            self._eqns += traced_as(new, lambda: lax.iota_p.bind(**params) + offset, [])
        else:
            self._eqns.append(new)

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
        scales = op.primitive in LINEAR and places and not is_divisor
        signature = _signature_of(op) if adds or scales else None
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
        if ranges != _whole(result) and not depth_of(op):
            self._padded[result] = ranges
        return True


def _variable(value: Value, ranges: Ranges) -> core.Var:
    return core.Var(value.var.aval.update(shape=tuple(end - start for start, end in ranges)))
