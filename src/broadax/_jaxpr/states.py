"""Telling whether anything has changed that a function with mutable arguments could read."""

import functools
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from .locations import is_users
from .statics import Identity, plain_key

MAX_OBJECTS = 2000
MAX_BYTES = 2**20
"""Beyond these, for all objects and for one NumPy array, comparing costs as much as tracing."""
_JITTED = type(jax.jit(abs))
_CONTAINERS = list, tuple, set, frozenset


class _Unknown(Exception):
    """Its state cannot be read in full."""


class _Ordinary:
    """A yardstick: an object that is larger than one of these has fields outside its `__dict__`."""


def _is_users_module(module: Any) -> bool:
    """In a notebook, `__main__` has no file."""
    file = getattr(module, "__file__", None)
    return is_users(file) if file else getattr(module, "__name__", "__main__") == "__main__"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _read_by(fn: FunctionType) -> Iterator[Any]:
    """What it closes over, its defaults, and the globals that it names, also in user modules."""
    yield from (cell.cell_contents for cell in fn.__closure__ or ())
    yield from (fn.__defaults__, fn.__kwdefaults__)
    names = dict.fromkeys(_names_in(fn.__code__) if is_users(fn.__code__.co_filename) else ())
    for value in (fn.__globals__[name] for name in names if name in fn.__globals__):
        yield value
        if isinstance(value, ModuleType) and _is_users_module(value):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _parts(x: Any) -> Iterable[Any]:
    if isinstance(x, FunctionType):
        return _read_by(x)
    if isinstance(x, MethodType):
        return x.__func__, x.__self__
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, property):
        return [x.fget]
    if isinstance(x, staticmethod | classmethod):
        return [x.__func__]
    if isinstance(x, type):
        own = vars(x).items()
        public = (v for k, v in own if k == "__call__" or not k.startswith(("__", "_abc_")))
        return *x.__bases__, *public
    if isinstance(x, dict):
        return *x, *x.values(), *getattr(x, "__dict__", {}).values()
    if isinstance(x, _CONTAINERS):
        return *x, *getattr(x, "__dict__", {}).values()
    native = type(x).__basicsize__ > _Ordinary.__basicsize__ and type(x) is not SimpleNamespace
    if native or any(vars(base).get("__slots__") for base in type(x).__mro__):
        raise _Unknown
    attributes = getattr(x, "__dict__", {})
    return type(x), *attributes, *attributes.values()


def _leaf_key(x: Any) -> Hashable | None:
    """The key of what need not be looked into, such as a number or a library's class, or `None`."""
    if isinstance(x, np.ndarray):
        # While a trace holds the float32 copy of a float64 array, JAX makes no newer one.
        copied = x.dtype.kind not in "biufc" or x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)
        if x.nbytes > MAX_BYTES or copied:
            raise _Unknown
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, jax.Array | jax.Ref | ModuleType | _JITTED):
        return Identity(x)
    if isinstance(x, type):
        return None if _is_users_module(sys.modules.get(x.__module__)) else Identity(x)
    is_users_function = isinstance(x, FunctionType) and is_users(x.__code__.co_filename)
    return None if is_users_function or isinstance(x, functools.partial) else plain_key(x)


def state_key(*roots: Any) -> Hashable | None:
    """A key that changes with whatever `roots` hold; `None` if that cannot be told."""
    keys: list[Hashable] = []
    seen: dict[int, int] = {}
    waiting = list(roots)
    try:
        while waiting:
            x = waiting.pop()
            if isinstance(x, jax.core.Tracer) or len(keys) > MAX_OBJECTS:
                raise _Unknown
            if id(x) in seen:
                keys.append(seen[id(x)])
            elif (key := _leaf_key(x)) is not None:
                keys.append(key)
            else:
                seen[id(x)] = len(seen)
                waiting += (parts := list(_parts(x)))
                keys.append((Identity(x), len(parts)))
    except Exception:  # `_Unknown`, or whatever an object raises when it is looked at
        return None
    return tuple(keys)
