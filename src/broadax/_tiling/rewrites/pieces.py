"""Preparing bulk operations to be cut. See `analysis/bulk.py`."""

from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from ..._jaxpr.equations import assembled, equation, variables_in
from ..._jaxpr.graph import Op, Value, top_of
from ..._jaxpr.inlining import inlined, spliced, written_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.primitives import CUSTOM_CALLS, piece_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.bulk import LOOPS, Independence, bulk_signature, is_worth_cutting
from ..analysis.rules import GROWTH
from ..analysis.signatures import BULK
from ..options import Setting, early_setting
from .driver import Changes, Site, rewrite

piece_p.def_abstract_eval(lambda *_, jaxpr: [x.aval for x in jaxpr.outvars])
mlir.register_lowering(
    piece_p, mlir.lower_fun(lambda *xs, jaxpr: jax.core.eval_jaxpr(jaxpr, (), *xs)), cacheable=False
)


def loops_as_pieces(flat: Any, setting: Setting) -> Any:
    """A solver becomes the function that it runs, which may hold a loop in turn."""
    new = _pieces(flat, setting)
    if new is flat:
        return flat
    opened = inlined(new, lambda x: x.primitive in CUSTOM_CALLS or setting.options.opens(x))
    return loops_as_pieces(opened, setting)


@rewrite(lambda eqn, _: eqn.primitive in LOOPS)
def _pieces(op: Op, site: Site) -> Changes:
    if not is_worth_cutting(op, early_setting(site.setting.options).target.bounds):
        return {}
    if op.primitive is lax.linear_solve_p:
        solve = bodies_of(op.eqn)[2]
        return {op: written_as(op.eqn, solve.jaxpr, [op.eqn.invars[i] for i in solve.takes])}
    live = sorted((x for x in op.results if x.readers), key=lambda x: -x.size)
    largest = max(x.size for x in (*op.operands, *live))

    found = Independence(_only(op, live))

    def labels(x: Value) -> set[int | None]:
        inner = found.top.outputs[live.index(x)]
        return {None, *(found.label(inner, axis) for axis in range(len(x.shape)))}

    def is_cheap(x: Value) -> bool:
        """Such as a counter, which lacks the axes of the others."""
        return labels(x) < labels(live[0]) and all(
            GROWTH * y.size <= largest for y in (*top_of(_only(op, [x])).inputs, x)
        )

    cheap = [x for x in live[1:] if is_cheap(x)]
    eqns: list[Eqn] = []
    if cheap:
        twin = _only(op, cheap)
        eqns += spliced(op.eqn, twin, twin.invars, twin.outvars)
    piece = _only(op, [x for x in live if x not in cheap])
    ends = piece.invars, piece.outvars
    return {op: [*eqns, op.eqn.replace(*ends, piece_p, {"jaxpr": piece})]}


def _only(loop: Op, results: list[Value]) -> core.Jaxpr:
    """A program of just so much of `loop` as `results` need."""
    inputs = list(dict.fromkeys(variables_in(loop.eqn.invars)))
    whole = assembled(inputs, [loop.eqn], [x.var for x in results])
    return partial_eval.dce_jaxpr(whole, [True] * len(results))[0]


@rewrite(lambda eqn, _: eqn.primitive in BULK and len(eqn.outvars) > 1)
def results_apart(op: Op, site: Site) -> Changes:
    """An operation's results are all virtual, or none is. So one that must be stored is copied."""
    largest = max(x.size for x in op.results)
    stays = [
        bool(x.readers) and (GROWTH * x.size <= largest or len(x.reader_ops) < len(x.readers))
        for x in op.results
    ]
    if all(stays) or not any(stays) or not bulk_signature(op, site.setting.target.bounds):
        return {}
    new = {x: core.Var(x.aval) for x in compress(op.eqn.outvars, stays)}
    copies = (equation(op.eqn, lax.copy_p, own, x) for x, own in new.items())
    return {op: [op.eqn.replace(outvars=[new.get(x, x) for x in op.eqn.outvars]), *copies]}
