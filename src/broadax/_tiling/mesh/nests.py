"""Running the nests of a schedule on a mesh.

Where the types say how a family is sharded, its nests run in a `shard_map`. Elsewhere the
partitioner is asked. The operands are brought into place by XLA, before the loops.
"""

import contextvars
import uuid
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ..._arrays.sharding import explicit_sharding, mesh_axes, partitions
from ..._jaxpr.fingerprints import fingerprint
from ..._jaxpr.graph import Scope, Value
from .. import log
from ..bounds import Bounds
from ..decisions import Decision
from ..dims import Dim, MeshAxes
from ..emit.blocks import Style
from ..emit.tiles import run_nest
from ..glance import glance_at
from ..jobs import Tensor
from ..passes import Pass
from ..planner import Nest, Schedule
from ..terms import Terms
from .families import Family, MeshSizes, Sharded, Spec, families_of, operands_of, results_of
from .partitioner import PLATFORMS, ForEachDevice, Question, ask, partition_spec

EXPORTED = "is on an automatic mesh, whose shardings an export cannot wait for; use explicit axes"
UNTOLD = "is on an automatic mesh, whose shardings this compiler does not tell; use explicit axes"

Whole = Callable[[Sequence[Value]], Sequence[Any]]
"""Gives the arrays of some values, and computes those that are missing as stock JAX does."""

inserted_p = core.Primitive("broadax_inserted")
"""Has the results of `rule`, which writes MLIR. It is only traced while a run is lowered."""
inserted_p.multiple_results = True
inserted_p.def_abstract_eval(lambda *_, rule, avals: avals)
mlir.register_lowering(inserted_p, lambda *args, rule, avals: rule(*args), cacheable=False)


def _with_axes_for_dims(array: Any, x: Tensor) -> Any:
    return _reshaped(array, [dim.size for dim in x.dims])


def _reshaped(array: Any, shape: Sequence[int]) -> Any:
    new = ir.RankedTensorType.get(list(shape), array.type.element_type)
    return array if new == array.type else stablehlo.reshape(new, array)


def _typed_mesh(x: Tensor) -> Any:
    """The mesh of `x`, if its type says all about its sharding."""
    mesh = x.value.var.aval.sharding.mesh
    is_typed = mesh.explicit_axes and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
    return mesh if is_typed else None


def _typed_spec(x: Tensor) -> Spec | None:
    """The mesh axes of each axis go to its factors, as far as they divide them."""
    aval, spec = x.value.var.aval, dict[Dim, MeshAxes]()
    for axis, part in zip(x.axes, partitions(aval.sharding, aval.ndim), strict=True):
        names = [name for name in mesh_axes(part) if aval.sharding.mesh.shape[name] > 1]
        for dim in axis:
            left, spec[dim] = dim.size, ()
            while names and left > 1:
                if left % (size := aval.sharding.mesh.shape[names[0]]):
                    return None
                left, spec[dim] = left // size, (*spec[dim], names.pop(0))
    return tuple(spec[dim] for dim in x.dims)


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
    ) -> None:
        self._jaxpr, self._schedule, self._terms = scope.body.held, schedule, terms
        self._families: dict[Pass, Family] = {}
        self._passes: dict[Any, Pass] = {}
        for tiler, chosen in schedule.tilings.values():
            self._families |= families_of(tiler, chosen, bounds)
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
        module, witnesses = context.module_context, family.witnesses[each]
        if mesh := _typed_mesh(witnesses[0]):
            tensors = *witnesses, *operands_of(each), *results_of(each)
            return family.sharded(each, {x: _typed_spec(x) for x in tensors}, mesh.shape)
        if module.lowering_parameters.for_export:
            return family.left_alone(EXPORTED), None
        if not PLATFORMS.issuperset(context.platforms or module.platforms):
            return family.left_alone(UNTOLD), None
        return None

    def run(self, nest: Nest, style: Style, whole: Whole) -> dict[Value, Any]:
        """The results of its sinks."""
        each = self._passes[nest.steps]
        witnesses = self._families[each].witnesses[each]
        operands, results = operands_of(each), results_of(each)
        values = [x.value for x in results]
        if each not in self._decided:
            read, rule = [*witnesses, *operands, *results], partial(self._ask, each, style)
        elif sharded := self._decided[each]:
            program = self._program(each, sharded, style)
            read, rule = operands, partial(_shard_mapped, program, _typed_mesh(witnesses[0]))
        else:
            return dict(zip(values, whole(values), strict=True))

        def reshaping(context: mlir.LoweringRuleContext, *arrays: Any) -> list[Any]:
            made = rule(context, list(map(_with_axes_for_dims, arrays, read)))
            return [_reshaped(array, x.shape) for array, x in zip(made, values, strict=True)]

        avals = tuple(x.var.aval for x in values)
        arrays = inserted_p.bind(*whole([x.value for x in read]), rule=reshaping, avals=avals)
        return dict(zip(values, map(_placed_as_typed, arrays), strict=True))

    def _program(self, each: Pass, sharded: Sharded, style: Style) -> ForEachDevice:
        operands, results = operands_of(each), results_of(each)
        schedule = self._schedule._replace(isolated=sharded.isolated)

        def fn(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(map(sharded.shards.get, operands), arrays, strict=True))
            made = run_nest(sharded.nest, schedule, style._replace(on_mesh=True), given.__getitem__)
            return [made[sharded.shards[x]] for x in results]

        return ForEachDevice(fn, *(list(map(sharded.spec, xs)) for xs in (operands, results)))

    @cached_property
    def _names(self) -> tuple[str, Hashable]:
        """For `Question`. A plan must hear each answer, and so must not be found in a cache."""
        if log.is_recording():
            return str(uuid.uuid4()), None
        outline = [
            (eqn.primitive.name, *(x.aval.shape for x in eqn.outvars)) for eqn in self._jaxpr.eqns
        ]
        return repr((self._terms, outline)), fingerprint(self._jaxpr)

    def _ask(
        self, each: Pass, style: Style, context: mlir.LoweringRuleContext, arrays: Sequence[Any]
    ) -> Sequence[Any]:
        family, results, here = self._families[each], results_of(each), contextvars.copy_context()
        witnesses = family.witnesses[each]

        def answer(specs: Sequence[Spec | None], sizes: MeshSizes) -> ForEachDevice | None:
            given = dict(zip((*witnesses, *operands_of(each), *results), specs, strict=True))
            decision, sharded = family.sharded(each, given, sizes)
            if each is family.passes[0]:
                here.copy().run(log.tell, [decision], self._terms)
            return sharded and self._program(each, sharded, style)

        (name, identity), number = self._names, list(self._families).index(each)
        question = Question(answer, f"{name} {number}", identity, glance_at(self._jaxpr).is_wide)
        return ask(context, question, arrays[: -len(results)], arrays[-len(results) :])


def _placed_as_typed(x: jax.Array) -> jax.Array:
    if not (sharding := explicit_sharding(jax.typeof(x))):
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.reshard(x, sharding)


def _shard_mapped(
    program: ForEachDevice, mesh: Any, context: mlir.LoweringRuleContext, arrays: Sequence[Any]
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
    given: Any = context.avals_in
    avals = [
        jax.core.ShapedArray(tuple(array.type.shape), aval.dtype, sharding=sharding)
        for array, aval in zip(arrays, given, strict=True)
    ]
    inner = context.replace(avals_in=avals)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(fn)(inner, *arrays)
