"""Slicing a matmul's operand and not its result, as for the `logits[:, :-1]` of a language model.

A slice needs its axis whole, so no tile could be shorter than a sequence. Its derivative is a pad,
which moves the other way: past the matmuls of the backward pass.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from ..._arrays.rounding import round_p
from ..._arrays.sharding import explicit_sharding, partitions
from ..._compat import open_jaxpr
from ..._jaxpr.equations import assembled, in_place_of
from ..._jaxpr.graph import Op, Scope, Value, flood, top_of
from ..._jaxpr.primitives import primitives
from ..analysis.growth import GROWTH
from ..analysis.signatures import ELEMENTWISE, PLACEMENTS, Labels, signature_of
from ..analysis.values import bytes_of, depth_of, made_from, maker_of, size_of

Range: TypeAlias = tuple[int, int]
Ranges: TypeAlias = tuple[Range, ...]
"""For each axis, where a part starts and ends."""

_PASS_SLICES = ELEMENTWISE | primitives("broadcast_in_dim transpose dot_general")
_LINEAR = primitives("mul div neg convert_element_type transpose dot_general reduce_sum")
_PASS_ZEROS = _LINEAR | PLACEMENTS | {round_p}


def with_early_slices(flat: core.Jaxpr, least: int) -> core.Jaxpr:
    """`flat`, changed if it trims the result of a matmul that takes over `least` bytes."""
    if not any(eqn.primitive is lax.slice_p for eqn in flat.eqns):
        return flat
    scope = top_of(flat)
    if not (trims := {op for op in scope.ops if _trims_a_matmul(op, least)}):
        return flat
    trimmed = {
        n
        for op in trims
        for n, kept in zip(op.operands[0].shape, op.results[0].shape, strict=True)
        if n != kept
    }
    if any(trimmed & _sharded_sizes(x) for op in scope.ops for x in op.operands):
        return flat  # on an explicit mesh, such an operand could not be sliced
    closed = jax.make_jaxpr(_Rewrite(scope, trims, least))(*(var.aval for var in flat.invars))
    new, _ = partial_eval.dce_jaxpr(
        open_jaxpr(closed), [True] * len(flat.outvars), instantiate=True
    )
    # If something else reads the whole result, it would now be computed twice.
    return flat if closed.consts or _matmuls(new) > _matmuls(flat) else new


def _sharded_sizes(value: Value) -> set[int]:
    parts = partitions(explicit_sharding(value.var.aval), len(value.shape))
    return {n for n, part in zip(value.shape, parts, strict=True) if part}


def _matmuls(jaxpr: core.Jaxpr) -> int:
    return sum(eqn.primitive is lax.dot_general_p for eqn in jaxpr.eqns)


def _trims_a_matmul(op: Op, least: int) -> bool:
    if op.primitive is not lax.slice_p or set(op.eqn.params["strides"] or [1]) != {1}:
        return False
    (x,), (part,) = op.operands, op.results

    def before(value: Value) -> list[Value]:
        passes = value.maker and value.maker.primitive in ELEMENTWISE
        return [each for each in made_from(value) if passes and each.shape == x.shape]

    large = bytes_of(part) > least and GROWTH * size_of(part) > size_of(x)
    return large and any(each.maker and depth_of(maker_of(each)) for each in flood([x], before))


def _whole(value: Value) -> Ranges:
    return tuple((0, n) for n in value.shape)


def _by_label(value: Value, labels: Labels, ranges: Ranges) -> dict[int | None, Range]:
    return {
        label: r for label, r, all_ in zip(labels, ranges, _whole(value), strict=True) if r != all_
    }


def _ranges(value: Value, labels: Labels, parts: dict[int | None, Range]) -> Ranges:
    return tuple(map(parts.get, labels, _whole(value)))  # type: ignore[arg-type]


class _Rewrite:
    """Runs a scope. What nothing needs is traced too, and dropped afterwards."""

    def __init__(self, scope: Scope, trims: set[Op], least: int) -> None:
        self.scope, self.trims, self.least = scope, trims, least
        self.arrays: dict[tuple[Value, Ranges], Any] = {}
        self.padded: dict[Value, Ranges] = {}
        """The values that are zero outside these ranges."""

    def __call__(self, *arguments: Any) -> list[Any]:
        self._keep(self.scope.inputs, arguments)
        shapes = {op.operands[0].shape for op in self.trims}
        for op in self.scope.ops:
            with in_place_of(op.eqn):
                if op in self.trims:
                    params = op.eqn.params
                    ranges = tuple(
                        zip(params["start_indices"], params["limit_indices"], strict=True)
                    )
                    self._keep(op.results, [self._part(op.operands[0], ranges)])
                    continue
                if self._passes_zeros(op):
                    continue
            variables = [core.Var(x.var.aval) for x in op.operands]
            alone = assembled(variables, [op.eqn.replace(invars=variables)], op.eqn.outvars)
            operands = [self._part(x, _whole(x)) for x in op.operands]
            self._keep(op.results, jax.core.eval_jaxpr(alone, (), *operands))
            if op.primitive is lax.pad_p and op.results[0].shape in shapes:
                self._note_zeros(op, operands[0])
        return [self._part(x, _whole(x)) for x in self.scope.outputs]

    def _keep(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        self.arrays.update(((x, _whole(x)), array) for x, array in zip(values, arrays, strict=True))

    def _part(self, value: Value, ranges: Ranges) -> Any:
        if value.is_literal:
            return value.var.val
        if (value, ranges) not in self.arrays:
            self.arrays[value, ranges] = self._computed(value, ranges)
        return self.arrays[value, ranges]

    def _computed(self, value: Value, ranges: Ranges) -> Any:
        op = value.maker
        if isinstance(op, Op) and op.primitive in _PASS_SLICES and bytes_of(value) > self.least:
            signature = signature_of(op)
            if signature and None not in (parts := _by_label(value, signature.results[0], ranges)):
                return self._on_parts(op, parts)
        return self._sliced(value, ranges)

    def _sliced(self, value: Value, ranges: Ranges) -> Any:
        if ranges == _whole(value) or (value, ranges) in self.arrays:
            return self._part(value, ranges)
        return lax.slice(self._part(value, _whole(value)), *zip(*ranges, strict=True))

    def _on_parts(self, op: Op, parts: dict[int | None, Range]) -> Any:
        """The result of `op` within these ranges of its labels."""
        signature, params = signature_of(op), dict(op.eqn.params)
        assert signature
        operands = []
        for x, labels in zip(op.operands, signature.operands, strict=True):
            # What feeds the matmul is sliced, and not computed again.
            is_smaller = depth_of(op) and x.shape not in {
                trim.operands[0].shape for trim in self.trims
            }
            operands.append(
                (self._sliced if is_smaller else self._part)(x, _ranges(x, labels, parts))
            )
        if "shape" in params:
            ranges = _ranges(op.results[0], signature.results[0], parts)
            params["shape"] = tuple(stop - start for start, stop in ranges)
        with in_place_of(op.eqn):
            return op.eqn.primitive.bind(*operands, **params)

    def _note_zeros(self, pad: Op, inner: Any) -> None:
        (_, filler), edges = pad.operands, pad.eqn.params["padding_config"]
        plain = all(low >= 0 and high >= 0 and not between for low, high, between in edges)
        if plain and filler.is_literal and filler.var.val == 0:
            ranges = tuple(
                (low, low + n) for (low, _, _), n in zip(edges, inner.shape, strict=True)
            )
            self.padded[pad.results[0]] = ranges
            self.arrays[pad.results[0], ranges] = inner

    def _passes_zeros(self, op: Op) -> bool:
        """If `op` is linear in a padded operand, runs it unpadded, and pads the result."""
        places = [i for i, x in enumerate(op.operands) if x in self.padded]
        adds = op.primitive in primitives("add add_any") and len(places) == 2
        scales = (
            op.primitive in _PASS_ZEROS
            and places
            and (op.primitive is not lax.div_p or places == [0])
        )
        signature = signature_of(op) if adds or scales else None
        if not signature or len({self.padded[op.operands[i]] for i in places}) > 1:
            return False
        x, (result,) = op.operands[places[0]], op.results
        parts = _by_label(x, signature.operands[places[0]], self.padded[x])
        inner, ranges = self._on_parts(op, parts), _ranges(result, signature.results[0], parts)
        edges = [(low, n - high, 0) for (low, high), n in zip(ranges, result.shape, strict=True)]
        self._keep([result], [lax.pad(inner, np.zeros((), result.dtype), edges)])
        if ranges != _whole(result):
            self.arrays[result, ranges] = inner
            self.padded |= {result: ranges} if size_of(result) == size_of(x) else {}
        return True
