"""Running the nests of a schedule on a mesh.

Where the types say how a family is sharded, its nests run in a `shard_map`. Elsewhere the
partitioner is asked. The operands are brought into place by XLA, before the loops.
"""

import uuid
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ..._arrays.sharding import explicit_sharding, mesh_axes, partitions
from ..._jaxpr.fingerprints import fingerprint
from ..._jaxpr.graph import Op, Scope, Value
from ..._jaxpr.locations import as_if_from_here
from .. import log
from ..bounds import Bounds
from ..decisions import Decision
from ..emit.styles import style_for
from ..emit.tiles import run_nest
from ..glance import glance_at
from ..jobs import Tensor, extent
from ..passes import Pass
from ..planner import Schedule
from ..splits import MeshSizes
from ..terms import Terms
from .families import Family, Sharded, Spec, families_of, operands_of, results_of
from .partitioner import PLATFORMS, ForEachDevice, Question, ask, partition_spec
from .whole import Whole

EXPORTED = "is on an automatic mesh, whose shardings an export cannot wait for; use explicit axes"
UNTOLD = "is on an automatic mesh, whose shardings this compiler does not tell; use explicit axes"


def _typed_mesh(x: Value) -> Any:
    """The mesh of `x`, if its type says all about its sharding."""
    mesh = x.var.aval.sharding.mesh
    is_typed = mesh.explicit_axes and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
    return mesh if is_typed else None


def _typed_spec(x: Value) -> Spec:
    sharding = x.var.aval.sharding
    parts = map(mesh_axes, partitions(sharding, len(x.shape)))
    return tuple(tuple(name for name in part if sharding.mesh.shape[name] > 1) for part in parts)


