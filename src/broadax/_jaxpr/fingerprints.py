"""Keys that two traces share only if they compute the same."""

import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import core

from .._compat import open_jaxpr
from .inlining import constant_p
from .parameters import JAXPRS, Eqn
from .primitives import CUSTOM_CALLS
from .statics import Identity, plain_key


def _of_constant(x: Any) -> Hashable:
    """A small NumPy array is compared by its contents, since each trace may make it anew."""
    array = x if isinstance(x, np.ndarray) else getattr(x, "val", None)
    if isinstance(array, np.ndarray) and array.size <= 2**16:
        return array.dtype, array.shape, array.tobytes()
    return Identity(x)


def _of_parameter(x: Any) -> Hashable:
    if isinstance(x, JAXPRS):
        return fingerprint(x)
    if isinstance(x, tuple):
        return type(x), *map(_of_parameter, x)
    return plain_key(x) or (x if isinstance(x, Hashable) else Identity(x))


def _of_parameters(eqn: Eqn) -> Hashable:
    if eqn.primitive is constant_p:
        return _of_constant(eqn.params["constant"].value)
    if eqn.primitive in CUSTOM_CALLS:
        return fingerprint(eqn.params["call_jaxpr"])
    return tuple((key, _of_parameter(value)) for key, value in eqn.params.items())


def fingerprint(maybe_closed: Any) -> Hashable:
    """A key for what a jaxpr computes. It ignores source lines and custom derivatives."""
    jaxpr = open_jaxpr(maybe_closed)
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, plain_key(var.val) or _of_constant(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    return (
        tuple(map(_of_constant, getattr(maybe_closed, "consts", ()))),
        tuple(map(name, (*jaxpr.constvars, *jaxpr.invars))),
        tuple(
            (eqn.primitive, eqn.ctx, _of_parameters(eqn), *map(name, (*eqn.invars, *eqn.outvars)))
            for eqn in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
    )


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    jaxpr: core.Jaxpr = field(compare=False)


@functools.lru_cache(maxsize=256)
def _first(keyed: _Keyed) -> core.Jaxpr:
    return keyed.jaxpr


_TWINS: weakref.WeakKeyDictionary[core.Jaxpr, weakref.ref[core.Jaxpr]] = weakref.WeakKeyDictionary()


def first_alike(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A recent jaxpr with its fingerprint, or else itself. JAX compiles each jaxpr object anew."""
    twin = _TWINS[jaxpr]() if jaxpr in _TWINS else None
    if twin is None:
        twin = _first(_Keyed(fingerprint(jaxpr), jaxpr))
        _TWINS[jaxpr] = weakref.ref(twin)
    return twin
