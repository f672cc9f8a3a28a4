"""`precise`: rewriting a program's backward passes to accumulate in float32."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import core
from jax.interpreters.partial_eval import DynamicJaxprTracer

from .._compat import open_jaxpr
from .._integers.arguments import check_callable
from .accumulations import RULES
from .calls import Skeleton, split, trace
from .walker import Context, map_inner

Params = ParamSpec("Params")
Result = TypeVar("Result")

_HOW_TO_KEEP_STATE = (
    "Give precise a function that returns its new state. For Flax NNX: outside it, "
    "`graphdef, state = nnx.split(model)`; inside it, `model = nnx.merge(graphdef, state)` and "
    "return `nnx.state(model)`; afterwards, `nnx.update(model, new_state)`."
)


def rewrite(program: core.Jaxpr) -> core.Jaxpr:
    """`program` with each rule applied in its backward passes; itself if none applies."""

    @functools.cache  # a function that is called many times is rewritten, and compiled, once
    def visit(jaxpr: core.Jaxpr, outer: Context) -> core.Jaxpr:
        eqns: list[core.JaxprEqn] = []
        for eqn in jaxpr.eqns:
            context = outer.enter(eqn)
            eqn = map_inner(eqn, functools.partial(visit, outer=context))
            rule = RULES.get(eqn.primitive.name) if context.backward else None
            eqns += rule.fix(eqn) if rule and rule.find(eqn) else [eqn]
        same = len(eqns) == len(jaxpr.eqns) and all(map(operator.is_, eqns, jaxpr.eqns))
        return jaxpr if same else jaxpr.replace(eqns=eqns)

    return visit(program, Context())


def precise(fn: Callable[Params, Result]) -> Callable[Params, Result]:
    """`fn`, with the 16-bit and 8-bit sums in its backward passes accumulated in float32.

    That covers the gradient of every broadcast, implicit ones too, and of every gather, at any
    depth of nesting. The derivative must be taken inside: `precise(grad(f))`, not
    `grad(precise(f))`. The forward computation, dtypes and shardings stay as they were.

    As under `jax.jit`, `fn` must be pure. Arguments that are not arrays are static: called outside
    `jit`, it is compiled once for each combination of their values and the arrays' types.

    Raises:
        ValueError: When called, if `fn` updates an argument in place, as a Flax NNX model in
            training does. The message says how to return the state instead.

    Examples:
        >>> x = jnp.ones((1000, 2), jnp.bfloat16)
        >>> gradient = jax.grad(lambda table: table[jnp.zeros(1000, int)].sum())
        >>> bx.precise(gradient)(x)[0]
        Array([1000, 1000], dtype=bfloat16)
    """
    check_callable(fn, "precise")

    def precise_call(arrays: list[Any], call: Skeleton) -> tuple[list[Any], Skeleton]:
        try:
            jaxpr, result, changed = trace(fn, arrays, call)
        except Exception as error:
            if type(error).__name__ != "TraceContextError":  # Flax's, for a model closed over
                raise
            raise ValueError(
                f"precise cannot update a model that its function closes over. {_HOW_TO_KEEP_STATE}"
            ) from error
        if changed:
            raise ValueError(
                f"precise would lose what its function writes into its arguments: {changed[0]}"
                f"{f' and {len(changed) - 1} more' * (len(changed) > 1)}. {_HOW_TO_KEEP_STATE}"
            )
        return jax.core.eval_jaxpr(rewrite(open_jaxpr(jaxpr)), jaxpr.consts, *arrays), result

    compiled = jax.jit(precise_call)

    @functools.wraps(fn, updated=())
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        arrays, call = split((args, kwargs))
        # Inside a trace the equations join the caller's program as they are, locations and all.
        staged = any(isinstance(x, DynamicJaxprTracer) for x in arrays)
        outputs, result = (precise_call if staged else compiled)(arrays, call)
        return result.fill(outputs)

    return wrapper
