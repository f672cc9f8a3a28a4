"""Keeping a `scan` from adding up virtual values in a carry that is too large to keep.

The backward pass of a loop over `cost = D(x, y)` does so for the gradient of `cost`, which is only
reduced afterwards, to those of `x` and `y`. Instead, the loop stacks the small arrays behind each
step's term. The sum of all terms is then a virtual value like any other.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from .._jaxpr.equations import assembled, with_steps
from .._jaxpr.graph import Node, Op, Scope, Value, flood, top_of
from .._jaxpr.inlining import traced_as, written_out
from .._jaxpr.parameters import Eqn
from .._jaxpr.ports import Port, Ports
from .._jaxpr.primitives import primitives
from .growth import GROWTH, bytes_of, readers_of, size_of
from .passing import Setting, has_ports
from .rematerialisation import Recipe, may_repeat, recipe_for

Rewrite = Callable[[Any, Setting], Any]
_ADDS = primitives("add add_any")


def without_large_accumulators(held: Any, setting: Setting, inside: Rewrite) -> Any:
    """The flat jaxpr `held`. `inside` does this to a body, with all that has to come before."""
    # The last comes first, since it may start from the total of another.
    for number, eqn in reversed(list(enumerate(held.eqns))):
        if eqn.primitive is lax.scan_p:
            scope = top_of(held)
            if eqns := _apart(scope, scope.ops[number], setting, inside):
                held = with_steps(held, [*held.eqns[:number], *eqns, *held.eqns[number + 1 :]])
    return held


def _is_only_reduced(total: Value, exits: Collection[Node]) -> bool:
    def as_large(value: Value) -> Iterable[Value]:
        results = (x for op in readers_of(value) for x in op.results)
        return (x for x in results if GROWTH * size_of(x) > size_of(total))

    readers = {node for x in flood([total], as_large) for node in x.readers}
    return all(may_repeat(node) if isinstance(node, Op) else node in exits for node in readers)


def _is_accumulator(body: Scope, carry: Value, number: int) -> bool:
    """Whether the input `carry` is only added to, on its way to the output of that `number`."""
    while len(carry.readers) == 1 and carry.readers[0].primitive in _ADDS:
        (carry,) = carry.readers[0].results
    return carry.readers == [body.exits[number]]


def _apart(scope: Scope, scan: Op, setting: Setting, inside: Rewrite) -> list[Eqn] | None:
    """The `scan` without such carries, and then the equations that give their results."""
    exits = [scope.exits[i] for i in setting.reduced]
    large = [i for i, x in enumerate(scan.results) if bytes_of(x) > setting.bounds.kept]
    if not large or not has_ports(scan) or scan.eqn.effects:
        return None
    ports = setting.ports(scan)
    starts = [i for i, port in enumerate(ports.inputs) if port.role == "carry"]
    carries = [i for i in large if i < len(starts) and _is_only_reduced(scan.results[i], exits)]
    if not carries:
        return None
    setting = setting.within(scope, ports)._replace(reduced=carries)
    body = top_of(inside(ports.bodies()[0], setting))
    carries = [i for i in carries if _is_accumulator(body, body.inputs[starts[i]], i)]
    zeros = [
        eqn
        for x in (body.inputs[starts[i]].var for i in carries)
        for eqn in traced_as(scan.eqn.replace(outvars=[x]), _zeros_like(x.aval), [])
    ]
    body = top_of(
        assembled(
            [x.var for x in body.inputs],
            [*zeros, *(op.eqn for op in body.ops)],
            [x.var for x in body.outputs],
        )
    )
    repeated = setting.rematerialised(body, {(body.outputs[i], body.exits[i]) for i in carries})
    recipe = recipe_for([body.outputs[i] for i in carries], repeated)
    constants = ports.at_hand()
    stacked = sum(bytes_of(x) for x in recipe.inputs if x.var not in constants)
    if not carries or scan.eqn.params["length"] * stacked > sum(map(bytes_of, recipe.outputs)):
        return None
    firsts, totals = [ports.inputs[starts[i]] for i in carries], [ports.outputs[i] for i in carries]
    ports.eqns = [[op.eqn for op in body.ops]]
    ports.inputs = [port for port in ports.inputs if not any(port is x for x in firsts)]
    ends = enumerate(zip(ports.outputs, body.outputs, strict=True))
    ports.outputs = [port._replace(inner=[x.var]) for i, (port, x) in ends if i not in carries]
    given = [constants.get(x.var) or ports.give([x.var]) for x in recipe.inputs]
    like = scan.eqn.replace(invars=[x.outer for x in (*firsts, *given)])
    like = like.replace(outvars=[x.outer for x in totals])
    return [ports.equation(), *written_out(like, _added_up(recipe, given, ports))]


def _zeros_like(aval: Any) -> Callable[[], jax.Array]:
    return lambda: ad.zeros_like_aval(aval)


def _added_up(recipe: Recipe, given: Sequence[Port], scan: Ports) -> Callable[..., Any]:
    """A function from the carries' first values and what is `given`, to their last values."""
    jaxpr = assembled(
        [x.var for x in recipe.inputs],
        [op.eqn for op in recipe.ops],
        [x.var for x in recipe.outputs],
    )
    axes = tuple(None if port.role == "constant" else 0 for port in given)

    def fn(*arrays: jax.Array) -> list[jax.Array]:
        firsts, inputs = arrays[: len(recipe.outputs)], arrays[len(recipe.outputs) :]
        terms = jax.vmap(
            lambda each: jax.core.eval_jaxpr(jaxpr, (), *each),
            (axes,),
            axis_size=scan.eqn.params["length"],
        )(inputs)
        return [first + jnp.sum(x, 0, x.dtype) for first, x in zip(firsts, terms, strict=True)]

    return fn
