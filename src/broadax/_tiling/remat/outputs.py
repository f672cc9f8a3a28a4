"""Computing a result of control flow after it, if that is virtual and too large to keep.

The backward pass of a loop over `cost = D(x, y)` adds up the gradient of `cost` in a carry. That is
only reduced afterwards, to the gradients of `x` and `y`. Instead, the loop stacks the small arrays
behind each step's term, and the sum of the terms is a virtual value like any other. A `cond` or a
`checkpoint` likewise gives the small arrays.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from ..._jaxpr.equations import with_equations
from ..._jaxpr.graph import Node, Op, Scope, Value, flood, top_of
from ..._jaxpr.inlining import called_as, traced_as
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.ports import Port, Ports
from ..._jaxpr.primitives import primitives
from ..analysis.rules import GROWTH
from .inputs import ONCE, Enclosure, has_ports
from .recipes import Recipe, may_repeat, recipe_for

Inside = Callable[[Any, Enclosure], Any]
_ADDS = primitives("add add_any")


def results_outside(jaxpr: Any, enclosure: Enclosure, inside: Inside) -> Any:
    """The flat `jaxpr`. `inside` does this to a body, with all that has to come before."""
    # The last comes first, since it may start from the total of another.
    for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if eqn.primitive in (*ONCE, lax.scan_p) and not eqn.effects:
            scope = top_of(jaxpr)
            if eqns := _apart(scope, scope.ops[number], enclosure, inside):
                before, after = jaxpr.eqns[:number], jaxpr.eqns[number + 1 :]
                jaxpr = with_equations(jaxpr, [*before, *eqns, *after])
    return jaxpr


def _is_only_reduced(total: Value, exits: Collection[Node]) -> bool:
    def as_large(value: Value) -> Iterable[Value]:
        results = (x for op in value.reader_ops for x in op.results)
        return (x for x in results if GROWTH * x.size > total.size)

    readers = {node for x in flood([total], as_large) for node in x.readers}
    return all(may_repeat(node) if isinstance(node, Op) else node in exits for node in readers)


def _apart(scope: Scope, op: Op, enclosure: Enclosure, inside: Inside) -> list[Eqn] | None:
    """`op` without such results, and then the equations that give them."""
    exits = [scope.exits[i] for i in enclosure.spared]
    large = [i for i, x in enumerate(op.results) if x.footprint > enclosure.bounds.kept]
    places = [i for i in large if _is_only_reduced(op.results[i], exits)]
    if not (places and has_ports(op)):
        return None
    ports = enclosure.ports(op)
    enclosure = enclosure.within(scope, ports)._replace(spared=places)
    bodies = [top_of(inside(body, enclosure)) for body in ports.bodies()]
    starts: list[Port] = []
    if op.primitive is lax.scan_p:
        bodies[0], places, starts = _from_zero(ports, bodies[0], places)
    recipes = [recipe_for([x.outputs[i] for i in places], enclosure.remakers(x)) for x in bodies]
    ports.inputs = [port for port in ports.inputs if not any(port is x for x in starts)]
    at_hand = ports.at_hand()
    passed = sum(x.footprint for each in recipes for x in each.inputs if x.var not in at_hand)
    if op.eqn.params.get("length", 1) * passed >= sum(op.results[i].footprint for i in places):
        return None
    ports.eqns = [[x.eqn for x in body.ops] for body in bodies]
    ends = enumerate(zip(ports.outputs, *(body.outputs for body in bodies), strict=True))
    ports.outputs = [
        port._replace(inner=[x.var for x in xs]) for i, (port, *xs) in ends if i not in places
    ]
    given = [
        [at_hand.get(x.var) or ports.give_from(body, x.var) for x in recipe.inputs]
        for body, recipe in enumerate(recipes)
    ]
    first = [*ports.index, *(port.outer for port in starts)]
    operands = [*first, *(port.outer for each in given for port in each)]

    def fn(*arrays: jax.Array) -> list[jax.Array]:
        rest = iter(arrays[len(first) :])
        inputs = [tuple(next(rest) for _ in each) for each in given]
        if starts:
            totals = _added_up(recipes[0], given[0], inputs[0], op.eqn.params["length"])
            return list(map(lax.add, arrays, totals))
        return _selected(arrays[0], recipes, inputs) if first else _made(recipes[0], inputs[0])

    after = op.eqn.replace(invars=operands, outvars=[op.results[i].var for i in places])
    return [ports.equation(), *called_as(after, fn)]


def _from_zero(
    scan: Ports, body: Scope, places: Sequence[int]
) -> tuple[Scope, list[int], list[Port]]:
    """For the carries at `places` that are only added to: `body` with zeros for them.

    With it come the places of these, and their inputs.
    """
    numbers = [i for i, port in enumerate(scan.inputs) if port.role == "carry"]

    def is_total(place: int) -> bool:
        carry = body.inputs[numbers[place]]
        while len(carry.readers) == 1 and carry.readers[0].primitive in _ADDS:
            (carry,) = carry.readers[0].results
        return carry.readers == [body.exits[place]]

    def zeros(x: Any) -> list[Eqn]:
        return traced_as(scan.eqn.replace(outvars=[x]), lambda: ad.zeros_like_aval(x.aval), [])

    places = [i for i in places if i < len(numbers) and is_total(i)]
    starts = [scan.inputs[numbers[i]] for i in places]
    eqns = [*(eqn for port in starts for eqn in zeros(*port.inner)), *(op.eqn for op in body.ops)]
    return top_of(with_equations(body.body.jaxpr, eqns)), places, starts


def _made(recipe: Recipe, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    return jax.core.eval_jaxpr(recipe.jaxpr(), (), *inputs)


def _selected(
    index: jax.Array, recipes: Sequence[Recipe], inputs: Sequence[Sequence[jax.Array]]
) -> list[jax.Array]:
    """All branches run. One that is not taken may give a NaN, so it gets no gradient."""
    made = (
        _made(recipe, [lax.select(index == i, x, lax.stop_gradient(x)) for x in inputs[i]])
        for i, recipe in enumerate(recipes)
    )
    return [lax.select_n(index, *each) for each in zip(*made, strict=True)]


def _added_up(
    recipe: Recipe, given: Sequence[Port], inputs: Sequence[jax.Array], steps: int
) -> list[jax.Array]:
    axes = tuple(None if port.role == "constant" else 0 for port in given)
    terms = jax.vmap(lambda each: _made(recipe, each), (axes,), axis_size=steps)(inputs)
    return [jnp.sum(x, 0, x.dtype) for x in terms]
