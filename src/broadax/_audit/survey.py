"""One pass over a program that finds where its values are broadcast."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from jax import lax

from .._arrays.primitives import broadcast_p
from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from .._jaxpr.graph import Link, Op, Program, Value, flood
from . import provenance
from .axes import is_elementwise
from .provenance import Operand, Origin


class Sighting(NamedTuple):
    op: Op
    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    operands: Sequence[Operand]
    """Those that meet here; none for a broadcast that stands alone."""


class Survey(NamedTuple):
    program: Program
    sightings: list[Sighting]
    outputs: list[Origin]


def survey(
    program: Program,
    inputs: Sequence[Origin | None] = (),
    recall: Callable[[Any], Origin | None] = lambda array: None,
) -> Survey:
    """The broadcasts in `program`, in order.

    `inputs` has what is known of its first inputs, and `recall` gives that of a constant.
    """
    known: dict[Value, Origin] = {}

    def learn(value: Value, origin: Origin | None) -> None:
        known[value] = provenance.founded(origin or provenance.of_input(value.shape), value.shape)

    def origin_of(value: Value) -> Origin:
        if value in known:
            return known[value]
        if isinstance(link := value.maker, Link):
            sources = link.operands
            if link.carries:  # a loop's body sees the first value, and its result is the last
                sources = sources[1:] if value is link.results[-1] else sources[:1]
            known[value] = provenance.passed(list(map(origin_of, sources)), sources, value)
        else:
            learn(value, recall(value.var.val) if value.is_literal else None)
        return known[value]

    for value, origin in zip(program.top.inputs, inputs, strict=False):
        learn(value, origin)
    for scope in program.scopes:
        for value, array in zip(
            scope.constants, getattr(scope.body.held, "consts", ()), strict=False
        ):
            learn(value, recall(array))

    sightings = []
    for op in program.ops:
        # This also settles the operands of control flow, which keeps the recursion shallow.
        operands = [provenance.as_operand(origin_of(x), x.shape, op.call_site) for x in op.operands]
        elementwise = is_elementwise(op)
        for result in op.results:
            if result.maker is op:
                known[result] = provenance.of_result(op, result.shape, operands, elementwise)
        if seen := _sighting(op, operands, elementwise):
            sightings.append(seen)
    return Survey(program, sightings, list(map(origin_of, program.top.outputs)))


def _stands_alone(op: Op) -> bool:
    """Whether it is a broadcast that the same call does not go on to compute with.

    Inner jaxprs count: differentiation hoists a rank promotion out of its `scan`.
    """

    def inward(value: Value) -> list[Value]:
        passed = (r for node in value.readers if isinstance(node, Link) for r in node.results)
        return [result for result in passed if result.depth > value.depth]

    if op.primitive is not lax.broadcast_in_dim_p:
        return op.primitive is broadcast_p
    readers = (node for value in flood(op.results, inward) for node in value.readers)
    return not any(
        is_elementwise(reader) or reader.primitive in (lax.broadcast_in_dim_p, lax.concatenate_p)
        for reader in readers
        if isinstance(reader, Op) and reader.call_site == op.call_site
    )


def _sighting(op: Op, operands: Sequence[Operand], elementwise: bool) -> Sighting | None:
    pairs = list(zip(op.operands, operands, strict=True))
    indexes = op.primitive is lax.concatenate_p and any(
        x.passage.aligned != v.shape for v, x in pairs
    )
    batches = op.primitive is lax.dot_general_p and any(x.passage.squeezed for x in operands)
    meets = indexes or batches or (elementwise and len(operands) > 1)
    if not (meets or _stands_alone(op)):
        return None
    # Literals, as in `2 * x` and `jnp.zeros`, are not worth listing.
    shapes = tuple(_as_written(x) for value, x in pairs if not value.is_literal)
    out = op.results[0].shape
    if indexes:  # index arrays meet in the `concatenate` before their gather
        out = common_shape(shapes) or out
    if all(prod(shape) == prod(out) for shape in shapes) and not batches:
        return None
    names = {lax.select_n_p: "where", lax.concatenate_p: "index", lax.dot_general_p: "matmul"}
    if meets:
        return Sighting(op, names.get(op.primitive, op.name), shapes, out, operands)
    return Sighting(op, "broadcast", shapes, out, ())


def _as_written(operand: Operand) -> Shape:
    passage = operand.passage
    if passage.given:
        return passage.given.shape
    return () if operand.constant and prod(passage.aligned) == 1 else passage.aligned
