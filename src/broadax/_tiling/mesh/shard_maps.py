"""Running the nests of a schedule on a mesh, each in a `shard_map`.

XLA brings the operands into place, before the loops.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import dropwhile, groupby
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ..._jaxpr.graph import Op, Value
from ..emit.nests import run_nest
from ..ir.jobs import Axes, Dim, Tensor, extent, mesh_axes_of
from ..report.decisions import Decision
from ..schedule.search import Schedule
from .drafts import UNLEARNT, Drafted
from .groups import Sharded, groups_of
from .shardings import Shardings, from_types
from .whole import Whole


class OnMesh:
    """Emits a schedule on a mesh. `OnOneDevice` has the same attributes."""

    def __init__(self, schedule: Schedule, drafted: Drafted) -> None:
        self._schedule = schedule
        self._sharded: dict[Any, tuple[Sharded, Shardings]] = {}
        """By the steps of each nest that runs in tiles."""
        self.decisions: list[Decision] = []
        for tiler, chosen in schedule.tilings.items():
            shardings = from_types(tiler.region.largest) or drafted.shardings
            for group in groups_of(tiler, chosen):
                if not shardings:
                    self.decisions.append(group.left_alone(UNLEARNT))
                    continue
                decision, nests = group.sharded(shardings)
                self.decisions.append(decision)
                self._sharded |= {chosen.nests[x].steps: (y, shardings) for x, y in nests.items()}
        self.decisions += (x for x in schedule.decisions if x.cause)
        self.has_tiles = bool(self._sharded)

    def lower(self, context: mlir.LoweringRuleContext, *operands: Any) -> Sequence[Any]:
        scope = self._schedule.scope
        shardings = next(iter(self._sharded.values()))[1]
        known = dict(zip(scope.inputs, operands, strict=True))
        whole = Whole(context, known, shardings)
        for is_plain, alike in groupby(self._schedule.steps, lambda step: isinstance(step, Op)):
            steps: list[Any] = list(alike)
            if is_plain:
                whole.lower(steps)
            for nest in () if is_plain else steps:
                if nest.steps in self._sharded:
                    whole.known.update(self._lowered(*self._sharded[nest.steps], whole))
                else:
                    whole.arrays([x.value for job in nest.sinks for x in job.results])
        return whole.arrays(scope.outputs)

    def _lowered(
        self, sharded: Sharded, shardings: Shardings, whole: Whole
    ) -> Iterable[tuple[Value, Any]]:
        """The results of its sinks. The axes are made automatic, so any sharding may come in."""
        nest, operands, results = sharded
        names = {*shardings.mesh.explicit_axes, *shardings.mesh.auto_axes}
        mesh = shardings.mesh.update_axis_types(dict.fromkeys(names, AxisType.Auto))
        specs = {"in_specs": tuple(map(_spec, operands)), "out_specs": list(map(_spec, results))}

        @partial(jax.shard_map, mesh=mesh, axis_names=names, check_vma=False, **specs)
        def on_each_device(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(operands, arrays, strict=True))
            made = run_nest(nest, self._schedule.target, given.__getitem__, on_mesh=True)
            return [made[x].reshape([extent(axis, {}) for axis in _axes_of(x)]) for x in results]

        def fn(*arrays: jax.Array) -> list[jax.Array]:
            made = on_each_device(*map(_padded, operands, arrays))
            return list(map(_unpadded, results, made))

        values, sharding = [x.value for x in operands], NamedSharding(mesh, PartitionSpec())
        arrays = whole.arrays(values)
        avals = [jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding) for x in values]
        with jax.sharding.use_abstract_mesh(mesh):
            made = mlir.lower_fun(fn)(whole.context.replace(avals_in=avals), *arrays)
        pairs = zip((x.value for x in results), made, strict=True)
        return [(x, shardings.constrained(whole.context, x, array)) for x, array in pairs]


def _axes_of(shard: Tensor) -> Axes:
    """As it crosses the `shard_map`. An axis is taken apart unless a shard is one stretch of it."""

    def is_stretch(axis: tuple[Dim, ...]) -> bool:
        rest = list(dropwhile(lambda dim: dim.size == 1, axis))[1:]
        return not (mesh_axes_of(rest) or any(dim.padding for dim in axis))

    return tuple(x for axis in shard.axes for x in ([axis] if is_stretch(axis) else zip(axis)))


def _spec(shard: Tensor) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes_of(axis) or None for axis in _axes_of(shard)))


def _full_shape(shard: Tensor) -> list[int]:
    return [prod(dim.full_size for dim in axis) for axis in _axes_of(shard)]


def _padded(shard: Tensor, x: jax.Array) -> jax.Array:
    """With as many elements for each device. That is how XLA holds it anyway."""
    edges = [(0, sum(dim.padding for dim in axis), 0) for axis in _axes_of(shard)]
    x = x.reshape(_full_shape(shard))
    return lax.pad(x, jnp.zeros((), x.dtype), edges) if any(map(any, edges)) else x


def _unpadded(shard: Tensor, x: jax.Array) -> jax.Array:
    return x[tuple(map(slice, _full_shape(shard)))].reshape(shard.value.shape)
