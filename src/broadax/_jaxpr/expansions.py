"""Seeing into a primitive that is written in JAX.

A high-level one, such as that of `jnp.ldexp`, says how it is expanded. Another library's, such as
lineax's `linear_solve`, does not. Its parameters may hold its programs in any form, and only the
library knows how it runs them. But its `impl` says what it computes, and where that is written in
JAX, it can be traced.
"""

from functools import partial
from typing import Any

import jax

from .._compat import derives_from_its_jvp, open_jaxpr
from .._internals import HIGH_LEVEL
from .inlining import inlined, is_plain_call
from .parameters import JAXPRS, Eqn, hidden_in, primitive_of
from .primitives import primitive, primitives

_DIRECTIVES = primitives(
    "CheckpointName CheckpointNameFwd CustomRemat CustomRoot OptRemat PrimalLeftTangentRight "
    "RematTraced Scan3 VmapOf"
)
"""The high-level primitives that say how a program is run or differentiated, and not only what."""


def is_function(eqn: Eqn) -> bool:
    """Whether it is high-level, and is known by its expansion and its forward derivative."""
    kind = primitive_of(eqn)
    if HIGH_LEVEL not in eqn.params or eqn.effects or kind in _DIRECTIVES:
        return False
    return kind is primitive("CustomVJPTraced") or derives_from_its_jvp(kind)


def is_foreign(eqn: Eqn) -> bool:
    """Whether its `impl` is neither JAX's nor ours, or it is a high-level `custom_root`."""
    if primitive_of(eqn) is primitive("CustomRoot"):
        return True
    impl = eqn.primitive.impl
    while isinstance(impl, partial):
        impl = impl.func
    return str(getattr(impl, "__module__", "jax")).split(".")[0] not in ("jax", "broadax")


def hides_a_program(eqn: Eqn) -> bool:
    return is_foreign(eqn) and bool(hidden_in(eqn.params, JAXPRS, depth=8))


def expansion_of(eqn: Eqn) -> Any:
    """A closed jaxpr that computes the same as a foreign or high-level `eqn`, or `None`.

    It has none of the primitive's own derivatives, so it serves only once no more can be taken.
    """
    compute = eqn.primitive.to_lojax if HIGH_LEVEL in eqn.params else eqn.primitive.impl
    try:
        with eqn.ctx.manager:
            traced = jax.make_jaxpr(partial(compute, **eqn.params))
            closed = inlined(traced(*(x.aval for x in eqn.invars)), is_plain_call)
    except Exception:  # it needs the values, as one that calls NumPy or a C library does
        return None
    jaxpr: Any = open_jaxpr(closed)
    results, own = ([(x.aval.shape, x.aval.dtype) for x in each.outvars] for each in (jaxpr, eqn))
    binds_itself = any(primitive_of(x) is primitive_of(eqn) for x in jaxpr.eqns)
    return None if jaxpr.effects or binds_itself or results != own else closed
