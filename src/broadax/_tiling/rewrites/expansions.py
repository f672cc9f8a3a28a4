"""Expanding JAX's high-level primitives, as which it is writing more and more of `jax.numpy`.

One waits inside a run, like a function with a custom derivative, until that is lowered.
"""

from collections.abc import Callable
from typing import Any

from ..._compat import open_jaxpr
from ..._jaxpr.equations import with_equations
from ..._jaxpr.expansions import expansion_of, is_function
from ..._jaxpr.inlining import inlined, is_plain_call, written_as
from ..._jaxpr.parameters import Eqn, primitive_of
from ..._jaxpr.primitives import CUSTOM_CALLS, primitive, run_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.precheck import precheck


def _expanded(flat: Any, picks: Callable[[Eqn], bool]) -> Any:
    """`flat` itself if it `picks` none."""
    old = open_jaxpr(flat).eqns
    if not any(map(picks, old)):
        return flat
    steps = (written_as(x, expansion_of(x), x.invars) if picks(x) else [x] for x in old)
    return with_equations(flat, [eqn for eqns in steps for eqn in eqns])


def without_functions(jaxpr: Any) -> Any:
    """That of a run, which is being lowered. JAX could not do that with one left in it."""

    def holds_one(eqn: Eqn) -> bool:
        is_call = eqn.primitive in (*CUSTOM_CALLS, run_p) or is_plain_call(eqn)
        return is_call and any(precheck(body.jaxpr).has_functions for body in bodies_of(eqn))

    if not precheck(jaxpr).has_functions:
        return jaxpr
    new = _expanded(inlined(jaxpr, holds_one), is_function)
    return jaxpr if new is jaxpr else without_functions(new)


def with_einsums_expanded(flat: Any) -> Any:
    """At once, since matmuls are not tiled as other operations are. The derivative is the same."""
    return _expanded(flat, lambda eqn: primitive_of(eqn) is primitive("Einsum"))
