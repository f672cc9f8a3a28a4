"""Running a program with a gauge attached, and bringing its readings out of all control flow.

A *gauge* looks at chosen operations as the program runs: `measure` has one that compares each
16-bit sum with the float32 sum of the same terms. What it finds is a *reading*, an array of
logarithms of sums, which holds any magnitude in float32. The readings of one operation, over the
steps of a loop and over devices, are added up with `logaddexp`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from .._compat import open_jaxpr
from .._integers.arguments import Shape
from .equations import assembled
from .graph import Op, Program, Scope, Value, flood
from .parameters import Eqn
from .primitives import primitive, run_p

Readings = dict[int, jax.Array]
"""By the number of the operation."""


class Cell(NamedTuple):
    """What a value holds while the program runs."""

    array: Any
    shadows: dict[int, Any]
    """The gauge's own arrays, such as a float32 total. Control flow passes them on too."""


class Gauge(Protocol):
    shapes: Mapping[Op, Shape]
    """The operations that it reads, with the shapes of their readings."""
    follows: set[Op]
    """Other operations that it must see. Control flow that holds neither kind is run whole."""

    def adopt(self, value: Value, cell: Cell) -> Cell:
        """`cell` with just the shadows that `value` has, as control flow passes it on."""

    def follow(self, op: Op, operands: list[Cell], results: list[Any]) -> list[Cell]:
        """The cells of `results`, which `op` has made."""

    def read(self, op: Op, operands: list[Cell], results: list[Cell]) -> jax.Array:
        """The reading of one run of `op`."""


