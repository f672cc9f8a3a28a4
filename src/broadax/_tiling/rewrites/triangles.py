"""Finding `jnp.triu_indices` and `jnp.tril_indices` in a program, and making each one operation.

JAX computes them from a mask over all pairs, by two cumulative sums that cannot be tiled. As one
operation they can be computed again for a backward pass, and `masks.py` can do without them.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from ..._jaxpr.equations import assembled
from ..._jaxpr.fingerprints import fingerprint
from ..._jaxpr.graph import Op, Value, top_of
from ..._jaxpr.inlining import inlined, is_plain_call
from ..._jaxpr.primitives import primitives
from .driver import Changes, Site, large, rewrite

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


@rewrite(large(lax.ge_p))
def triangles(mask: Op, site: Site) -> Changes:
    """Applies if the equations around the `mask` are just what JAX traces for a triangle."""
    ops, shape, shifted = site.scope.ops, mask.results[0].shape, mask.operands[0].made_from
    later = (op.primitive for op in ops[mask.number : mask.number + _REACH])
    is_searched = len(shape) == 2 and not primitives("Nonzero cumsum").isdisjoint(later)
    for upper in (True, False) if is_searched and shifted and shifted[-1].is_literal else ():
        params: dict[str, Any] = {"shape": shape, "upper": upper}
        params["offset"] = int(shifted[-1].var.val) + upper
        with mask.eqn.ctx.manager:
            model = top_of(inlined(jax.make_jaxpr(partial(_indices, **params))(), is_plain_call))
        start = mask.number - [op.primitive for op in model.ops].index(lax.ge_p)
        own = ops[start : start + len(model.ops)]
        if _fingerprint(own) != _fingerprint(model.ops):
            continue
        twins = dict(zip(_results(model.ops), _results(own), strict=True))
        indices = [twins.pop(x).var for x in model.outputs]
        if all(set(x.readers).issubset(own) for x in twins.values()):
            params["avals"] = tuple(x.aval for x in indices)
            new = own[-1].eqn.replace([], indices, triangle_p, params)
            return {op: [new] if op is own[-1] else [] for op in own}
    return {}


def _fingerprint(ops: Sequence[Op]) -> Hashable:
    return fingerprint(assembled([], [op.eqn for op in ops], []))


def _results(ops: Sequence[Op]) -> list[Value]:
    return [x for op in ops for x in op.results]
