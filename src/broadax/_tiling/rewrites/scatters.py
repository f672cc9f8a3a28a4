"""Writing `table.at[i].add(v)` as `table + zeros.at[i].add(v)`, and so for `max` and the rest.

The scatter is then a reduction like any other: tiles and devices each make a share of it. One
that has to keep its order starts from its own table, which is stored.
"""

from functools import partial

import jax.numpy as jnp
from jax.extend import core

from ..._arrays.sharding import explicit_sharding
from ..._jaxpr.equations import equation, with_equations
from ..._jaxpr.graph import Op, top_of
from ..._jaxpr.inlining import traced_as
from ..._jaxpr.parameters import Eqn
from ..analysis.signatures import (
    JOINS,
    SCATTERS,
    is_sparse,
    keeps_its_order,
    may_reduce,
    neutral,
    reducer_name,
    signature_of,
)
from ..analysis.values import bytes_of
from ..markers import stored_p


def with_neutral_tables(flat: core.Jaxpr, least: int) -> core.Jaxpr:
    """`flat`, changed where the updates take over `least` bytes."""
    if not any(eqn.primitive in SCATTERS for eqn in flat.eqns):
        return flat
    steps = (_apart(op) if _needs_one(op, least) else [op.eqn] for op in top_of(flat).ops)
    return with_equations(flat, [eqn for eqns in steps for eqn in eqns])


def _needs_one(op: Op, least: int) -> bool:
    if op.primitive not in SCATTERS or bytes_of(op.operands[2]) <= least or not signature_of(op):
        return False
    before, after = (explicit_sharding(x.var.aval) for x in (op.operands[0], op.results[0]))
    return before == after and not (is_sparse(op) or may_reduce(op))


def _apart(op: Op) -> list[Eqn]:
    eqn, name, (table, *rest) = op.eqn, reducer_name(op), op.eqn.invars
    empty, share = core.Var(table.aval), core.Var(eqn.outvars[0].aval)
    if keeps_its_order(op):
        return [equation(eqn, stored_p, table, empty), eqn.replace(invars=[empty, *rest])]
    fill = partial(jnp.full_like, fill_value=neutral(name, table.aval.dtype))
    return [
        *traced_as(eqn.replace(outvars=[empty]), fill, [table]),
        eqn.replace(invars=[empty, *rest], outvars=[share]),
        *traced_as(eqn, JOINS[name], [table, share]),
    ]
