"""Which values are computed again where they are needed, so that they are never passed on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
from jax import lax
from jax.extend import core

from ..._jaxpr.equations import assembled
from ..._jaxpr.expansions import expansion_of, is_function
from ..._jaxpr.graph import Node, Op, Scope, Value, flood, top_of
from ..._jaxpr.inlining import is_choice_for_kernels, is_plain_call
from ..._jaxpr.primitives import CUSTOM_CALLS, primitive, primitives, run_p
from ..._jaxpr.wiring import bodies_of
from ..analysis.crowding import uncrowded
from ..analysis.growth import Growth
from ..analysis.precheck import fits_a_run
from ..analysis.random_bits import is_counted
from ..analysis.regions import Region, needed_whole, regions_of
from ..analysis.rules import GROWTH, depth_of
from ..analysis.signatures import ELEMENTWISE, is_move, signature_of
from ..analysis.ties import companions_of, ties_of
from ..targets.target import Bounds

MAX_DEPTH = 256
"""A matmul that sums over more features is computed again only if it is too large to keep."""
_INDEX_STEPS = primitives("add broadcast_in_dim convert_element_type iota lt select_n")
_BACKWARD_RULE = primitive("custom_lin")


def _may_repeat(op: Op) -> bool:
    if is_function(op.eqn):
        return all(map(_may_repeat, top_of(expansion_of(op.eqn)).ops))
    is_call = is_plain_call(op.eqn) or is_choice_for_kernels(op.eqn)
    if is_call or op.primitive in (*CUSTOM_CALLS, run_p):
        return not op.eqn.effects and all(map(_may_repeat, top_of(bodies_of(op.eqn)[-1].jaxpr).ops))
    is_constant = not (op.operands or op.eqn.effects)
    is_known = signature_of(op) is not None or is_counted(op)
    return is_constant or is_known or op.primitive is _BACKWARD_RULE


def may_repeat(op: Op) -> bool:
    return fits_a_run(op.eqn) and _may_repeat(op)


def takes_arrays(op: Op) -> bool:
    return all(type(v.var.aval) is jax.core.ShapedArray for v in (*op.operands, *op.results))


def makers_of(values: Iterable[Value]) -> dict[Value, Op]:
    """For `values`, and for the other results of their makers."""
    ops = (value.maker for value in values)
    return {x: op for op in ops if isinstance(op, Op) for x in op.results}


class Companions(NamedTuple):
    """A run that has one of these meetings of a tie computes the `values` too."""

    ops: set[Op]
    values: set[Value]


class Rematerialised(NamedTuple):
    again: dict[Value, Op]
    """The virtual values, the views and what is as cheap, with their makers."""
    companions: list[Companions]

    def makers(self) -> dict[Value, Op]:
        """`again`, and the companions of all ties."""
        return self.again | makers_of(x for each in self.companions for x in each.values)


def rematerialised_in(
    scope: Scope,
    bounds: Bounds,
    spared: Collection[tuple[Value, Node]] = (),
    cut: Collection[Op] = (),
    fixed: Collection[int] = (),
    late: Collection[Op] = (),
    is_checkpointed: bool = False,
) -> Rematerialised:
    """The values to compute again. The readers in `spared` can do so too.

    The operations in `cut` can run on a tile too. The `late` ones are those of a derivative, which
    run after all others. `fixed` and `is_checkpointed` are as in `Options`.
    """
    known = {op for op in scope.ops if may_repeat(op)}.union(cut).__contains__
    whole = needed_whole(scope.ops, known, spared)
    bounds = uncrowded(bounds, scope.ops, known, whole, late)

    def is_stored(x: Value) -> bool:
        is_deep = depth_of(x.op) > MAX_DEPTH and x.footprint <= bounds.kept
        return (x in whole and not _is_beside(x)) or is_deep or x in dear

    constants = [x for i, x in enumerate(scope.inputs) if i in fixed]
    with_layers, dear = is_checkpointed or not bounds.are_defaults, set[Value]()
    grow = partial(Growth, scope.ops, known, bounds, is_stored, (), with_layers, constants)
    found = grow()
    if found.layers and bounds.are_defaults:
        needed = (x for x in regions_of(found, bounds.least) if _is_needed_again(x, late))
        dear.update(y for x in needed for y in found.layers & x.values)
        found = grow()
    regions = [x for x in regions_of(found, bounds.least) if not x.rival]
    ties = ties_of(scope.ops, {value for region in regions for value in region.values}, known)
    # The backward rule of a `custom_vjp` may compute the array again, whatever its size.
    wanted = {x.value for x in ties if any(op.primitive is _BACKWARD_RULE for op in x.meetings)}
    repeated = (x for x in regions if x.is_worth_repeating(bounds) or x.values & wanted)
    virtual = {value for region in repeated for value in region.values}
    companions = [
        Companions(tie.meetings, companions_of(tie, virtual, known))
        for tie in ties
        if tie.value in virtual
    ]

    def cheap(value: Value) -> list[Value]:
        """Passed on, `w.T` or `w / 8` would be a copy of `w`."""
        made = (x for x in value.made_from if x.maker and known(x.op))
        return [x for x in made if x in found.lazy or x in found.views or is_move(x.op)]

    def indices(value: Value) -> list[Value]:
        return [x for x in value.made_from if x.made_by in _INDEX_STEPS and known(x.op)]

    # The scatter of a gradient is cheaper where it can be seen that an index is an `arange`.
    gathers = (op for x in virtual for op in x.reader_ops if op.primitive is lax.gather_p)
    joined = (op.operands[1] for op in gathers if op.operands[1].made_by is lax.concatenate_p)
    again = flood(virtual, cheap)
    # A mask is known when planning only if its `arange`s and numbers are in the same run.
    counted = _counted(scope.ops if virtual else (), known)
    again |= flood(again, lambda x: counted.intersection(x.made_from))
    again |= found.views | flood((x for x in joined if known(x.op)), indices)
    makers = makers_of(again)
    return Rematerialised({x: op for x, op in makers.items() if not _is_beside(x)}, companions)


def _is_beside(x: Value) -> bool:
    """Whether it is a small result of an operation that has a large one, as a loop's last carry."""
    return any(GROWTH * x.size <= y.size for y in x.op.results) and not may_repeat(x.op)


