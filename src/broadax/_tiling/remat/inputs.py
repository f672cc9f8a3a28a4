"""Passing the small arrays behind a virtual value into control flow, in place of the value.

A kernel matrix that is built before `cg` is then computed again in each of its steps, tile by tile.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from ..._compat import open_jaxpr
from ..._jaxpr.equations import depending_on, with_equations
from ..._jaxpr.graph import Node, Op, Scope, Value, top_of
from ..._jaxpr.inlining import inlined, spliced
from ..._jaxpr.parameters import Eqn
from ..._jaxpr.ports import Port, Ports, ports_of
from ..._jaxpr.primitives import primitive, primitives
from ..._jaxpr.wiring import Body, bodies_of, wiring_of
from ..options import Options
from ..targets.target import MAX_PASSES, Bounds
from .recipes import Recipe, recipe_for, rematerialised_in, takes_arrays

HALVED = primitives("scan cond shard_map")
"""A derivative splits these into a forward and a backward half."""
ONCE = primitives("cond remat2")
"""These run one body, once."""


def has_ports(op: Op) -> bool:
    """Whether `Ports` can change what `op` takes."""
    known = op.primitive in (*HALVED, *ONCE, lax.while_p, lax.linear_solve_p)
    return known and "branches_platforms" not in op.eqn.params and takes_arrays(op)


def fixed_in(jaxpr: core.Jaxpr, fixed: Collection[int]) -> Callable[[Any], bool]:
    """Tells whether a variable follows from the `fixed` inputs alone. See `Options`."""
    if not fixed:
        return lambda _: False
    moving = depending_on(jaxpr, (i not in fixed for i in range(len(jaxpr.invars))))
    return lambda x: type(x) is core.Literal or x not in moving


def repeats_of(eqn: Eqn, body: Body, is_fixed: Callable[[Any], bool]) -> tuple[int, frozenset[int]]:
    """How many times a `scan` runs `body`, or else 1, and which of its inputs are fixed."""
    wiring: Any = wiring_of(eqn)
    if eqn.primitive is lax.scan_p and type(wiring.steps) is int and wiring.steps > 1:
        return wiring.steps, frozenset(range(wiring.carried.start))
    operands = enumerate(body.takes if wiring.steps == 1 else ())
    return 1, frozenset(i for i, number in operands if is_fixed(eqn.invars[number]))


class Enclosure(NamedTuple):
    """What the control flow around a jaxpr means for it."""

    options: Options
    bounds: Bounds
    fixed: Collection[int]
    """As in `Options`."""
    spared: Collection[int] = ()
    """The outputs that may be computed elsewhere instead."""

    def is_large(self, value: Value) -> bool:
        return value.footprint > self.bounds.least

    def ports(self, op: Op) -> Ports:
        return ports_of(op.eqn, [inlined(x.jaxpr, self.options.opens) for x in bodies_of(op.eqn)])

    def within(self, scope: Scope, ports: Ports) -> "Enclosure":
        """For the `bodies` of `ports`, which is in `scope`."""
        steps = ports.eqn.params.get("length", 1)
        is_fixed = fixed_in(open_jaxpr(scope.body.jaxpr), self.fixed)
        fixed = [
            i
            for i, port in enumerate(ports.inputs)
            if (port.role == "constant" if steps != 1 else is_fixed(port.outer))
        ]
        steps = self.bounds.steps * (steps if type(steps) is int else 1)
        return Enclosure(self.options, self.bounds._replace(steps=steps), fixed)

    def remakers(self, scope: Scope, reads: Collection[tuple[Value, Node]] = ()) -> dict[Value, Op]:
        """The makers of what can be computed again, given that the readers in `reads` can."""
        spared = {*reads, *((scope.outputs[i], scope.exits[i]) for i in self.spared)}
        return rematerialised_in(scope, self.bounds, spared, fixed=self.fixed).makers()


def with_ports(scope: Scope, changed: Mapping[Op, Ports]) -> Any:
    eqns = [changed[op].equation() if op in changed else op.eqn for op in scope.ops]
    return with_equations(scope.body.jaxpr, eqns)


def compute_inside(
    ports: Ports, old: Sequence[Any], recipes: Sequence[Recipe], given: Sequence[Sequence[Port]]
) -> None:
    """Replaces the inputs `old`: each body computes them by its recipe, from what it is given."""
    dropped = [port for port in ports.inputs if any(port.outer is var for var in old)]
    ports.inputs = [port for port in ports.inputs if not any(port is x for x in dropped)]
    places = [next(i for i, var in enumerate(old) if var is port.outer) for port in dropped]
    taken = {port.outer: port for each in given for port in each}
    inner = {outer: ports.take(port) for outer, port in taken.items()}
    for body, (recipe, each) in enumerate(zip(recipes, given, strict=True)):
        pairs = zip(places, dropped, strict=True)
        if not (targets := {x.inner[body]: i for i, x in pairs if x.inner[body] is not None}):
            continue
        jaxpr = recipe._replace(outputs=[recipe.outputs[i] for i in targets.values()]).jaxpr()
        opening = [eqn for port in each for eqn in inner[port.outer][1]]
        inputs = [inner[port.outer][0][body] for port in each]
        ports.eqns[body][:0] = [*opening, *spliced(ports.eqn, jaxpr, inputs, list(targets))]


def constants_inside(jaxpr: Any, enclosure: Enclosure) -> Any:
    """Has each `cond`, `checkpoint` and loop compute its large constants itself.

    A long loop would do so in each step. So it gets only masks, bare broadcasts, and what is too
    large to store.
    """
    scope, spared = top_of(jaxpr), dict[Op, list[Value]]()
    for op in scope.ops:
        if has_ports(op) and op.primitive is not primitive("shard_map"):
            inputs = ports_of(op.eqn, [body.jaxpr for body in bodies_of(op.eqn)]).inputs
            others = {id(port.outer) for port in inputs if port.role in ("carry", "stacked")}
            steps = op.eqn.params.get("length", 1 if op.primitive in ONCE else None)
            spared[op] = [
                value
                for value in dict.fromkeys(op.operands)
                if enclosure.is_large(value) and id(value.var) not in others
                if (type(steps) is int and steps <= MAX_PASSES)
                or value.footprint > enclosure.bounds.kept
                or value.dtype == bool
                or _is_broadcast(value)
            ]
    if not any(spared.values()):
        return jaxpr
    repeated = enclosure.remakers(scope, [(x, op) for op, xs in spared.items() for x in xs])
    changed = {}
    for op, values in spared.items():
        if values := [value for value in values if value in repeated]:
            ports = changed[op] = enclosure.ports(op)
            recipe = recipe_for(values, repeated)
            role = None if op.primitive in ONCE else "constant"
            given = [Port(value.var, [value.var], role) for value in recipe.inputs]
            count = len(ports.eqns)
            compute_inside(ports, [x.var for x in values], [recipe] * count, [given] * count)
    return with_ports(scope, changed)


def _is_broadcast(value: Value) -> bool:
    return value.made_by is lax.broadcast_in_dim_p
