"""Writing `table.at[i].add(v)` as `table + zeros.at[i].add(v)`, and so for `max` and the rest.

The scatter is then a reduction like any other: tiles and devices each make a share of it. One
that has to keep its order starts from its own table, which is stored.
"""

from functools import partial

import jax.numpy as jnp
from jax.extend import core

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.equations import equation
from ..._jaxpr.graph import Op
from ..._jaxpr.inlining import traced_as
from ..analysis import signatures
from ..analysis.signatures import JOINS, SCATTERS, reducer_name, signature_of
from ..markers import stored_p
from .driver import Changes, Site, large, rewrite


@rewrite(large(*SCATTERS, at=2))
def scatters_as_reductions(op: Op, _: Site) -> Changes:
    before, after = (explicit_sharding(x.var.aval) for x in (op.operands[0], op.results[0]))
    if (
        not signature_of(op)
        or before != after
        or signatures.is_sparse(op)
        or signatures.may_reduce(op)
    ):
        return {}
    eqn, name, (table, *rest) = op.eqn, reducer_name(op), op.eqn.invars
    empty, share = core.Var(table.aval), core.Var(eqn.outvars[0].aval)
    if signatures.keeps_its_order(op):
        return {op: [equation(eqn, stored_p, table, empty), eqn.replace(invars=[empty, *rest])]}
    fill = partial(jnp.full_like, fill_value=signatures.neutral(name, table.aval.dtype))
    filled = traced_as(eqn.replace(outvars=[empty]), fill, [table])
    scatter = eqn.replace(invars=[empty, *rest], outvars=[share])
    return {op: [*filled, scatter, *traced_as(eqn, JOINS[name], [table, share])]}