def _is_needed_again(region: Region, late: Collection[Op]) -> bool:
    """Whether a checkpoint's backward pass needs what follows from it, and would run it twice."""
    ends = (x for op in region.sinks if op not in late for x in op.results)
    after = flood(ends, lambda x: (y for op in x.reader_ops if op not in late for y in op.results))
    return any(op in late for x in after for op in x.reader_ops)


def _counted(ops: Sequence[Op], known: Callable[[Op], bool]) -> set[Value]:
    """What follows elementwise from `arange`s and numbers alone."""
    found: set[Value] = set()
    for op in filter(known, ops):
        is_cheap = op.primitive in ELEMENTWISE or is_move(op)
        if is_cheap and all(x.is_literal or x in found for x in op.operands):
            found.update(op.results)
    return found


class Recipe(NamedTuple):
    inputs: list[Value]
    ops: list[Op]
    outputs: Sequence[Value]

    def jaxpr(self) -> core.Jaxpr:
        inputs, outputs = ([x.var for x in values] for values in (self.inputs, self.outputs))
        return assembled(inputs, [op.eqn for op in self.ops], outputs)


def makers_behind(ops: Iterable[Op], makers: Mapping[Value, Op]) -> list[Op]:
    """`ops`, and those of `makers` that they need, in program order."""
    found = flood(ops, lambda op: (makers[x] for x in op.operands if x in makers))
    return sorted(found, key=lambda op: op.number)


def recipe_for(outputs: Sequence[Value], inside: Mapping[Value, Op]) -> Recipe:
    """How `outputs` are computed from values that are not `inside`."""
    ops = makers_behind((inside[x] for x in outputs if x in inside), inside)
    read = (*(value for op in ops for value in op.operands), *outputs)
    inputs = dict.fromkeys(x for x in read if x not in inside and not x.is_literal)
    return Recipe(list(inputs), ops, outputs)
