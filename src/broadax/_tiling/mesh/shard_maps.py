"""Running the nests of a schedule on a mesh.

Where the types say how a group is sharded, its nests run in a `shard_map`. Elsewhere the
partitioner is asked. The operands are brought into place by XLA, before the loops.
"""

import uuid
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ..._arrays.sharding import explicit_sharding, mesh_axes, partitions
from ..._jaxpr.fingerprints import fingerprint
from ..._jaxpr.graph import Op, Value
from ..._jaxpr.locations import as_if_from_here
from ..analysis.precheck import precheck
from ..emit.device import Run
from ..emit.nests import run_nest
from ..ir.jobs import Tensor, extent
from ..ir.loops import Pass
from ..ir.shards import MeshSizes
from ..report import log
from ..report.decisions import Decision
from ..schedule.search import Schedule
from .groups import Group, Sharded, Spec, groups_of, operands_of, results_of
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
    """Emits a schedule on a mesh.

    Attributes:
        decisions: Those that are made by now. The partitioner's are logged when it asks.
        has_tiles: Whether any nest may yet run in tiles.
    """

    def __init__(self, run: Run, schedule: Schedule) -> None:
        self._scope, self._schedule, self._options = schedule.scope, schedule, run.setting.options
        self._groups: dict[Pass, Group] = {}
        self._passes: dict[Any, Pass] = {}
        for tiler, chosen in schedule.tilings.items():
            self._groups |= groups_of(tiler, chosen, bool(_typed_mesh(tiler.region.largest)))
            self._passes |= {nest.steps: each for each, nest in chosen.nests.items()}
        self._decided: dict[Pass, Sharded | None] = {}
        self.decisions: list[Decision] = []
        for each, group in self._groups.items():
            if decided := self._decide(run.context, group, each):
                self.decisions += decided[:1] if each is group.passes[0] else ()
                self._decided[each] = decided[1]
        self.decisions += (x for x in schedule.decisions if x.cause)
        self.has_tiles = any(self._decided.get(each, True) for each in self._groups)

    def _decide(
        self, context: mlir.LoweringRuleContext, group: Group, each: Pass
    ) -> tuple[Decision, Sharded | None] | None:
        module = context.module_context
        if mesh := _typed_mesh(each.sinks[0].region.largest):
            specs = {x: _typed_spec(x.value) for x in group.arrays(each)}
            return group.sharded(each, specs, mesh.shape)
        if module.lowering_parameters.for_export:
            return group.left_alone(EXPORTED), None
        if not PLATFORMS.issuperset(context.platforms or module.platforms):
            return group.left_alone(UNTOLD), None
        return None

    def lower(self, context: mlir.LoweringRuleContext, *operands: Any) -> Sequence[Any]:
        whole = Whole(context, dict(zip(self._scope.inputs, operands, strict=True)))
        for is_plain, alike in groupby(self._schedule.steps, lambda step: isinstance(step, Op)):
            steps: list[Any] = list(alike)
            if is_plain:
                whole.lower(steps)
            for nest in () if is_plain else steps:
                whole.known.update(self._lowered(self._passes[nest.steps], whole))
        return whole.arrays(self._scope.outputs)

    def _lowered(self, each: Pass, whole: Whole) -> Iterable[tuple[Value, Any]]:
        """The results of its sinks."""
        tensors = self._groups[each].shown(each), operands_of(each), results_of(each)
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

        def fn(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(map(sharded.shards.get, operands), arrays, strict=True))
            made = run_nest(sharded.nest, self._schedule.target, given.__getitem__, on_mesh=True)
            return [made[x].reshape(_shape_of(x)) for x in map(sharded.shards.__getitem__, results)]

        return ForEachDevice(fn, *(list(map(sharded.spec, xs)) for xs in (operands, results)))

    @cached_property
    def _names(self) -> tuple[str, Hashable]:
        """A `Question`'s name and identity. For `plan` they are new, so that no cache answers."""
        if log.is_recording():
            return str(uuid.uuid4()), None
        values = [*self._scope.inputs, *(x for op in self._scope.ops for x in op.results)]
        places = {x: place for place, x in enumerate(values)}
        calls = [[places[x.value] for x in g.arrays(each)] for each, g in self._groups.items()]
        outline = self._options, [x.shape for x in values], calls
        return repr(outline), fingerprint(self._scope.body.jaxpr)

    def _question(self, each: Pass) -> Question:
        group = self._groups[each]

        @as_if_from_here
        def answer(specs: Sequence[Spec | None], sizes: MeshSizes) -> ForEachDevice | None:
            given = dict(zip(group.arrays(each), specs, strict=True))
            decision, sharded = group.sharded(each, given, sizes)
            if each is group.passes[0]:
                log.tell([decision], self._options)
            return sharded and self._program(each, sharded)

        (name, identity), number = self._names, list(self._groups).index(each)
        is_wide = precheck(self._scope.body.jaxpr).is_wide
        return Question(answer, f"{name} {number}", identity, is_wide)


def _shape_of(shard: Tensor) -> list[int]:
    return [extent(axis, {}) for axis in shard.axes]


def _placed(context: mlir.LoweringRuleContext, value: Value, array: Any) -> Any:
    """`array`, with the sharding that the type of `value` has."""
    if not (sharding := explicit_sharding(value.var.aval)):
        return array
    rule = mlir.lower_fun(lambda x: [jax.reshard(x, sharding)])
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return rule(context.replace(avals_in=[value.var.aval]), array)[0]


def _shard_mapped(
    program: ForEachDevice, mesh: Any, operands: Sequence[Value], whole: Whole
) -> Sequence[Any]:
    """Lowers `program` in a `shard_map`. Its axes are automatic, so it takes any sharding."""
    names = {*mesh.explicit_axes, *mesh.auto_axes}
    mesh = mesh.update_axis_types(dict.fromkeys(names, AxisType.Auto))
    ins, outs = (list(map(partition_spec, specs)) for specs in program[1:])
    manual = partial(jax.shard_map, mesh=mesh, axis_names=names, check_vma=False)
    fn = manual(program.fn, in_specs=tuple(ins), out_specs=outs)
    sharding = NamedSharding(mesh, PartitionSpec())
    avals = [jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding) for x in operands]
    arrays = whole.arrays(operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(fn)(whole.context.replace(avals_in=avals), *arrays)
