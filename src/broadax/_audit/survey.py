"""One pass over a program that finds where its values are broadcast."""

import itertools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from jax import lax

from .._arrays.primitives import broadcast_p
from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from .._jaxpr import locations
from .._jaxpr.graph import Link, Op, Program, Value, flood
from . import origins, provenance, trails
from .axes import is_elementwise
from .marks import Mark
from .notes import Note
from .origins import Operand, Origin
from .sightings import Sighting, pairs_made_by
from .trails import Handling


class Survey(NamedTuple):
    program: Program
    sightings: list[Sighting]
    collapses: list[tuple[Op, Note]]
    """Each sum that takes the last axis of some `Pairs`, and the note on their outer product."""
    origin_of: Callable[[Value], Origin]


def survey(
    program: Program,
    inputs: Sequence[Origin | None] = (),
    recall: Callable[[Any], Origin | None] = lambda array: None,
    called_by_library: bool = False,
) -> Survey:
    """The broadcasts in `program`, in order.

    `inputs` has what is known of its first inputs, and `recall` gives that of a constant.
    """
    known: dict[Value, Origin] = {}

    def learn(value: Value, origin: Origin | None) -> None:
        known[value] = origins.with_tokens(origin or origins.of_input(value.shape), value.shape)

    def origin_of(value: Value) -> Origin:
        if value in known:
            return known[value]
        if isinstance(link := value.maker, Link):
            sources = link.operands
            if link.carries:  # a loop's body sees the first value, and its result is the last
                sources = sources[1:] if value is link.results[-1] else sources[:1]
            known[value] = origins.passed(list(map(origin_of, sources)), sources, value)
        elif value.is_literal:
            learn(value, recall(value.var.val) if value.shape else origins.LITERAL)
        else:
            learn(value, None)
        return known[value]

    for value, origin in zip(program.top.inputs, inputs, strict=False):
        learn(value, origin)
    for scope in program.scopes:
        for value, array in zip(
            scope.constants, getattr(scope.body.jaxpr, "consts", ()), strict=False
        ):
            learn(value, recall(array))

    sightings, collapses = [], []
    for op in program.ops:
        site, line = op.call_site, op.user_frame
        in_library = locations.in_library(site) if site else called_by_library
        handling = Handling(line, tuple(op.frames())) if line and not op.backward else None
        operands = []
        for x in op.operands:
            origin = origin_of(x)  # settles those of control flow too, so recursion stays shallow
            if in_library and x.shape:
                known[x] = origin = origin._replace(trail=trails.handled(origin.trail, handling))
            operands.append(origins.as_operand(origin, x.shape, site, in_library))
        elementwise = is_elementwise(op)
        seen = _sighting(op, operands, elementwise)
        sightings += [seen] if seen else []
        for result in op.results:
            if result.maker is op:
                origin = provenance.of_result(
                    op, result.shape, operands, elementwise, in_library, handling
                )
                if origin.pairs and not origin.pairs.axes:
                    collapses.append((op, origin.pairs.note))
                    origin = origin._replace(pairs=None)
                if seen and not origin.pairs:
                    origin = origin._replace(pairs=pairs_made_by(seen))
                known[result] = origin
    return Survey(program, sightings, collapses, origin_of)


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


def _batches_of_gather(op: Op, table: Operand, indices: Operand) -> list[Operand]:
    """`take_along_axis` pairs its arrays' other axes, as an elementwise operation does."""
    numbers = op.eqn.params["dimension_numbers"]
    shared = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )

    def with_axes(x: Operand, axes: Sequence[int | None]) -> Operand:
        aligned = tuple(1 if i is None else x.passage.aligned[i] for i in axes)
        marks = tuple(Mark.OWN if i is None else x.marks[i] for i in axes)
        return x._replace(marks=marks, passage=x.passage._replace(aligned=aligned))

    numbered = itertools.count()
    lookups = [
        None if i in numbers.offset_dims else next(numbered)
        for i in range(len(op.results[0].shape))
    ]
    meeting = [with_axes(table, list(map(shared.get, lookups))), with_axes(indices, lookups)]
    return meeting if shared else []


def _sighting(op: Op, operands: Sequence[Operand], elementwise: bool) -> Sighting | None:
    pairs = list(zip(op.operands, operands, strict=True))
    stretched = any(x.passage.aligned != value.shape for value, x in pairs)
    indexes = (
        op.primitive is lax.concatenate_p
        and stretched
        and all(value.shape[op.eqn.params["dimension"]] == 1 for value in op.operands)
    )
    batches = op.primitive is lax.dot_general_p and any(x.passage.squeezed for x in operands)
    picks = op.primitive is lax.gather_p and stretched and _batches_of_gather(op, *operands)
    meets = indexes or batches or picks or (elementwise and len(operands) > 1)
    if not (meets or _stands_alone(op)):
        return None
    # Literals, as in `2 * x` and `jnp.zeros`, are not worth listing.
    listed = [x for value, x in pairs if not value.is_literal]
    shapes, out = tuple(map(_as_written, listed)), op.results[0].shape
    if indexes:  # index arrays meet in the `concatenate` before their gather
        out = common_shape(shapes) or out
    if all(prod(shape) == prod(out) for shape in shapes) and not batches:
        return None
    names = {lax.select_n_p: "where", lax.concatenate_p: "index", lax.dot_general_p: "matmul"}
    name = names.get(op.primitive, op.name) if meets else "broadcast"
    meeting = (picks or operands) if meets else ()
    return Sighting(op, name, shapes, out, meeting, [x.trail for x in listed])


def _as_written(operand: Operand) -> Shape:
    passage = operand.passage
    if passage.given:
        return passage.given.shape
    return () if operand.constant and prod(passage.aligned) == 1 else passage.aligned
