"""One pass over a jaxpr that lists its broadcasts and its narrow accumulations."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from jax.extend import core

from .._integers.arguments import Shape
from .._integers.shapes import common_shape
from . import provenance
from .accumulations import RULES
from .locations import Frame, call_site, user_frame
from .provenance import ELEMENTWISE, Origin, aligned_shape, shape_of
from .walker import Context, inner_jaxprs

_JOINS = ELEMENTWISE | {"concatenate"}
"""Where operands meet. Index arrays do so in the `concatenate` before their gather."""
_ON_THE_WAY = _JOINS | {"broadcast_in_dim", "convert_element_type"}
_UNKNOWN = Origin()


class Sighting(NamedTuple):
    operation: str
    operand_shapes: tuple[Shape, ...]
    shape: Shape
    backward: bool
    frame: Frame | None
    """The user's frame, or `None` until an enclosing equation supplies one."""
    accident: bool = False
    narrow_dtype: Any = None
    """Set for an accumulation, which is no broadcast."""


def survey(program: core.Jaxpr) -> list[Sighting]:
    """What `program` holds, in order."""
    # Each cache is there so that a function which is called many times is read once.

    @functools.cache
    def outline(jaxpr: core.Jaxpr) -> list[tuple[core.JaxprEqn, Frame | None, list[core.Jaxpr]]]:
        return [(e, call_site(e.source_info.traceback), inner_jaxprs(e)) for e in jaxpr.eqns]

    @functools.cache
    def readers(jaxpr: core.Jaxpr) -> dict[int, set[tuple[Frame | None, str]]]:
        """The call sites and primitives that read each variable, by its id.

        Inner jaxprs count: differentiation hoists a rank promotion out of its `scan`.
        """
        found = defaultdict(set)
        for eqn, site, inners in outline(jaxpr):
            for var in () if inners else eqn.invars:
                found[id(var)].add((site, eqn.primitive.name))
            for inner in inners:
                for var, argument in _operands(eqn, inner):
                    uses = readers(inner).get(id(argument), ())
                    found[id(var)].update((at or site, name) for at, name in uses)
        return found

    @functools.cache
    def visit(
        jaxpr: core.Jaxpr, arguments: tuple[Origin, ...], outer: Context
    ) -> tuple[list[Origin], list[Sighting]]:
        known = {id(var): provenance.of_input(var) for var in jaxpr.constvars}
        known.update(zip(map(id, jaxpr.invars), arguments, strict=True))

        def origin_of(var: Any) -> Origin:
            return known.get(id(var), _UNKNOWN)

        sightings = []
        for eqn, site, inners in outline(jaxpr):
            context = outer.enter(eqn)
            origins = [provenance.seen_from(site, origin_of(var)) for var in eqn.invars]
            uses = readers(jaxpr).get(id(eqn.outvars[0]), ()) if eqn.outvars else ()
            then = {name for at, name in uses if at == site}
            results = provenance.of_results(eqn, origins, site, then, context.vmaps)
            seen = _in_equation(eqn, origins, then, context)
            for inner in inners:
                passed = tuple(
                    _passed(origin_of(v), a, site, None) for v, a in _operands(eqn, inner)
                )
                returned, nested = visit(inner, passed or (_UNKNOWN,) * len(inner.invars), context)
                seen = seen + nested
                if _line_up(inner.outvars, eqn.outvars):
                    pairs = zip(returned, eqn.outvars, strict=True)
                    results = [_passed(origin, var, None, site) for origin, var in pairs]
            known.update(zip(map(id, eqn.outvars), results, strict=True))
            if seen:
                frame = user_frame(eqn.source_info.traceback)
                sightings += [s if s.frame else s._replace(frame=frame) for s in seen]
        return list(map(origin_of, jaxpr.outvars)), sightings

    return visit(program, tuple(map(provenance.of_input, program.invars)), Context())[1]


def _line_up(inner: Sequence[Any], outer: Sequence[Any]) -> bool:
    """Whether these are the same values, give or take the axis that a `scan` stacks."""
    return len(inner) == len(outer) and all(
        len(shape_of(b)) - len(shape_of(a)) in (0, 1) for a, b in zip(inner, outer, strict=True)
    )


def _operands(eqn: core.JaxprEqn, inner: core.Jaxpr) -> list[tuple[Any, core.Var]]:
    """Each argument of `inner` with the operand that it gets; nothing if they do not line up.

    An inner jaxpr takes the last operands: those before are a `cond`'s index, or constants.
    """
    operands = eqn.invars[max(len(eqn.invars) - len(inner.invars), 0) :]
    return (
        list(zip(operands, inner.invars, strict=True)) if _line_up(inner.invars, operands) else []
    )


def _passed(origin: Origin, var: Any, site: Frame | None, becomes: Frame | None) -> Origin:
    """`origin` for `var` on the other side of a call, where its `site` goes by another name."""
    rank = len(shape_of(var))
    promotion = origin.promotion if origin.promotion and len(origin.promotion[1]) == rank else None
    # A site matters only midway through a call; forgetting it lets equal calls share their visit.
    midway = promotion or origin.reduced
    return origin._replace(
        asked=frozenset(axis for axis in origin.asked if axis >= -rank),
        site=(becomes if origin.site == site else origin.site) if midway else None,
        promotion=promotion,
    )


def _in_equation(
    eqn: core.JaxprEqn, origins: Sequence[Origin], then: set[str], context: Context
) -> list[Sighting]:
    """What `eqn` itself holds. `then` is what the same call does with its result next."""
    name = eqn.primitive.name
    if name in RULES:
        rule = RULES[name]
        return [
            Sighting(rule.what, (shape_of(x),), shape_of(out), True, None, False, out.aval.dtype)
            for x, out in (rule.find(eqn) if context.backward else ())
        ]
    stands_alone = name == "broadax_broadcast" or (
        name == "broadcast_in_dim" and then.isdisjoint(_ON_THE_WAY)
    )
    if not (stands_alone or name in _JOINS):
        return []
    out = shape_of(eqn.outvars[0])
    if name == "concatenate":
        if all(
            aligned_shape(v, o) == shape_of(v) for v, o in zip(eqn.invars, origins, strict=True)
        ):
            return []
        out = common_shape([o.promotion[0] for o in origins if o.promotion]) or out
    # Literals, as in `2 * x` and `jnp.zeros`, are not worth listing.
    shapes = tuple(
        origin.promotion[0] if origin.promotion else shape_of(var)
        for var, origin in zip(eqn.invars, origins, strict=True)
        if isinstance(var, core.Var)
    )
    if all(prod(shape) == prod(out) for shape in shapes):
        return []
    accident = not stands_alone and provenance.is_accident(eqn, origins, context.vmaps)
    operation = {"select_n": "where", "concatenate": "index"}.get(name, name)
    return [
        Sighting(
            "broadcast" if stands_alone else operation,
            shapes,
            out,
            context.backward,
            None,
            accident,
        )
    ]
