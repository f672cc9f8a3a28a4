"""A quick look at a jaxpr, which spares most programs an analysis that would find nothing.

It applies `rules.py` to each equation once, builds no graph, and never misses what would be tiled.
"""

import functools
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from ..._arrays.wide import is_wide
from ..._compat import open_jaxpr
from ..._cpu.sum_plan import SMALL
from ..._internals import HIGH_LEVEL
from ..._jaxpr.equations import variables_in
from ..._jaxpr.expansions import expansion_of, hides_a_program, is_foreign, is_function
from ..._jaxpr.inlining import is_plain_call
from ..._jaxpr.parameters import Eqn, jaxprs_in, primitive_of
from ..._jaxpr.primitives import CUSTOM_CALLS
from ..._jaxpr.wiring import WIRINGS, bodies_of
from ..targets.target import Bounds
from . import rules
from .rules import GROWTH, LAYER_WIDTH, depth_of, has_grown
from .signatures import SIGNATURES

UNREDUCED = "meets an array whose type is reduced or unreduced over a mesh axis"
SYMBOLIC = "has a symbolic size"


class _Type(NamedTuple):
    size: int
    nbytes: int
    obstacle: str | None
    fits: bool
    is_wide: bool


@functools.lru_cache(maxsize=4096)
def _type(aval: Any) -> _Type:
    shape, sharding = getattr(aval, "shape", ()), getattr(aval, "sharding", None)
    static = all(type(n) is int for n in shape)
    pending = sharding and (sharding.spec.unreduced or sharding.spec.reduced)
    obstacle = SYMBOLIC if not static else UNREDUCED if pending else None
    size = prod(shape) if static else 0
    nbytes = size * max(getattr(getattr(aval, "dtype", None), "itemsize", 0), 4)
    fits = type(aval) is jax.core.ShapedArray and not obstacle
    is_long = static and max(shape, default=0) >= 2**31
    return _Type(size, nbytes, obstacle, fits, is_wide(aval) or is_long)


def obstacle(eqn: Eqn) -> str | None:
    """Why the types of `eqn` rule out tiles."""
    return next(filter(None, (_type(x.aval).obstacle for x in (*eqn.invars, *eqn.outvars))), None)


def is_large(var: Any, least: int) -> bool:
    return _type(var.aval).nbytes > least


def _is_plain(eqn: Eqn) -> bool:
    kind = eqn.primitive
    is_split_by_grad = kind in partial_eval.custom_partial_eval_rules
    if kind in SIGNATURES or kind in CUSTOM_CALLS or (is_foreign(eqn) and not is_split_by_grad):
        return not eqn.effects
    if is_function(eqn):
        return (closed := expansion_of(eqn)) is not None and precheck(closed).is_straight
    holds = bodies_of(eqn) if primitive_of(eqn) in WIRINGS else any(jaxprs_in(eqn.params))
    return not (holds or eqn.effects or HIGH_LEVEL in eqn.params)


def is_opaque(eqn: Eqn) -> bool:
    """Whether we cannot see the program inside a primitive that `WIRINGS` does not know."""
    return not (is_foreign(eqn) and fits_a_run(eqn) and expansion_of(eqn))


def fits_a_run(eqn: Eqn) -> bool:
    """Whether `eqn` may go inside `run_p`: it has no effect, and is no loop or branch."""
    return _is_plain(eqn) and all(_type(x.aval).fits for x in (*eqn.invars, *eqn.outvars))


class Precheck(NamedTuple):
    is_straight: bool
    """Whether one run can hold it as it is, calls and all."""
    is_wide: bool
    """Whether it has a 64-bit type, or an axis so long that the place of a tile needs one."""
    has_sums: bool
    """Whether it has a sum that is worth planning for the CPU."""
    has_solvers: bool
    """Whether it has a loop, or a primitive of another library, which may hide one."""
    has_functions: bool
    """Whether it has a high-level primitive to expand."""
    largest: Mapping[int | None, int]
    """The bytes of the largest value that may have grown, by the depth of the matmul that made it.
    That is 0 for a broadcast, and `None` for a layer."""
    ranked: int
    """The bytes of the largest value that may be ranked, as scores are."""
    total: int
    """The bytes of all that may have grown, but for layers, in all steps of its loops."""

    def may_tile(self, bounds: Bounds) -> bool:
        """It errs towards yes: an array may grow a little more, and scores look like a layer."""
        layer = self.largest.get(None, 0)
        sizes = [*self.largest.items(), (LAYER_WIDTH, min(layer, GROWTH**2 * self.ranked))]
        limits = ((n, bounds.layer if x is None else rules.least_for(x, bounds)) for x, n in sizes)
        is_large = any(GROWTH * nbytes > limit for nbytes, limit in limits)
        return is_large or self.total * bounds.steps > bounds.together