def bind(eqn: Eqn, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def is_reachable(op: Op) -> bool:
    """Whether a replay knows how to enter all that is around `op`."""
    while op.owner is not None:
        op = op.owner
        if not any(scope.body.takes or scope.body.gives for scope in op.bodies):
            return False
    return True


def replay(program: Program, gauge: Gauge, *arrays: Any) -> Readings:
    """What `gauge` reads as `program` runs on `arrays`. What never ran reads `-inf`."""
    player = _Player(gauge)
    _, readings = player.scope(program.top, [Cell(x, {}) for x in arrays])
    return readings


def _on_this_mesh(reading: jax.Array) -> jax.Array:
    """One type for all readings in a scope: replicated, or in a `shard_map` one for each device."""
    mesh, aval = jax.sharding.get_abstract_mesh(), jax.typeof(reading)
    if not mesh.empty and not aval.sharding.mesh.empty and aval.sharding.mesh != mesh:
        reading = jax.reshard(reading, PartitionSpec())
    same = tuple(name for name in mesh.manual_axes if name not in aval.mat.varying)
    return lax.pcast(reading, same, to="varying") if same else reading


def _added(old: Readings, new: Readings) -> Readings:
    return old | {key: jnp.logaddexp(old[key], _on_this_mesh(x)) for key, x in new.items()}


Outcome = tuple[list[Cell], Readings]


class _Player:
    def __init__(self, gauge: Gauge) -> None:
        self.gauge = gauge
        self.inside: defaultdict[Op, list[Op]] = defaultdict(list)
        """For control flow, the operations that are read inside it."""
        for op in filter(is_reachable, gauge.shapes):
            for owner in _with_owners([op]) - {op}:
                self.inside[owner].append(op)
        self.entered = _with_owners(list(filter(is_reachable, (*gauge.shapes, *gauge.follows))))
        self.rules: dict[Any, Callable[[Op, list[Cell]], Outcome]] = {
            lax.scan_p: self.scan,
            lax.while_p: self.while_loop,
            lax.cond_p: self.cond,
            primitive("shard_map"): self.shard_map,
            primitive("jit"): self.jit,
            primitive("remat2"): self.checkpoint,
            run_p: self.fast,
        }

    def scope(self, scope: Scope, inputs: Sequence[Cell]) -> Outcome:
        constants = (Cell(x, {}) for x in getattr(scope.body.jaxpr, "consts", ()))
        cells = dict(zip(scope.constants, constants, strict=True))
        cells.update(zip(scope.inputs, self.adopted(scope.inputs, inputs), strict=True))

        def cells_of(values: list[Value]) -> list[Cell]:
            return [Cell(v.var.val, {}) if v.is_literal else cells[v] for v in values]

        readings: Readings = {}
        for op in scope.ops:
            eqn, operands = op.eqn, cells_of(op.operands)
            with eqn.ctx.manager:
                if op.bodies and op in self.entered:
                    results, inner = self.rules.get(op.primitive, self.call)(op, operands)
                    results = self.adopted(op.results, results)
                    readings |= inner
                else:
                    arrays = bind(eqn, [cell.array for cell in operands], eqn.params)
                    results = self.gauge.follow(op, operands, arrays)
                if op in self.gauge.shapes:
                    readings[op.number] = self.gauge.read(op, operands, results)
            cells.update(zip(op.results, results, strict=True))
        return cells_of(scope.outputs), readings

    def adopted(self, values: Sequence[Value], cells: Sequence[Cell]) -> list[Cell]:
        return [self.gauge.adopt(*pair) for pair in zip(values, cells, strict=True)]

    def blank(self, op: Op) -> Readings:
        return {
            inner.number: _on_this_mesh(jnp.full(self.gauge.shapes[inner], -jnp.inf, jnp.float32))
            for inner in self.inside[op]
        }

    def body(self, op: Op, scope: Scope, operands: Sequence[Cell]) -> Outcome:
        """Runs a body whose outputs are the results of `op`."""
        outputs, readings = self.scope(scope, [operands[i] for i in scope.body.takes])
        return self.adopted(op.results, outputs), readings

    def call(self, op: Op, operands: Sequence[Cell]) -> Outcome:
        """No derivative is taken of a replay, so a custom rule is only its forward function."""
        scope = next(s for s in op.bodies if len(s.body.gives) == len(op.results))
        results, readings = self.body(op, scope, operands)
        return results, (readings if len(op.bodies) == 1 else _added(self.blank(op), readings))

    def jit(self, op: Op, operands: list[Cell]) -> Outcome:
        taken, given = (
            [s if isinstance(s, jax.sharding.Sharding) else None for s in op.eqn.params[key]]
            for key in ("in_shardings", "out_shardings")
        )
        if not any((*taken, *given)):
            return self.call(op, operands)
        placed = jax.jit(partial(self.call, op), in_shardings=(taken,), out_shardings=(given, None))
        return placed(operands)

    def checkpoint(self, op: Op, operands: list[Cell]) -> Outcome:
        """Without the barrier, XLA would store the forward pass instead of repeating it."""
        if op.eqn.params["differentiated"]:
            arrays = {i: operands[i] for i, value in enumerate(op.operands) if not value.is_ref}
            operands = list((dict(enumerate(operands)) | lax.optimization_barrier(arrays)).values())
        return self.call(op, operands)

    def fast(self, op: Op, operands: list[Cell]) -> Outcome:
        """The body stays inside its primitive, which keeps its large values out of memory."""
        closed, outcome = jax.make_jaxpr(partial(self.call, op), return_shape=True)(operands)
        traced = open_jaxpr(closed)
        jaxpr = assembled([*traced.constvars, *traced.invars], traced.eqns, traced.outvars)
        arrays = [*closed.consts, *jax.tree.leaves(operands)]
        results = bind(op.eqn, arrays, op.eqn.params | {"jaxpr": jaxpr})
        return jax.tree.unflatten(jax.tree.structure(outcome), results)

    def cond(self, op: Op, operands: list[Cell]) -> Outcome:
        def branch(scope: Scope) -> Outcome:
            results, readings = self.body(op, scope, operands)
            return results, _added(self.blank(op), readings)

        return lax.switch(operands[0].array, [partial(branch, scope) for scope in op.bodies])

    def scan(self, op: Op, operands: list[Cell]) -> Outcome:
        (scope,), carried, params = op.bodies, op.wiring.carried, op.eqn.params
        carries = scope.inputs[carried.start : carried.stop]

        def step(state: Outcome, xs: list[Cell]) -> tuple[Outcome, list[Cell]]:
            outputs, readings = self.scope(scope, [*operands[: carried.start], *state[0], *xs])
            carry = self.adopted(carries, outputs[: len(carried)])
            return (carry, _added(state[1], readings)), outputs[len(carried) :]

        first = self.adopted(carries, operands[carried.start : carried.stop]), self.blank(op)
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        (last, readings), ys = lax.scan(step, first, operands[carried.stop :], **options)
        return [*last, *ys], readings

    def while_loop(self, op: Op, operands: list[Cell]) -> Outcome:
        """The test runs at the end of each step, so that its readings are carried too."""
        (test, body), start = op.bodies, op.wiring.carried.start
        carries = body.inputs[len(body.inputs) - len(op.results) :]

        def run(scope: Scope, carry: list[Cell], readings: Readings) -> Outcome:
            given = [*operands[:start], *carry]
            outputs, new = self.scope(scope, [given[i] for i in scope.body.takes])
            return outputs, _added(readings, new)

        def tested(carry: list[Cell], readings: Readings) -> Any:
            (going,), readings = run(test, carry, readings)
            return going.array, carry, readings

        def step(state: Any) -> Any:
            going, old, readings = state
            outputs, readings = run(body, old, readings)
            new = self.adopted(carries, outputs)
            # Under `vmap` there is a test for each element, and those that have ended stand still.
            return tested(jax.tree.map(partial(_where_going, going), new, old), readings)

        first = tested(self.adopted(carries, operands[start:]), self.blank(op))
        return lax.while_loop(lambda state: jnp.any(state[0]), step, first)[1:]

    def shard_map(self, op: Op, operands: list[Cell]) -> Outcome:
        params = op.eqn.params
        mesh, axes = params["mesh"], params["newly_manual_axes"]

        def on_each_device(*cells: Cell) -> Outcome:
            results, readings = self.call(op, cells)
            return results, {key: _on_this_mesh(x)[None] for key, x in readings.items()}

        stacked = PartitionSpec(tuple(name for name in mesh.axis_names if name in axes))
        results, readings = jax.shard_map(
            on_each_device,
            mesh=mesh,
            in_specs=tuple(params["in_specs"]),
            out_specs=(list(params["out_specs"]), stacked),
            axis_names=axes,
            check_vma=params["check_vma"],
        )(*operands)
        return results, {key: jax.nn.logsumexp(x, 0) for key, x in readings.items()}


def _with_owners(ops: list[Op]) -> set[Op]:
    return flood(ops, lambda op: [op.owner] if op.owner else [])


def _where_going(going: Any, new: jax.Array, old: jax.Array) -> jax.Array:
    rank = jnp.ndim(going)
    return jnp.where(lax.expand_dims(going, range(rank, new.ndim)), new, old) if rank else new
