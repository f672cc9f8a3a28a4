"""`precise`: running a function with its sums of gradients in float32."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from .._compat import open_jaxpr
from .._integers.arguments import check_callable, chosen_names
from .._jaxpr.graph import Program
from .._jaxpr.wrappers import transformed
from .choice import Choice, choose
from .kinds import DEFAULT_KINDS, KINDS, find_sites
from .widening import widened

Params = ParamSpec("Params")
Result = TypeVar("Result")


def choice_for(program: Program, forward: bool, kinds: Collection[str]) -> Choice:
    sites = [site for site in find_sites(program, kinds) if forward or site.backward]
    return choose(program, sites)


def rewrite(program: Program, forward: bool = False, kinds: Collection[str] = DEFAULT_KINDS) -> Any:
    choice = choice_for(program, forward, kinds)
    if not jax.config.values["jax_allow_f16_reductions"]:  # which tracing has set aside
        for op in program.ops:
            if op.primitive is lax.reduce_sum_p and op not in choice.nodes:
                op.eqn.primitive.abstract_eval(*(v.aval for v in op.eqn.invars), **op.eqn.params)
    return widened(program, choice)


def _evaluate(program: Program, closed: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """A ref from outside that has become float32 is copied in, and rounded back at the end."""
    jaxpr, given = open_jaxpr(closed), [*program.top.body.jaxpr.consts, *arrays]
    old = (*program.top.constants, *program.top.inputs)
    copies = {
        i: jax.new_ref(given[i][...].astype(np.float32))
        for i, (value, new) in enumerate(zip(old, (*jaxpr.constvars, *jaxpr.invars), strict=True))
        if new is not value.var
    }
    inputs = [copies.get(i, x) for i, x in enumerate(given)]
    count = len(jaxpr.constvars)
    outputs = list(jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:]))
    for i, copy in copies.items():
        given[i][...] = jax.freeze(copy).astype(old[i].dtype)
    return outputs


def precise(
    fn: Callable[Params, Result], *, forward: bool = False, kinds: Collection[str] | None = None
) -> Callable[Params, Result]:
    """`fn`, with its 16-bit and 8-bit sums of gradients accumulated in float32.

    Those are the sums in a backward pass, and the ones that add up its results afterwards, as over
    microbatches or devices. The derivative must be taken inside: `precise(grad(f))`, not
    `grad(precise(f))`. Dtypes and shardings stay as they were, and a sum that is next cast to
    float32 is not rounded on the way.

    Arrays are traced, and all other arguments are passed as they are. What `fn` writes into Flax
    NNX objects, dicts and lists among them is kept. Called outside `jit`, it is compiled once if
    those other arguments are plain immutable values, and otherwise traced again as they change.

    Args:
        fn: A function that takes a derivative, such as a whole training step.
        forward: Whether to widen the other sums as well.
        kinds: The kinds to widen, of `"sum"`, `"scatter"`, `"carry"`, `"reuse"`, `"window"`,
            `"collective"` and `"matmul"`. By default, all but the last.

    Raises:
        ValueError: For an unknown kind. When called, if a write by `fn` would be lost.
        TypeError: If `forward` is no truth value, or `kinds` no collection of names. When called,
            if `fn` returns arrays inside an object that is no pytree.

    Examples:
        >>> x = jnp.ones((1000, 2), jnp.bfloat16)
        >>> gradient = jax.grad(lambda table: table[jnp.zeros(1000, int)].sum())
        >>> bx.precise(gradient)(x)[0]
        Array([1000, 1000], dtype=bfloat16)
    """
    check_callable(fn, "precise")
    if not (
        forward is None or (isinstance(forward, int | np.bool_ | np.integer) and forward in (0, 1))
    ):
        raise TypeError(f"forward must be True or False, but got {forward!r}")
    chosen = DEFAULT_KINDS if kinds is None else chosen_names(kinds, KINDS, "kind")

    def run(closed: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        program = Program(closed)
        return _evaluate(program, rewrite(program, forward, chosen), arrays)

    return transformed(fn, run, "precise")