_CHECKED: WeakKeyDictionary[core.Jaxpr, Precheck] = WeakKeyDictionary()


def precheck(maybe_closed: Any) -> Precheck:
    jaxpr = open_jaxpr(maybe_closed)
    if jaxpr not in _CHECKED:
        _CHECKED[jaxpr] = _checked(jaxpr)
    return _CHECKED[jaxpr]


def _steps_of(eqn: Eqn) -> int:
    steps = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
    return steps if type(steps) is int else 1


def _checked(jaxpr: core.Jaxpr) -> Precheck:
    types = {var: _type(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)}
    sources = {var: each.size for var, each in types.items()}
    """The size of each value, or for a view that of the array behind it."""
    depths: dict[core.Var, int | None] = {}
    """For the values that may have grown or that follow from one, their key in `largest`."""
    straight, wide, sums, solvers, functions = True, False, False, False, False
    largest, ranked, total = dict[int | None, int](), 0, 0

    def note(depth: int | None, nbytes: int) -> None:
        largest[depth] = max(largest.get(depth, 0), nbytes)

    for eqn in jaxpr.eqns:
        kind, operands = eqn.primitive, variables_in(eqn.invars)
        sizes = [sources[x] for x in operands]
        source = rules.source_of(kind, sizes)
        for var in eqn.outvars:
            own = types[var] = _type(var.aval)
            sources[var] = own.size
            if rules.may_be_view(kind, len(operands)):
                sources[var] = source
            elif rules.may_be_scores(kind, own.size, sizes) or has_grown(own.size, source):
                depth = depth_of(eqn) if all(sizes) else 0
                depths[var] = None if rules.is_layer(depth, own.size, source) else depth
                note(depths[var], own.nbytes)
            for x in (x for x in operands if x in depths and var not in depths):
                if own.size > types[x].size:  # it goes on growing, as by a pad and then windows
                    note(depths[x], own.nbytes)
                if not has_grown(types[x].size, own.size):
                    depths[var] = depths[x]
            if depths.get(var) is not None or kind is lax.exp_p:
                total += own.nbytes
        if kind not in SIGNATURES or eqn.effects:
            straight &= (_is_plain(eqn) or is_plain_call(eqn)) and not eqn.effects
            solvers |= is_foreign(eqn) or kind in (lax.scan_p, lax.while_p)
            hides = hides_a_program(eqn)
            hidden = expansion_of(eqn) if hides or is_function(eqn) else None
            straight &= not hides
            functions |= is_function(eqn)
            for _, maybe_closed in jaxprs_in(eqn.params if hidden is None else hidden):
                inner = precheck(maybe_closed)
                straight &= inner.is_straight
                wide, sums = wide or inner.is_wide, sums or inner.has_sums
                solvers |= inner.has_solvers
                functions |= inner.has_functions
                ranked, total = max(ranked, inner.ranked), total + inner.total * _steps_of(eqn)
                for item in inner.largest.items():
                    note(*item)
            for x in operands:  # its body may multiply two views, and reduce that
                note(0, types[x].nbytes if has_grown(types[x].size, source) else 0)
        elif rules.may_rank(kind):
            ranked = max(ranked, _type(eqn.invars[0].aval).nbytes)
        elif kind is lax.reduce_sum_p:
            terms: Any = eqn.invars[0].aval
            narrow_or_many = terms.dtype.itemsize < 4 or _type(terms).size >= SMALL
            sums |= narrow_or_many and jnp.issubdtype(terms.dtype, jnp.floating)
    distinct = set(types.values())
    straight &= all(each.fits for each in distinct)
    wide |= any(each.is_wide for each in distinct)
    return Precheck(straight, wide, sums, solvers, functions, largest, ranked, total)
