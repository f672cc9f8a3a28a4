"""Following size-1 axes through a program, to tell those that were asked for from the rest.

A jaxpr does not say whether an axis was added by `[:, None]`, by `keepdims=True` or by an
operator's own rank promotion: all three are a `broadcast_in_dim`. What differs is whether the same
call into JAX also made the equation before it, or the one after.
"""

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

from jax.extend import core

from .._integers.arguments import Shape
from .._jaxpr.locations import Frame

ELEMENTWISE = frozenset(
    [
        "add",
        "add_any",
        "and",
        "atan2",
        "clamp",
        "complex",
        "div",
        "eq",
        "ge",
        "gt",
        "igamma",
        "igammac",
        "le",
        "lt",
        "max",
        "min",
        "mul",
        "ne",
        "nextafter",
        "or",
        "polygamma",
        "pow",
        "regularized_incomplete_beta",
        "rem",
        "select_n",
        "shift_left",
        "shift_right_arithmetic",
        "shift_right_logical",
        "sub",
        "xor",
        "zeta",
    ]
)
_REDUCTIONS = frozenset(
    [
        "argmax",
        "argmin",
        "reduce",
        "reduce_and",
        "reduce_max",
        "reduce_min",
        "reduce_or",
        "reduce_prod",
        "reduce_sum",
        "reduce_xor",
        "sort",
    ]
)


class Origin(NamedTuple):
    """What is known of how a value came about. Axes count from the end, so `scan` keeps them."""

    asked: frozenset[int] = frozenset()
    """The size-1 axes that were added on purpose."""
    site: Frame | None = None
    """The call that made the value."""
    reduced: bool = False
    """Whether that call has reduced on the way here, so that a new axis is a `keepdims`."""
    promotion: tuple[Shape, Shape] | None = None
    """If that call has broadcast the value by itself: the shape that it was given, and that shape
    with the size-1 axes that it gained."""
    statistic: tuple[Any, bool] | None = None
    """For a statistic: the number of elements reduced, and whether a root was taken since."""


def shape_of(var: Any) -> Shape:
    return getattr(var.aval, "shape", ())


def _from_end(axes: Any, rank: int) -> frozenset[int]:
    return frozenset(axis - rank for axis in axes)


def _units(shape: Shape) -> frozenset[int]:
    return _from_end((i for i, size in enumerate(shape) if size == 1), len(shape))


def of_input(var: Any) -> Origin:
    """An argument shaped like `(batch, 1, 1, keys)` is a mask that someone aligned by hand."""
    shape = shape_of(var)
    aligned = len(shape) == 4 and shape[1:3] == (1, 1) and shape[3] != 1
    return Origin(_units(shape) if aligned else frozenset())


def passed(origins: Sequence[Origin], var: Any) -> Origin:
    """The origin of `var`, which control flow has made of one of several values."""
    rank, first = len(shape_of(var)), origins[0]
    asked = frozenset.intersection(*(origin.asked for origin in origins))
    alike = all(origin._replace(asked=first.asked) == first for origin in origins)
    origin = first if alike else Origin()
    promotion = origin.promotion if origin.promotion and len(origin.promotion[1]) == rank else None
    return origin._replace(asked=frozenset(a for a in asked if a >= -rank), promotion=promotion)


def seen_from(site: Frame | None, origin: Origin) -> Origin:
    """`origin` for an equation at `site`: what one call did midway concerns no other."""
    if origin.site == site or not (origin.reduced or origin.promotion):
        return origin
    return origin._replace(reduced=False, promotion=None)


def aligned_shape(var: Any, origin: Origin) -> Shape:
    """The shape of an operand, without the stretching that its consumer's call did."""
    return origin.promotion[1] if origin.promotion else shape_of(var)


def _of_broadcast(eqn: core.JaxprEqn, x: Origin, implicit: bool, vmaps: int) -> Origin:
    out, positions = shape_of(eqn.outvars[0]), eqn.params["broadcast_dimensions"]
    source = aligned_shape(eqn.invars[0], x)
    new = [i for i in range(len(out)) if i not in positions]
    if x.reduced or not positions:  # `keepdims`, or a constant such as `jnp.ones((n, 1))`
        new = []
    elif implicit:  # promotion adds axes in front, but behind the axes that `vmap` maps
        new = [i for i in new if i > positions[-1] or any(vmaps <= p < i for p in positions)]
    asked = _from_end([*new, *(positions[axis] for axis in x.asked)], len(out))
    if not implicit:
        return x._replace(asked=asked & _units(out), promotion=None)
    sizes = dict(zip(positions, source, strict=True))
    given = x.promotion[0] if x.promotion else source
    return x._replace(
        asked=asked, promotion=(given, tuple(sizes.get(i, 1) for i in range(len(out))))
    )


