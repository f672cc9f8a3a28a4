"""The *bulk* operations, which a tile runs as they are, on a slice of their independent axes.

They are convolutions, poolings, factorisations and loops. XLA has its own kernels for them, whose
time we cannot foresee. So one is cut only if it has an array too large to keep.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

from jax import lax
from jax.extend import core

from ..._jaxpr.equations import assembled
from ..._jaxpr.expansions import is_function
from ..._jaxpr.graph import Op, Scope, Value, top_of
from ..._jaxpr.inlining import inlined, is_choice_for_kernels, is_plain_call
from ..._jaxpr.primitives import CUSTOM_CALLS, piece_p, primitive, primitives, run_p
from ..._jaxpr.wiring import Body, bodies_of, wiring_of
from ..._views.primitives import add_p, read_p
from ..targets.target import Bounds
from .precheck import fits_a_run, obstacle, precheck
from .rules import GROWTH
from .signatures import (
    FACTORISATIONS,
    INDEXINGS,
    POOLINGS,
    RESHAPES,
    Labels,
    Signature,
    holds_numbers,
    indexing_of,
    order_of,
    signature_of,
)

LOOPS = primitives("scan while custom_linear_solve")
_CONTROL_FLOW = LOOPS | {lax.cond_p}
_CALLS = CUSTOM_CALLS | {run_p, piece_p, primitive("remat2")}

Axis: TypeAlias = tuple[Value, int]


def bulk_signature(op: Op, bounds: Bounds) -> Signature | None:
    """`None` unless it is a bulk operation that is worth cutting."""
    if op.primitive is piece_p:
        return independence_of(op.eqn.params["jaxpr"]).signature()
    return _plain_signature(op) if _largest(op) > bounds.bulk else None


def _largest(op: Op) -> int:
    return max((x.footprint for x in (*op.operands, *op.results)), default=0)


def _plain_signature(op: Op) -> Signature | None:
    is_convolution = op.primitive is lax.conv_general_dilated_p
    is_batched = op.primitive in POOLINGS or op.primitive in FACTORISATIONS
    if not (
        (is_convolution or is_batched) and all(map(holds_numbers, (*op.operands, *op.results)))
    ):
        return None
    if is_convolution:
        return _convolution(op)
    if not (batches := {axis: axis for axis in _batch_axes(op) if op.results[0].shape[axis] > 1}):
        return None
    operands, results = ([_labels(x, batches) for x in side] for side in (op.operands, op.results))
    return Signature(operands, results)


def _labels(x: Value, labels: dict[int, Any]) -> Labels:
    return tuple(labels.get(axis) if n != 1 else None for axis, n in enumerate(x.shape))


def _batch_axes(op: Op) -> Iterable[int]:
    params, rank = op.eqn.params, len(op.operands[0].shape)
    if op.primitive in FACTORISATIONS:
        has_vectors = op.primitive in primitives("lu_pivots_to_permutation tridiagonal_solve")
        return range(rank - 2 + has_vectors)
    keys = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    return (
        axis
        for axis in range(rank)
        if not any(params["padding"][axis])
        and all(params[x][axis] == 1 for x in keys if x in params)
    )


def _convolution(op: Op) -> Signature:
    """It is a matmul at each place. In a kernel's gradient, the summed axis is the examples'."""
    params, (images, kernel) = op.eqn.params, op.operands
    has_one = [params[f"{kind}_group_count"] == 1 for kind in ("batch", "feature")]
    batch, summed, made = (i if x else None for i, x in enumerate((*has_one, all(has_one))))
    pairs = (batch, summed), (made, summed), (batch, made)
    each = zip((images, kernel, *op.results), params["dimension_numbers"], pairs, strict=True)
    *operands, result = (_labels(x, dict(zip(spec, own, strict=False))) for x, spec, own in each)
    return Signature(operands, [result])


def is_worth_cutting(loop: Op, bounds: Bounds, tangents: Collection[core.Var] = ()) -> bool:
    """Whether it is a large loop, and slices of it are small. Its body must have no tiles itself.

    The gradient of one of the `tangents` would be a sum over any axis that this lacks.
    """
    if loop.primitive not in LOOPS or obstacle(loop.eqn) or _largest(loop) <= bounds.bulk:
        return False
    if any(_needs_tiles(x.jaxpr, bounds) for x in _run_by(loop)):
        return False
    inputs = [x for x in dict.fromkeys(loop.operands) if not x.is_literal]
    found = Independence(assembled([x.var for x in inputs], [loop.eqn], loop.eqn.outvars))
    ends = zip((*inputs, *loop.results), (*found.top.inputs, *found.top.outputs), strict=True)
    needed = [
        {found.label(inner, axis): n for axis, n in enumerate(inner.shape)}
        for x, inner in ends
        if x.readers and (GROWTH * x.footprint > _largest(loop) or x.var in tangents)
        if not found.is_unread(inner)
    ]
    shared = set.intersection(*map(set, needed)) - {None} if needed and found.is_known else ()
    return bool(shared) and _largest(loop) <= bounds.room * prod(needed[0][x] for x in shared)


def _needs_tiles(body: Any, bounds: Bounds) -> bool:
    """Whether it grows an array well past those that it takes and gives. A slice would store it."""
    scope, grown = top_of(body), max(precheck(body).largest.values(), default=0)
    ends = (x.footprint for x in (*scope.inputs, *scope.outputs))
    return grown > max(bounds.least, GROWTH * max(ends, default=0))


def _run_by(op: Op) -> Sequence[Body]:
    bodies = bodies_of(op.eqn)
    return bodies[2:3] if op.primitive is lax.linear_solve_p else bodies


def _is_call(eqn: Any) -> bool:
    return eqn.primitive in _CALLS or is_plain_call(eqn) or is_choice_for_kernels(eqn)


class Independence:
    """Along which axes nothing interacts in a program, which may hold control flow.

    Axes that some operation matches with each other are in one class. A class is independent unless
    an operation reduces it, needs it whole or counts along it, or one array has it twice.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._whole: list[Axis] = []
        self._values: list[Value] = []
        self._read: set[Value] = set()
        self.bodies: dict[Op, list[tuple[Body, Scope]]] = {}
        self.is_known = True
        """Whether each operation can be run again."""
        self.top = self._scope(jaxpr)
        for x in self._values:
            roots = [self._root((x, axis)) for axis, n in enumerate(x.shape) if n != 1]
            self._whole += (root for root in roots if roots.count(root) > 1)
        whole = set(map(self._root, self._whole))
        ends = (self._root(x) for x in _axes((*self.top.inputs, *self.top.outputs)))
        self._labels = {x: i for i, x in enumerate(dict.fromkeys(ends)) if x not in whole}

    @property
    def inner_ops(self) -> list[Op]:
        """Those in the bodies of its control flow."""
        return [op for bodies in self.bodies.values() for _, scope in bodies for op in scope.ops]

    def label(self, x: Value, axis: int) -> int | None:
        """That of its class, if this is independent."""
        return self._labels.get(self._root((x, axis)))

    def is_unread(self, x: Value) -> bool:
        """Whether it is an input that no body takes, as the matrix of a solver may be."""
        return x.maker is None and x not in self._read

    def signature(self) -> Signature | None:
        """Its labels are those that all results have."""
        operands, results = (
            [[self.label(x, axis) for axis in range(len(x.shape))] for x in side]
            for side in (self.top.inputs, self.top.outputs)
        )
        shared = set.intersection(*map(set, results))
        first, last = (
            [tuple(y if y in shared else None for y in x) for x in xs] for xs in (operands, results)
        )
        return Signature(first, last) if self.is_known and shared - {None} else None

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis)) is not None:
            axis = parent
        return axis

    def _match(self, pairs: Iterable[tuple[Axis, Axis]]) -> None:
        for a, b in ((self._root(a), self._root(b)) for a, b in pairs):
            if a != b:
                self._parents[b] = a

    def _scope(self, maybe_closed: Any) -> Scope:
        scope = top_of(inlined(maybe_closed, _is_call))
        self._whole += _axes(scope.constants)
        self._values += (*scope.inputs, *(x for op in scope.ops for x in op.results))
        for op in scope.ops:
            if op.primitive in _CONTROL_FLOW and "branches_platforms" not in op.eqn.params:
                self._control_flow(op)
            else:
                self.is_known &= fits_a_run(op.eqn) and not (
                    is_function(op.eqn) or bodies_of(op.eqn)
                )
                self._operation(op)
        return scope

    def _operation(self, op: Op) -> None:
        arrays, signature = (*op.operands, *op.results), signature_of(op) or _plain_signature(op)
        if op.primitive in RESHAPES and signature:
            signature = _reshape(op)
        if not signature or op.primitive in (read_p, add_p):
            self._whole += _axes(arrays)
            return
        kept, firsts = {y for x in signature.results for y in x}, dict[int, Axis]()
        for x, labels in zip(arrays, (*signature.operands, *signature.results), strict=True):
            for axis in _axes([x]):
                if (label := labels[axis[1]]) is None or label not in kept:
                    self._whole.append(axis)
                else:
                    self._match([(firsts.setdefault(label, axis), axis)])
        if op.primitive is lax.iota_p:
            self._whole.append((op.results[0], op.eqn.params["dimension"]))
        elif op.primitive in INDEXINGS:
            self._whole += ((op.operands[0], axis) for axis in indexing_of(op).indexed)
        elif op.primitive is primitive("tile"):
            self._whole += (
                (op.results[0], i) for i, n in enumerate(op.eqn.params["reps"]) if n > 1
            )

    def _control_flow(self, op: Op) -> None:
        def match(outer: Value, inner: Value) -> None:
            """What a `scan` stacks has one more axis."""
            steps = len(outer.shape) - len(inner.shape)
            self._whole += [(outer, 0)] * steps
            self._match(((outer, axis + steps), (x, axis)) for x, axis in _axes([inner]))

        wiring: Any = wiring_of(op.eqn)
        self.is_known &= not op.eqn.effects
        self.bodies[op] = [(body, self._scope(body.jaxpr)) for body in _run_by(op)]
        for body, scope in self.bodies[op]:
            self._read.update(op.operands[i] for i in body.takes)
            for number, inner in zip(body.takes, scope.inputs, strict=True):
                match(op.operands[number], inner)
            for number, inner in zip(body.gives, scope.outputs, strict=False):
                match(op.results[number], inner)
        for number, result in zip(wiring.carried, op.results, strict=False):
            match(op.operands[number], result)
            if op.primitive is lax.while_p:  # under `vmap`, each example has its own condition
                conditions = _axes(self.bodies[op][0][1].outputs)
                self._match(((result, axis), (x, axis)) for x, axis in conditions)


def _axes(values: Iterable[Value]) -> Iterator[Axis]:
    return ((x, axis) for x in values for axis, n in enumerate(x.shape) if n != 1)


def _reshape(op: Op) -> Signature:
    """An axis stays if it keeps its size, and so do the axes before it together."""
    (x,), (result,), order = op.operands, op.results, order_of(op)
    shape = [x.shape[axis] for axis in order]
    places = {(prod(result.shape[:i]), n): i for i, n in enumerate(result.shape)}
    labels = {axis: places.get((prod(shape[:i]), shape[i])) for i, axis in enumerate(order)}
    return Signature([_labels(x, labels)], [_labels(result, {i: i for i in labels.values()})])  # type: ignore[misc]


independence_of = lru_cache(maxsize=16)(Independence)
