"""Checking what users pass, and turning shapes, strides and axes into tuples."""

import operator
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import jax
import numpy as np

Size: TypeAlias = Any
"""A Python int, or a `jax.export` symbolic dimension (which has no public type)."""
Shape: TypeAlias = tuple[Size, ...]
ShapeLike: TypeAlias = int | np.integer | Sequence[Size] | np.ndarray | jax.Array
AxesLike: TypeAlias = int | Sequence[int] | None
Placement: TypeAlias = int | tuple[int, ...] | None

MAX_RANK = 64
MAX_ELEMENTS = 2**63


def as_integer(value: Any, what: str) -> Size:
    """`value` as a Python int, or itself if it is symbolic."""
    if type(value) is int or jax.export.is_symbolic_dim(value):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{what} must be static, but got the traced value {value}. Shapes must be static in "
            "JAX: take sizes from `x.shape`, or mark the argument with "
            "`jax.jit(f, static_argnums=...)`."
        )
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be made of integers, but got {value!r} ({type(value).__name__})")


def as_integers(values: Any, what: str) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    if isinstance(values, np.ndarray | jax.Array):
        if values.ndim == 0 or isinstance(values, jax.core.Tracer):
            return (as_integer(values, what),)
        if values.ndim > 1:
            raise TypeError(
                f"{what} must be a flat sequence of integers, but got an array of shape "
                f"{values.shape}; did you mean its `.shape`?"
            )
        check_rank(len(values), what)
        values = values.tolist()
    elif isinstance(values, str | bytes) or not isinstance(values, Sequence):
        return (as_integer(values, what),)
    check_rank(len(values), what)
    return tuple([as_integer(value, what) for value in values])


def check_callable(fn: Any, caller: str) -> None:
    if not callable(fn):
        raise TypeError(f"{caller} needs a function, but got {type(fn).__name__}")


def check_rank(rank: int, what: str) -> None:
    if rank > MAX_RANK:
        raise ValueError(f"{what} has {rank} axes, but the limit is {MAX_RANK}")


def as_shape(shape: Any, what: str = "shape") -> Shape:
    """`shape` as a tuple of sizes within the limits."""
    if type(shape) is tuple and len(shape) <= MAX_RANK:
        # The usual argument, in one pass: this is most of the cost of a small eager call.
        elements = 1
        for size in shape:
            if type(size) is not int or size <= 0:
                break
            elements *= size
        else:
            if elements < MAX_ELEMENTS:
                return shape
    sizes = as_integers(shape, what)
    elements = 1
    for size in sizes:
        if type(size) is int:
            if size < 0:
                hint = "; only `expand` reads -1 as 'keep this size'" if size == -1 else ""
                raise ValueError(f"{what} {sizes} has the negative size {size}{hint}")
            elements *= size
    if elements >= MAX_ELEMENTS or any(type(n) is int and n >= MAX_ELEMENTS for n in sizes):
        raise ValueError(f"{what} {sizes} is too large: the limit is 2**63 - 1 elements")
    return sizes


def as_strides(strides: Any, shape: Shape) -> Shape:
    """One stride for each axis of `shape`."""
    strides = as_integers(strides, "strides")
    if len(strides) != len(shape):
        raise ValueError(f"strides {strides} must have one entry for each axis of shape {shape}")
    return strides


def as_axes(axes: Any, rank: int, what: str = "axis", *, repeats: bool = False) -> tuple[int, ...]:
    """Axis numbers counted from the front. `None` is every axis."""
    if axes is None:
        return tuple(range(rank))
    numbers = as_integers(axes, what)
    if not all(-rank <= axis < rank for axis in numbers):
        raise ValueError(f"{what}={axes!r} is out of range for {rank} axes")
    numbers = tuple(axis % rank for axis in numbers)
    if not repeats and len(set(numbers)) < len(numbers):
        raise ValueError(f"{what}={axes!r} names an axis twice")
    return numbers


def as_placement(axes: Any, what: str = "axes") -> Placement:
    """An `axes` argument in hashable form. An int and a 1-tuple mean different things."""
    if axes is None:
        return None
    numbers = as_integers(axes, what)
    return numbers if isinstance(axes, Sequence) or np.ndim(axes) else numbers[0]


def positions_of(placement: Placement, rank: int, target_rank: int) -> tuple[int, ...]:
    """Where an `axes` argument puts each of `rank` axes among `target_rank` axes."""
    if placement is None:
        return tuple(range(target_rank - rank, target_rank))
    if isinstance(placement, int):
        first = placement + target_rank if placement < 0 else placement
        if not 0 <= first <= target_rank - rank:
            raise ValueError(
                f"axes={placement} is out of range: a run of {rank} axes among {target_rank} "
                f"must start at a position from 0 to {target_rank - rank}"
            )
        return tuple(range(first, first + rank))
    if len(placement) != rank:
        raise ValueError(
            f"axes={placement} must give one position for each of the small shape's {rank} axes"
        )
    positions = as_axes(placement, target_rank, "axes")
    if any(a > b for a, b in pairwise(positions)):
        raise ValueError(f"axes={placement} must be increasing; to reorder axes, transpose first")
    return positions


def chosen_names(names: Collection[str], known: Collection[str], noun: str) -> frozenset[str]:
    """`names`, each of which must be `known`. `noun` says what one is."""
    if isinstance(names, str):
        raise TypeError(f"{noun}s must be a collection of names, such as [{names!r}], not a string")
    try:
        chosen = frozenset(names)
    except TypeError:
        raise TypeError(f"{noun}s must be a collection of names, but got {names!r}") from None
    if unknown := sorted(map(repr, chosen.difference(known))):
        raise ValueError(
            f"unknown {noun} {', '.join(unknown)}; the {noun}s are {', '.join(map(repr, known))}"
        )
    return chosen