class OnMesh:
    """The nests of the `schedule` of `scope`, for the mesh of `context`.

    Attributes:
        decisions: Those that are made by now. The partitioner's are logged when it asks.
        may_tile: Whether any nest may yet run in tiles.
    """

    def __init__(
        self,
        context: mlir.LoweringRuleContext,
        scope: Scope,
        schedule: Schedule,
        bounds: Bounds,
        terms: Terms,
        on_cpu: bool,
    ) -> None:
        self._scope, self._schedule, self._terms, self._on_cpu = scope, schedule, terms, on_cpu
        self._families: dict[Pass, Family] = {}
        self._passes: dict[Any, Pass] = {}
        for region, (tiler, chosen) in schedule.tilings.items():
            self._families |= families_of(tiler, chosen, bounds, bool(_typed_mesh(region.largest)))
            self._passes |= {steps: each for each, steps in chosen.loops.items()}
        self._decided: dict[Pass, Sharded | None] = {}
        self.decisions: list[Decision] = []
        for each, family in self._families.items():
            if decided := self._decide(context, family, each):
                self.decisions += decided[:1] if each is family.passes[0] else ()
                self._decided[each] = decided[1]
        self.may_tile = any(self._decided.get(each, True) for each in self._families)

    def _decide(
        self, context: mlir.LoweringRuleContext, family: Family, each: Pass
    ) -> tuple[Decision, Sharded | None] | None:
        module = context.module_context
        if mesh := _typed_mesh(each.sinks[0].region.largest):
            specs = {x: _typed_spec(x.value) for x in family.arrays(each)}
            return family.sharded(each, specs, mesh.shape)
        if module.lowering_parameters.for_export:
            return family.left_alone(EXPORTED), None
        if not PLATFORMS.issuperset(context.platforms or module.platforms):
            return family.left_alone(UNTOLD), None
        return None

    def lower(self, context: mlir.LoweringRuleContext, *operands: Any) -> Sequence[Any]:
        whole = Whole(context, dict(zip(self._scope.inputs, operands, strict=True)))
        for is_plain, group in groupby(self._schedule.steps, lambda step: isinstance(step, Op)):
            steps: list[Any] = list(group)
            if is_plain:
                whole.lower(steps)
            for nest in () if is_plain else steps:
                whole.known.update(self._lowered(self._passes[nest.steps], whole))
        return whole.arrays(self._scope.outputs)

    def _lowered(self, each: Pass, whole: Whole) -> Iterable[tuple[Value, Any]]:
        """The results of its sinks."""
        tensors = self._families[each].shown(each), operands_of(each), results_of(each)
        shown, operands, results = ([x.value for x in xs] for xs in tensors)
        if each not in self._decided:
            arrays = whole.arrays([*shown, *operands]), whole.arrays(results)
            return zip(results, ask(whole.context, self._question(each), *arrays), strict=True)
        if not (sharded := self._decided[each]):
            return zip(results, whole.arrays(results), strict=True)
        program, mesh = self._program(each, sharded), _typed_mesh(each.sinks[0].region.largest)
        made = zip(results, _shard_mapped(program, mesh, operands, whole), strict=True)
        return [(x, _placed(whole.context, x, array)) for x, array in made]

    def _program(self, each: Pass, sharded: Sharded) -> ForEachDevice:
        operands, results = operands_of(each), results_of(each)
        schedule = self._schedule._replace(isolated=sharded.isolated)
        style = style_for(sharded.nest.region, self._on_cpu)._replace(on_mesh=True)

        def fn(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(map(sharded.shards.get, operands), arrays, strict=True))
            made = run_nest(sharded.nest, schedule, style, given.__getitem__)
            return [made[x].reshape(_shape_of(x)) for x in map(sharded.shards.__getitem__, results)]

        return ForEachDevice(fn, *(list(map(sharded.spec, xs)) for xs in (operands, results)))

    @cached_property
    def _names(self) -> tuple[str, Hashable]:
        """For `Question`. A plan must hear each answer, and so must not be found in a cache."""
        if log.is_recording():
            return str(uuid.uuid4()), None
        values = [*self._scope.inputs, *(x for op in self._scope.ops for x in op.results)]
        places = {x: place for place, x in enumerate(values)}
        calls = [
            [places[x.value] for x in family.arrays(each)]
            for each, family in self._families.items()
        ]
        outline = self._terms, [x.shape for x in values], calls
        return repr(outline), fingerprint(self._scope.body.jaxpr)

    def _question(self, each: Pass) -> Question:
        family = self._families[each]

        @as_if_from_here
        def answer(specs: Sequence[Spec | None], sizes: MeshSizes) -> ForEachDevice | None:
            given = dict(zip(family.arrays(each), specs, strict=True))
            decision, sharded = family.sharded(each, given, sizes)
            if each is family.passes[0]:
                log.tell([decision], self._terms)
            return sharded and self._program(each, sharded)

        (name, identity), number = self._names, list(self._families).index(each)
        is_wide = glance_at(self._scope.body.jaxpr).is_wide
        return Question(answer, f"{name} {number}", identity, is_wide)


def _shape_of(shard: Tensor) -> list[int]:
    return [extent(axis, {}) for axis in shard.axes]


def _placed(context: mlir.LoweringRuleContext, value: Value, array: Any) -> Any:
    """With the sharding that its type has."""
    if not (sharding := explicit_sharding(value.var.aval)):
        return array
    rule = mlir.lower_fun(lambda x: [jax.reshard(x, sharding)])
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return rule(context.replace(avals_in=[value.var.aval]), array)[0]


def _shard_mapped(
    program: ForEachDevice, mesh: Any, operands: Sequence[Value], whole: Whole
) -> Sequence[Any]:
    """With automatic axes, which take an operand however it is sharded."""
    names = {*mesh.explicit_axes, *mesh.auto_axes}
    mesh = mesh.update_axis_types(dict.fromkeys(names, AxisType.Auto))
    ins, outs = (list(map(partition_spec, specs)) for specs in program[1:])
    fn = jax.shard_map(
        program.fn,
        mesh=mesh,
        in_specs=tuple(ins),
        out_specs=outs,
        axis_names=names,
        check_vma=False,
    )
    sharding = NamedSharding(mesh, PartitionSpec())
    avals = [jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding) for x in operands]
    arrays = whole.arrays(operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(fn)(whole.context.replace(avals_in=avals), *arrays)