def _carried(eqn: core.JaxprEqn, out: Shape, origins: Sequence[Origin]) -> frozenset[int]:
    """The asked-for axes of the operands that are still there in a result of shape `out`."""
    name, shapes = eqn.primitive.name, [shape_of(var) for var in eqn.invars]
    labels = [
        [axis - len(shape) in origin.asked for axis in range(len(shape))]
        for shape, origin in zip(shapes, origins, strict=True)
    ]
    if name in ELEMENTWISE:
        votes = [o.asked for shape, o in zip(shapes, origins, strict=True) if prod(shape) != 1]
        return (
            frozenset.intersection(*votes)
            if votes
            else frozenset.union(*(o.asked for o in origins))
        )
    if name == "transpose":
        kept = [labels[0][axis] for axis in eqn.params["permutation"]]
    elif name == "squeeze" or (name in _REDUCTIONS and len(out) < len(shapes[0])):
        gone = eqn.params.get("axes") or eqn.params.get("dimensions") or ()
        kept = [label for axis, label in enumerate(labels[0]) if axis not in gone]
    elif name == "dot_general":
        contracted, batch = eqn.params["dimension_numbers"]
        kept = [labels[0][axis] for axis in batch[0]]
        for side in (0, 1):
            gone = (*contracted[side], *batch[side])
            kept += [label for axis, label in enumerate(labels[side]) if axis not in gone]
    else:
        # Anything else keeps an axis that stays in place. The column that a gather picks is new.
        rank = len(out) - (name == "gather")
        kept = [
            any(
                axis < len(shape)
                and label[axis]
                and (len(shape) == len(out) or shape[:axis] == out[:axis])
                for shape, label in zip(shapes, labels, strict=True)
            )
            for axis in range(rank)
        ]
    return _from_end((axis for axis, label in enumerate(kept) if label), len(out))


def _statistic(eqn: core.JaxprEqn, origins: Sequence[Origin]) -> tuple[Any, bool] | None:
    name = eqn.primitive.name
    if name == "reduce_sum":
        return prod(shape_of(eqn.invars[0])[axis] for axis in eqn.params["axes"]), False
    size = prod(shape_of(eqn.outvars[0]))
    for var, origin in zip(eqn.invars, origins, strict=True):
        if origin.statistic and prod(shape_of(var)) == size:
            return origin.statistic[0], origin.statistic[1] or name in ("sqrt", "rsqrt", "pow")
    return None


def of_results(
    eqn: core.JaxprEqn, origins: Sequence[Origin], site: Frame | None, then: set[str], vmaps: int
) -> list[Origin]:
    """The origin of each result. `then` names the primitives that the same call applies to it."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        implicit = bool(then) and "transpose" not in then  # `v + v.T` is an outer sum by design
        return [_of_broadcast(eqn, origins[0], implicit, vmaps)._replace(site=site)]
    if name == "convert_element_type":
        return [origins[0]._replace(site=site)]
    reduced = name in _REDUCTIONS or any(origin.reduced for origin in origins)
    results = []
    for shape in map(shape_of, eqn.outvars):
        asked = _units(shape)
        if asked and (reduced or name not in ("reshape", "iota", "broadax_broadcast")):
            asked &= _carried(eqn, shape, origins)
        results.append(Origin(asked, site, reduced, None, _statistic(eqn, origins)))
    return results


def is_accident(eqn: core.JaxprEqn, origins: Sequence[Origin], vmaps: int) -> bool:
    """Whether two operands each stretch the other, along axes that nobody asked for."""
    shapes = list(map(aligned_shape, eqn.invars, origins))
    out = shape_of(eqn.outvars[0])
    if out in shapes:
        return False

    def stretched(shape: Shape, origin: Origin, by: Shape) -> list[int]:
        axes = range(vmaps - len(out), 0) if shape and by else ()
        return [i for i in axes if shape[i] == 1 and by[i] not in (0, 1) and i not in origin.asked]

    def normalises(shape: Shape, origin: Origin, by: Shape) -> bool:
        """A standard deviation of each row, scaled feature by feature."""
        features = prod(by[i] for i in stretched(shape, origin, by))
        return eqn.primitive.name in ("mul", "div") and origin.statistic == (features, True)

    for (a, x), (b, y) in combinations(zip(shapes, origins, strict=True), 2):
        mutual = stretched(a, x, b) and stretched(b, y, a)
        if mutual and not (normalises(a, x, b) or normalises(b, y, a)):
            return True
    return False
