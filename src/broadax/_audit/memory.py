"""Remembering the origins of arrays and tracers while they live, without keeping them alive."""

import weakref
from typing import Any

import jax

from .._integers.arguments import Shape
from .._jaxpr.tap import Handover
from . import origins
from .origins import Origin

_ORIGINS: dict[int, tuple[Any, Origin]] = {}
"""By the `id` of an array or a tracer, with a weak reference that removes the entry."""


def recall(x: Any) -> Origin | None:
    entry = _ORIGINS.get(id(x))
    return entry[1] if entry else None


def remember(x: Any, origin: Origin) -> None:
    """An array of a custom dtype is skipped, since it takes no weak reference."""
    if isinstance(x, jax.Array) and type(x).__weakrefoffset__:
        key, forget = id(x), _ORIGINS.pop
        _ORIGINS[key] = weakref.ref(x, lambda _: forget(key, None)), origin


def shape_of(x: Any) -> Shape:
    return getattr(x, "shape", ())


def origin_of(x: Any) -> Origin:
    """A new array gets its tokens here and keeps them, so that its next use is recognised."""
    if not (shape_of(x) or isinstance(x, jax.Array | jax.core.AbstractValue)):
        return origins.LITERAL
    old = recall(x) or origins.of_input(shape_of(x))
    new = origins.with_tokens(old, shape_of(x))
    if new != old:
        remember(x, new)
    return new


def follow(old: Any) -> Handover:
    origin, shape = origin_of(old), shape_of(old)

    def handover(new: Any) -> None:
        if shape_of(new) == shape:
            remember(new, origin)

    return handover
