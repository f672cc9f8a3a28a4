"""Replacing calls by the equations that they hold."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from .._arrays.wide import lowering_of
from .._compat import open_jaxpr
from . import locations
from .equations import assembled, equation, with_equations, with_variables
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


def inlined(maybe_closed: Any, opens: Callable[[Eqn], bool]) -> Any:
    """A copy in which each pure call that `opens` picks is replaced by its body."""
    jaxpr = open_jaxpr(maybe_closed)
    eqns: list[Eqn] = []

    def write(jaxpr: core.Jaxpr, names: dict[Any, Any], call: _Caller | None) -> list[Any]:
        """Only what a call holds needs new variables, since it may be called twice."""

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [x if type(x) is core.Literal else names.get(x, x) for x in atoms]

        for eqn in jaxpr.eqns:
            operands = renamed(eqn.invars)
            if opens(eqn) and (body := _pure_body(eqn)) is not None:
                eqn = eqn.replace(source_info=call.source_of(eqn)) if call else eqn
                inner = open_jaxpr(body)
                constants = [core.Var(v.aval) for v in inner.constvars]
                for var, value in zip(constants, getattr(body, "consts", ()), strict=True):
                    eqns.append(constant(eqn, value, var))
                given = *constants, *operands[len(operands) - len(inner.invars) :]
                inputs = dict(zip((*inner.constvars, *inner.invars), given, strict=True))
                names.update(zip(eqn.outvars, write(inner, inputs, _Caller.of(eqn)), strict=True))
            elif call:
                results = [core.Var(v.aval) for v in eqn.outvars]
                names.update(zip(eqn.outvars, results, strict=True))
                eqns.append(eqn.replace(operands, results, source_info=call.source_of(eqn)))
            elif names and any(map(operator.is_not, operands, eqn.invars)):
                eqns.append(with_variables(eqn, operands, eqn.outvars, eqn.params))
            else:
                eqns.append(eqn)
        return renamed(jaxpr.outvars)

    if not any(opens(eqn) for eqn in jaxpr.eqns):
        return maybe_closed
    outputs = write(jaxpr, {}, None)
    return with_equations(maybe_closed, eqns, outputs)


def traced_as(like: Eqn, fn: Callable[..., Any], inputs: Sequence[Any]) -> list[Eqn]:
    """The equations of `fn` on `inputs`, with the results and the source line of `like`."""
    with like.ctx.manager:
        closed = inlined(jax.make_jaxpr(fn)(*(x.aval for x in inputs)), is_plain_call)
    return [eqn.replace(source_info=like.source_info) for eqn in written_as(like, closed, inputs)]


def called_as(eqn: Eqn, fn: Callable[..., Any]) -> list[Eqn]:
    """The equations of `fn`, to replace `eqn`. Their scopes are as if `eqn` had called `fn`."""
    with eqn.ctx.manager:
        closed = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in eqn.invars))
    calls = [x.replace(source_info=eqn.source_info) for x in open_jaxpr(closed).eqns]
    return written_as(eqn, inlined(with_equations(closed, calls), is_plain_call), eqn.invars)


def written_as(like: Eqn, closed: Any, inputs: Sequence[Any]) -> list[Eqn]:
    """The equations of `closed` on `inputs`, with the results of `like`."""
    jaxpr = open_jaxpr(closed)
    constants = list(map(partial(constant, like), closed.consts, jaxpr.constvars))
    body = assembled(jaxpr.invars, [*constants, *jaxpr.eqns], jaxpr.outvars)
    return spliced(like, body, inputs, like.outvars)


def spliced(
    like: Eqn, jaxpr: core.Jaxpr, inputs: Sequence[Any], targets: Sequence[Any]
) -> list[Eqn]:
    """New equations that compute the outputs of `jaxpr` from `inputs`, into `targets`."""
    names = dict(zip(jaxpr.invars, inputs, strict=True))
    renamed = partial(_looked_up, names)
    ends = {id(x): target for x, target in zip(jaxpr.outvars, targets, strict=True)}
    eqns = []
    for eqn in jaxpr.eqns:
        names |= {var: ends.get(id(var)) or core.Var(var.aval) for var in eqn.outvars}
        eqns.append(with_variables(eqn, renamed(eqn.invars), renamed(eqn.outvars), eqn.params))
    pairs = zip(renamed(jaxpr.outvars), targets, strict=True)
    last = eqns[-1] if eqns else like
    return eqns + [equation(last, lax.copy_p, x, target) for x, target in pairs if x is not target]


def _pure_body(call: Eqn) -> Any:
    *_, (_, body) = jaxprs_in(call.params)
    return None if any(eqn.effects for eqn in (call, *open_jaxpr(body).eqns)) else body


class _Caller(NamedTuple):
    traceback: Any
    name_stack: Any

    @staticmethod
    def of(eqn: Eqn) -> "_Caller":
        traceback, stack = eqn.source_info.traceback, eqn.source_info.name_stack
        is_jit = eqn.primitive is primitive("jit")
        return _Caller(traceback, stack.extend(f"jit({eqn.params['name']})") if is_jit else stack)

    def source_of(self, eqn: Eqn) -> Any:
        """The source of an inlined `eqn`: in the call's scopes, and on its line for want of one."""
        own = eqn.source_info
        traceback = own.traceback if locations.user_frame(own.traceback) else self.traceback
        return own.replace(traceback=traceback, name_stack=self.name_stack + own.name_stack)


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
