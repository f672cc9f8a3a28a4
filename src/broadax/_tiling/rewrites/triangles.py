"""Finding `jnp.triu_indices` and `jnp.tril_indices` in a program, and making each one operation.

JAX computes them from a mask over all pairs, by two cumulative sums that cannot be tiled. As one
operation they can be computed again for a backward pass, and `masks.py` can do without them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from ..._compat import open_jaxpr
from ..._jaxpr.equations import assembled, variables_in, with_equations
from ..._jaxpr.fingerprints import fingerprint
from ..._jaxpr.inlining import inlined, is_plain_call
from ..._jaxpr.parameters import Eqn, primitive_of
from ..._jaxpr.primitives import primitives
from ..analysis.precheck import is_large

_REACH = 8
"""So many operations lie between the mask and the search for its elements, at most."""


def _indices(*, shape: tuple[int, int], offset: int, upper: bool, avals: Any = ()) -> list[Any]:
    indices = (jnp.triu_indices if upper else jnp.tril_indices)(shape[0], offset, shape[1])
    return [x.astype(avals[0].dtype) for x in indices] if avals else list(indices)


triangle_p = core.Primitive("broadax_triangle")
"""The rows and the columns of the `upper` or lower triangle of `shape`, from a diagonal on."""
triangle_p.multiple_results = True
triangle_p.def_impl(_indices)
triangle_p.def_abstract_eval(lambda avals, **_: avals)
mlir.register_lowering(triangle_p, mlir.lower_fun(_indices))


def with_triangles(maybe_closed: Any, least: int) -> Any:
    """A flat jaxpr, changed where the mask takes over `least` bytes."""
    jaxpr, eqns = open_jaxpr(maybe_closed), open_jaxpr(maybe_closed).eqns
    for at in reversed(range(len(eqns))):
        if eqns[at].primitive is lax.ge_p and is_large(eqns[at].outvars[0], least):
            eqns = _replaced(eqns, at, jaxpr.outvars) or eqns
    return maybe_closed if eqns is jaxpr.eqns else with_equations(maybe_closed, eqns)


def _replaced(eqns: Sequence[Eqn], mask: int, outputs: Sequence[Any]) -> Any:
    """If the equations around that of the `mask` are just what JAX traces for a triangle."""
    shape, later = eqns[mask].outvars[0].aval.shape, eqns[mask : mask + _REACH]
    if len(shape) != 2 or primitives("Nonzero cumsum").isdisjoint(map(primitive_of, later)):
        return None
    shift = next((x for x in eqns[:mask] if x.outvars[0] is eqns[mask].invars[0]), None)
    if shift is None or type(diagonal := shift.invars[-1]) is not core.Literal:
        return None
    for upper in True, False:
        params = {"shape": shape, "offset": int(diagonal.val) + upper, "upper": upper}
        with eqns[mask].ctx.manager:
            traced = jax.make_jaxpr(lambda params=params: _indices(**params))()
        model = open_jaxpr(inlined(traced, is_plain_call))
        start = mask - [x.primitive for x in model.eqns].index(lax.ge_p)
        own, rest = eqns[start : start + len(model.eqns)], eqns[start + len(model.eqns) :]
        if fingerprint(assembled([], own, [])) != fingerprint(assembled([], model.eqns, [])):
            continue
        names = dict(
            zip(*([x for e in each for x in e.outvars] for each in (model.eqns, own)), strict=True)
        )
        results = [names.pop(x) for x in model.outvars]
        read = variables_in((*outputs, *(x for eqn in rest for x in eqn.invars)))
        if set(names.values()).isdisjoint(read):
            params["avals"] = tuple(x.aval for x in results)
            new = own[-1].replace(primitive=triangle_p, invars=[], outvars=results, params=params)
            return [*eqns[:start], new, *rest]
    return None
