"""One quick look at a jaxpr, which spares most programs the analysis that would find nothing."""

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
from ..._cpu.tiles import MAX_SPLIT
from ..._internals import HIGH_LEVEL
from ..._jaxpr.equations import variables_in
from ..._jaxpr.expansions import expansion_of, hides_a_program, is_foreign, is_function
from ..._jaxpr.inlining import is_plain_call
from ..._jaxpr.parameters import Eqn, jaxprs_in, primitive_of
from ..._jaxpr.primitives import CUSTOM_CALLS
from ..._jaxpr.wiring import WIRINGS, bodies_of
from ..targets.target import Bounds
from .growth import BROADCASTS, GROWTH, JOINS_ARRAYS, KEEP_VIEWS, LAYER_WIDTH, RANKINGS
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
    return _Type(
        size, nbytes, obstacle, fits, is_wide(aval) or (static and max(shape, default=0) >= 2**31)
    )


def obstacle(eqn: Eqn) -> str | None:
    """Why the types of `eqn` rule out tiles."""
    return next(filter(None, (_type(x.aval).obstacle for x in (*eqn.invars, *eqn.outvars))), None)


def is_large(var: Any, least: int) -> bool:
    return _type(var.aval).nbytes > least


def _is_plain(eqn: Eqn) -> bool:
    kind = eqn.primitive
    # A primitive that JAX has to take apart for a gradient has a rule for that.
    if (
        kind in SIGNATURES
        or kind in CUSTOM_CALLS
        or (is_foreign(eqn) and kind not in partial_eval.custom_partial_eval_rules)
    ):
        return not eqn.effects
    if is_function(eqn):
        return (closed := expansion_of(eqn)) is not None and precheck(closed).is_straight
    holds = bodies_of(eqn) if primitive_of(eqn) in WIRINGS else any(jaxprs_in(eqn.params))
    return not (holds or eqn.effects or HIGH_LEVEL in eqn.params)


def is_closed_to_us(eqn: Eqn) -> bool:
    """For a primitive that holds a program, and that `WIRINGS` does not know."""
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
    largest: Mapping[str, int]
    """The bytes of the largest value of each kind: one that is "ranked"; or one that may have grown
    as a "layer", as the "product" of another deep matmul, or as a "broadcast" in any other way."""
    total: int
    """The bytes of all that may have grown, but for layers, in all steps of its loops."""

    def may_tile(self, bounds: Bounds) -> bool:
        layer, ranked = self.largest["layer"], self.largest["ranked"]
        product = max(self.largest["product"], min(layer, GROWTH**2 * ranked))
        limits = bounds.least, bounds.least_product, bounds.layer
        sizes = self.largest["broadcast"], product, layer
        is_large = any(GROWTH * size > limit for size, limit in zip(sizes, limits, strict=True))
        return is_large or self.may_be_crowded(bounds)

    def may_be_crowded(self, bounds: Bounds) -> bool:
        return self.total * bounds.steps > bounds.together


_CHECKED: WeakKeyDictionary[core.Jaxpr, Precheck] = WeakKeyDictionary()


def precheck(maybe_closed: Any) -> Precheck:
    jaxpr = open_jaxpr(maybe_closed)
    if jaxpr not in _CHECKED:
        _CHECKED[jaxpr] = _checked(jaxpr)
    return _CHECKED[jaxpr]


def _kind_of_matmul(eqn: Eqn, size: int, source: int) -> str:
    (summed, _), _ = eqn.params["dimension_numbers"]
    left: Any = eqn.invars[0].aval
    depth = prod(left.shape[i] for i in summed) if _type(left).size else 0
    if depth >= LAYER_WIDTH and size <= LAYER_WIDTH * source:
        return "layer"
    return "product" if depth > MAX_SPLIT else "broadcast"


def _steps_of(eqn: Eqn) -> int:
    steps = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
    return steps if type(steps) is int else 1


def _checked(jaxpr: core.Jaxpr) -> Precheck:
    types = {var: _type(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)}
    sources = {var: each.size for var, each in types.items()}
    """The size of each value, or for a view that of the array behind it."""
    kinds: dict[core.Var, str] = {}
    """The values that may have grown, or that follow from one."""
    straight, wide, sums, solvers, functions, total = True, False, False, False, False, 0
    largest = dict.fromkeys(("ranked", "layer", "product", "broadcast"), 0)

    def note(kind: str, nbytes: int) -> None:
        largest[kind] = max(largest[kind], nbytes)

    for eqn in jaxpr.eqns:
        kind, operands = eqn.primitive, variables_in(eqn.invars)
        sizes = [sources[x] for x in operands]
        source = sum(sizes) if kind in JOINS_ARRAYS else max(sizes, default=1)
        for var in eqn.outvars:
            own = types[var] = _type(var.aval)
            sources[var] = own.size
            if kind in BROADCASTS or (kind in KEEP_VIEWS and len(operands) == 1):
                sources[var] = source
            elif kind is lax.dot_general_p and own.size >= GROWTH * min(sizes, default=1):
                note(kinds.setdefault(var, _kind_of_matmul(eqn, own.size, source)), own.nbytes)
            elif own.size >= GROWTH * source:
                note(kinds.setdefault(var, "broadcast"), own.nbytes)
            for x in (x for x in operands if x in kinds and var not in kinds):
                if own.size > types[x].size:  # it goes on growing, as by a pad and then windows
                    note(kinds[x], own.nbytes)
                if GROWTH * own.size > types[x].size:
                    kinds[var] = kinds[x]
            total += own.nbytes * (kinds.get(var, "layer") != "layer" or kind is lax.exp_p)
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
                total += inner.total * _steps_of(eqn)
                for item in inner.largest.items():
                    note(*item)
            for x in operands:  # its body may multiply two views, and reduce that
                note("broadcast", types[x].nbytes * (types[x].size >= GROWTH * source))
        elif kind in RANKINGS or kind is lax.exp_p:
            note("ranked", _type(eqn.invars[0].aval).nbytes)
        elif kind is lax.reduce_sum_p:
            terms: Any = eqn.invars[0].aval
            narrow_or_many = terms.dtype.itemsize < 4 or _type(terms).size >= SMALL
            sums |= narrow_or_many and jnp.issubdtype(terms.dtype, jnp.floating)
    distinct = set(types.values())
    straight &= all(each.fits for each in distinct)
    wide |= any(each.is_wide for each in distinct)
    return Precheck(straight, wide, sums, solvers, functions, largest, total)
