"""Telling plain immutable values, which a compiled program may be reused for, from the rest."""

import dataclasses
import enum
import functools
import inspect
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec, Sharding

Key = tuple[Any, Any]

_SCALARS = type(None), bool, int, str, bytes, range, enum.Enum, PurePath, np.dtype
_PLACEMENTS = Sharding, Mesh, PartitionSpec, jax.Device
_LIBRARIES = {"jax", "jaxlib", "numpy", "ml_dtypes", "builtins"}


class Identity:
    """A key for one object. Unlike its `id`, it keeps the object alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def plain_key(x: Any) -> Key | None:
    """A key that only values which act as `x` does share; `None` if `x` could change.

    So 1, 1.0 and True have different keys, and so do 0.0 and -0.0.
    """
    if isinstance(x, float | complex | np.generic):
        return type(x), np.asarray(x).tobytes()
    if isinstance(x, (*_SCALARS, *_PLACEMENTS)):
        return type(x), x
    if isinstance(x, tuple | frozenset):
        return _of_all(type(x), x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        frozen = x.__dataclass_params__.frozen  # type: ignore[attr-defined]
        values = (getattr(x, field.name, None) for field in dataclasses.fields(x))
        return _of_all(type(x), values) if frozen else None
    # Such as `jnp.bfloat16` and `jax.nn.relu`, and functions that close over nothing.
    library = str(getattr(x, "__module__", "")).partition(".")[0] in _LIBRARIES
    fixed = library or (inspect.isfunction(x) and not x.__closure__)
    return (type(x), x) if fixed and callable(x) and not hasattr(x, "__self__") else None


def _of_all(kind: type, values: Any) -> Key | None:
    keys = tuple(map(plain_key, values))
    return None if None in keys else (kind, keys)


def has_plain_bindings(fn: Any) -> bool:
    """Whether the arguments that `fn` brings along, such as a method's `self`, are all plain."""
    fn = inspect.unwrap(fn, stop=inspect.ismethod)
    if isinstance(fn, functools.partial):
        bound = *fn.args, *fn.keywords.values()
        return has_plain_bindings(fn.func) and plain_key(bound) is not None
    return inspect.isfunction(fn) or plain_key(getattr(fn, "__self__", fn)) is not None
