"""One pass over a program that lists its broadcasts."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from .._jaxpr.graph import Link, Op, Program, Value, flood
from . import provenance
from .provenance import ELEMENTWISE, Origin, aligned_shape

_JOINS = ELEMENTWISE | {"concatenate"}
"""Where operands meet. Index arrays do so in the `concatenate` before their gather."""
_ON_THE_WAY = _JOINS | {"broadcast_in_dim", "convert_element_type"}


class Sighting(NamedTuple):
    op: Op
    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    accident: bool


def survey(program: Program) -> list[Sighting]:
    """The broadcasts in `program`, in order."""
    given = [value for scope in program.scopes for value in scope.constants] + program.top.inputs
    known = {value: provenance.of_input(value.var) for value in given}

    def origin_of(value: Value) -> Origin:
        if value not in known and isinstance(link := value.maker, Link):
            sources = link.operands
            if link.carries:  # a loop's body sees the first value, and its result is the last
                sources = sources[1:] if value is link.results[-1] else sources[:1]
            known[value] = provenance.passed(list(map(origin_of, sources)), value.var)
        return known.get(value, Origin())

    sightings = []
    for op in program.ops:
        # This also settles the operands of control flow, which keeps the recursion shallow.
        origins = [provenance.seen_from(op.call_site, origin_of(value)) for value in op.operands]
        then = _next_in_the_same_call(op)
        results = provenance.of_results(op.eqn, origins, op.call_site, then, op.context.vmaps)
        known.update((v, o) for v, o in zip(op.results, results, strict=True) if v.maker is op)
        if seen := _in_operation(op, origins, then):
            sightings.append(seen)
    return sightings


def _next_in_the_same_call(op: Op) -> set[str]:
    """What the call that broadcasts a value does with it next.

    Inner jaxprs count: differentiation hoists a rank promotion out of its `scan`.
    """

    def inward(value: Value) -> list[Value]:
        passed = (r for node in value.readers if isinstance(node, Link) for r in node.results)
        return [result for result in passed if result.depth > value.depth]

    values = flood(op.results, inward) if op.name == "broadcast_in_dim" else ()
    readers = (node for value in values for node in value.readers if isinstance(node, Op))
    return {
        reader.name for reader in readers if reader.call_site == op.call_site and not reader.bodies
    }


def _in_operation(op: Op, origins: Sequence[Origin], then: set[str]) -> Sighting | None:
    stands_alone = op.name == "broadax_broadcast" or (
        op.name == "broadcast_in_dim" and then.isdisjoint(_ON_THE_WAY)
    )
    if not (stands_alone or op.name in _JOINS):
        return None
    out, pairs = op.results[0].shape, list(zip(op.operands, origins, strict=True))
    if op.name == "concatenate":
        if all(aligned_shape(value.var, origin) == value.shape for value, origin in pairs):
            return None
        out = common_shape([o.promotion[0] for o in origins if o.promotion]) or out
    # Literals, as in `2 * x` and `jnp.zeros`, are not worth listing.
    shapes = tuple(
        origin.promotion[0] if origin.promotion else value.shape
        for value, origin in pairs
        if not value.is_literal
    )
    if all(prod(shape) == prod(out) for shape in shapes):
        return None
    if stands_alone:
        return Sighting(op, "broadcast", shapes, out, False)
    operation = {"select_n": "where", "concatenate": "index"}.get(op.name, op.name)
    accident = provenance.is_accident(op.eqn, origins, op.context.vmaps)
    return Sighting(op, operation, shapes, out, accident)
