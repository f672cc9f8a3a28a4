"""Making changed copies of equations and jaxprs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from .._compat import constants_of, open_jaxpr, with_jaxpr
from .parameters import Eqn


def variables_in(atoms: Iterable[Any]) -> list[core.Var]:
    """The operands or results that are variables, without the literals."""
    return [x for x in atoms if type(x) is not core.Literal]


def depending_on(jaxpr: core.Jaxpr, marked: Iterable[bool]) -> set[core.Var]:
    """The `marked` inputs, and all that is computed from them."""
    reached = {var for var, mark in zip(jaxpr.invars, marked, strict=False) if mark}
    for eqn in jaxpr.eqns if reached else ():
        if not reached.isdisjoint(variables_in(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def retyped(var: Any, dtype: np.dtype) -> core.Var:
    """A new variable like `var`, which is an array or a ref, for elements of `dtype`."""
    aval = var.aval
    array = getattr(aval, "inner_aval", aval).update(dtype=dtype, weak_type=False)
    return core.Var(aval.update(inner_aval=array) if hasattr(aval, "inner_aval") else array)


def equation(like: Eqn, primitive: core.Primitive, source: Any, target: Any, **params: Any) -> Eqn:
    """`target = primitive(source)`, on the source line and the mesh of `like`."""
    return like.replace(
        primitive=primitive,
        invars=[source],
        outvars=[target],
        params=params,
        effects=core.no_effects,
    )


def conversion(like: Eqn, source: Any, target: Any) -> Eqn:
    params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type, "sharding": None}
    return equation(like, lax.convert_element_type_p, source, target, **params)


@contextmanager
def in_place_of(eqn: Eqn) -> Iterator[None]:
    """What is traced inside gets the source line, the scopes and the metadata of `eqn`."""
    source = eqn.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def traced_flat(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The jaxpr of `fn`, and a function that gives its flat results their structure."""
    closed, types = jax.make_jaxpr(fn, return_shape=True)(*args)
    return closed, lambda flat: jax.tree.unflatten(jax.tree.structure(types), flat)


def _renamed(effects: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
    """An effect on a ref names the ref's variable."""
    if not effects:
        return effects
    names: Mapping[int, Any] = dict(zip(map(id, old), new, strict=True))
    return {
        effect.replace(names[id(effect.input)])
        if id(getattr(effect, "input", None)) in names
        else effect
        for effect in effects
    }


def with_variables(eqn: Eqn, invars: list[Any], outvars: list[Any], params: dict[str, Any]) -> Eqn:
    effects = _renamed(eqn.effects, eqn.invars, invars)
    return eqn.replace(invars=invars, outvars=outvars, params=params, effects=effects)


def with_contents(maybe_closed: Any, inputs: list[Any], eqns: list[Eqn], outvars: list[Any]) -> Any:
    """A copy of a jaxpr, with other contents. `inputs` starts with its constants.

    Only a jaxpr that takes no ref may get more or fewer inputs.
    """
    jaxpr = open_jaxpr(maybe_closed)
    count = len(jaxpr.constvars)
    old = [*jaxpr.constvars, *jaxpr.invars]
    same_ends = (len(inputs), len(outvars)) == (len(old), len(jaxpr.outvars))
    new = jaxpr.replace(
        constvars=inputs[:count],
        invars=inputs[count:],
        eqns=eqns,
        outvars=outvars,
        effects=_renamed(jaxpr.effects, old, inputs) if len(inputs) == len(old) else jaxpr.effects,
        debug_info=jaxpr.debug_info if same_ends else jaxpr.debug_info.with_unknown_names(),
        **constants_of(jaxpr),
    )
    return with_jaxpr(maybe_closed, new)


def with_equations(
    maybe_closed: Any, eqns: Sequence[Eqn], outvars: Sequence[Any] | None = None
) -> Any:
    """A copy of a jaxpr, with other equations. It keeps its inputs, and by default its outputs."""
    jaxpr = open_jaxpr(maybe_closed)
    outputs = jaxpr.outvars if outvars is None else outvars
    return with_contents(maybe_closed, [*jaxpr.constvars, *jaxpr.invars], list(eqns), list(outputs))


def assembled(inputs: Sequence[Any], eqns: Sequence[Eqn], outputs: Sequence[Any]) -> core.Jaxpr:
    """A jaxpr of equations that have no effects."""
    debug_info = core.DebugInfo("broadax", "broadax", None, None)
    return core.Jaxpr([], list(inputs), list(outputs), list(eqns), core.no_effects, debug_info)


def dead_in(jaxpr: core.Jaxpr) -> set[int]:
    """The equations that lead to no output and no effect."""
    live, dead = set(variables_in(jaxpr.outvars)), set()
    for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            live.update(variables_in(eqn.invars))
        else:
            dead.add(number)
    return dead


def outputs_reached(maybe_closed: Any, marked: Sequence[bool]) -> list[bool]:
    """For each output, whether it depends on a marked input."""
    jaxpr = open_jaxpr(maybe_closed)
    reached = depending_on(jaxpr, marked)
    return [type(x) is not core.Literal and x in reached for x in jaxpr.outvars]


def with_outputs(maybe_closed: Any, kept: Sequence[bool]) -> Any:
    """A copy of a jaxpr, with only the `kept` outputs."""
    jaxpr = open_jaxpr(maybe_closed)
    return with_equations(maybe_closed, jaxpr.eqns, list(compress(jaxpr.outvars, kept)))
