"""Replacing calls by the equations that they hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from .._arrays.wide import lowering_of
from .._compat import open_jaxpr
from . import locations
from .equations import equation, with_steps, with_variables
from .parameters import Eqn, jaxprs_in
from .primitives import primitive, primitives


def is_plain_call(eqn: Eqn) -> bool:
    """Whether it is a call that asks for no sharding, layout, donation or compiler option."""
    if eqn.primitive is not primitive("jit"):
        return eqn.primitive in primitives("call closed_call eval_jaxpr")
    params = eqn.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(params["donated_invars"])
        or any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
    )


def is_choice_for_kernels(eqn: Eqn) -> bool:
    """Whether it is a `cond` that takes its last branch everywhere but inside a TPU kernel.

    `jnp.diagonal` is one.
    """
    return eqn.primitive is lax.cond_p and eqn.params.get("branches_platforms") == (
        ("mosaic",),
        None,
    )


def _looked_up(names: Mapping[Any, Any], variables: Sequence[Any]) -> list[Any]:
    """What `names` holds for each variable. A literal stands for itself."""
    return [v if isinstance(v, core.Literal) else names[v] for v in variables]


def inlined(held: Any, opens: Callable[[Eqn], bool]) -> Any:
    """The jaxpr `held`, with the calls that `opens` picks written out, unless they have effects."""
    eqns: list[Eqn] = []

    def write(jaxpr: core.Jaxpr, inputs: Sequence[Any], call: Eqn | None) -> list[Any]:
        names = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))
        renamed = partial(_looked_up, names)
        for eqn in jaxpr.eqns:
            eqn = _placed_in(call, eqn) if call else eqn
            if (body := _pure_body(eqn) if opens(eqn) else None) is not None:
                inner = open_jaxpr(body)
                constants = [core.Var(v.aval) for v in inner.constvars]
                for var, value in zip(constants, getattr(body, "consts", ()), strict=True):
                    eqns.append(constant(eqn, value, var))
                operands = renamed(eqn.invars[len(eqn.invars) - len(inner.invars) :])
                results = write(inner, [*constants, *operands], eqn)
            else:
                results = [core.Var(v.aval) for v in eqn.outvars]
                eqns.append(with_variables(eqn, renamed(eqn.invars), results, eqn.params))
            names.update(zip(eqn.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    jaxpr = open_jaxpr(held)
    outputs = write(jaxpr, [*jaxpr.constvars, *jaxpr.invars], None)
    return with_steps(held, eqns, outputs)


def spliced(
    like: Eqn, jaxpr: core.Jaxpr, inputs: Sequence[Any], targets: Sequence[Any]
) -> list[Eqn]:
    """New equations that compute the outputs of `jaxpr` from `inputs`, into `targets`."""
    names = dict(zip(jaxpr.invars, inputs, strict=True))
    renamed = partial(_looked_up, names)
    eqns = []
    for eqn in jaxpr.eqns:
        names |= {var: core.Var(var.aval) for var in eqn.outvars}
        eqns.append(with_variables(eqn, renamed(eqn.invars), renamed(eqn.outvars), eqn.params))
    pairs = zip(renamed(jaxpr.outvars), targets, strict=True)
    return eqns + [equation(eqns[-1] if eqns else like, lax.copy_p, *pair) for pair in pairs]


def _pure_body(call: Eqn) -> Any:
    *_, (_, body) = jaxprs_in(call.params)
    return None if any(eqn.effects for eqn in (call, *open_jaxpr(body).eqns)) else body


def _placed_in(call: Eqn, eqn: Eqn) -> Eqn:
    """`eqn` with the scopes of `call`, and with its source line if it has none of the user's."""
    own, outer = eqn.source_info, call.source_info
    traceback = own.traceback if locations.user_frame(own.traceback) else outer.traceback
    called = f"jit({call.params['name']})" if call.primitive is primitive("jit") else None
    name_stack = (outer.name_stack.extend(called) if called else outer.name_stack) + own.name_stack
    return eqn.replace(source_info=own.replace(traceback=traceback, name_stack=name_stack))


@dataclass(eq=False, frozen=True)
class _Constant:
    value: Any
    aval: Any


constant_p = core.Primitive("broadax_constant")
"""An array that an inlined call closed over. The body of a loop cannot be given new constants."""
constant_p.def_impl(lambda constant: constant.value)
constant_p.def_abstract_eval(lambda constant: constant.aval)
mlir.register_lowering(constant_p, lowering_of(constant_p.impl))


def constant(like: Eqn, value: Any, target: Any) -> Eqn:
    """`target = value`, on the source line of `like`."""
    eqn = equation(like, constant_p, None, target, constant=_Constant(value, target.aval))
    return eqn.replace(invars=[])
