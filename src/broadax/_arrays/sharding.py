"""Reading and building the shardings and varying axes that JAX keeps in an array's type."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """The sharding in a type, if its mesh has explicit axes."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def partitions(sharding: NamedSharding | None, rank: int) -> tuple[Any, ...]:
    """For each array axis, the mesh axes that it is split over, or `None`."""
    given = () if sharding is None else tuple(sharding.spec.partitions)
    return given + (None,) * (rank - len(given))


def mesh_axes(partition: Any) -> tuple[Any, ...]:
    return partition if isinstance(partition, tuple) else () if partition is None else (partition,)


def with_partitions(sharding: NamedSharding, parts: Sequence[Any]) -> NamedSharding:
    """`sharding` for another array: same mesh, same reduced and unreduced axes."""
    return sharding.update(spec=sharding.spec.update(partitions=tuple(parts)))


def insert_mapped_axis(sharding: NamedSharding | None, dim: int, axis: Any) -> NamedSharding | None:
    """`sharding` as it is outside `vmap`."""
    if sharding is None:
        return None
    parts = partitions(sharding, dim)
    return with_partitions(sharding, (*parts[:dim], axis.explicit_mesh_axis, *parts[dim:]))


def common_sharding(
    aval: Any,
    core_ndim: int,
    partners: Sequence[tuple[Any, int]],
    rank: int,
) -> NamedSharding | None:
    """The sharding for `aval` broadcast to `rank` batch axes: its own, filled in from partners.

    Left replicated, a stretched axis would make the gradient gather the whole cotangent.
    """

    def batch_partitions(other: Any, core: int) -> tuple[Any, ...]:
        batch = other.ndim - core
        return (None,) * (rank - batch) + partitions(other.sharding, other.ndim)[:batch]

    sharded = [(other, core) for other, core in partners if explicit_sharding(other)]
    if not sharded:
        return None
    own = partitions(aval.sharding, aval.ndim)
    parts = [*batch_partitions(aval, core_ndim), *own[aval.ndim - core_ndim :]]
    used = {name for part in own for name in mesh_axes(part)} | aval.sharding.spec.unreduced
    for other, core in sharded:
        for axis, part in enumerate(batch_partitions(other, core)):
            if parts[axis] is None and used.isdisjoint(mesh_axes(part)):
                parts[axis] = part
                used |= set(mesh_axes(part))
    spec = aval.sharding.spec
    return NamedSharding(
        sharded[0][0].sharding.mesh, spec.update(partitions=parts, reduced=spec.reduced - used)
    )


def placed_on_mesh(x: jax.Array, sharding: Any) -> jax.Array:
    """`x` replicated over the explicit mesh of `sharding`, if nothing else names the devices."""
    mesh = getattr(sharding, "mesh", None)
    if (
        isinstance(mesh, Mesh)
        and mesh.abstract_mesh.explicit_axes
        and jax.sharding.get_abstract_mesh().empty
        and jax.typeof(x).sharding.mesh.empty
    ):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    return x


def placed_like(x: jax.Array, *partners: Any) -> jax.Array:
    """`placed_on_mesh`, for the mesh that a concrete partner lives on."""
    for partner in partners:
        if not isinstance(partner, jax.core.Tracer):
            x = placed_on_mesh(x, getattr(partner, "sharding", None))
    return x


def laid_out_by_compiler(
    fn: Callable[[jax.Array], jax.Array], x: jax.Array, sharding: NamedSharding | None
) -> jax.Array:
    """`fn(x)` with the result's `sharding`, for steps that have no explicit sharding rule."""
    if sharding is None:
        return fn(x)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        axes = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(fn, axes=axes, out_sharding=sharding)(x)


def _in_mesh_order(names: frozenset[Any]) -> tuple[Any, ...]:
    return tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)


def vary_like(x: jax.Array, *partners: Any) -> jax.Array:
    """`x` marked as varying wherever a partner does, under `shard_map`.

    Done before a broadcast, this makes the gradient sum locally and all-reduce the small array.
    """
    own = jax.typeof(x).mat
    missing = frozenset().union(*(partner.mat.varying for partner in partners))
    names = _in_mesh_order(missing - own.varying - own.unreduced)
    return lax.pcast(x, names, to="varying")


def cotangent_across_devices(x: jax.Array, primal: Any) -> jax.Array:
    """`x` with the varying axes of a cotangent for `primal`, under `shard_map`."""
    have, want = jax.typeof(x).mat, primal.mat
    if replicated := (have.varying | have.unreduced) - want.varying - want.reduced:
        x = lax.psum(x, _in_mesh_order(replicated))
    x = lax.pcast(x, _in_mesh_order(want.reduced & have.varying), to="unreduced")
    x = lax.pcast(x, _in_mesh_order(want.unreduced - have.reduced), to="reduced")
    return vary_like(x, primal)


def completed(x: jax.Array) -> jax.Array:
    """`x` as a plain array. If its type is "unreduced", this adds up the devices' parts."""
    aval = jax.typeof(x)
    if aval.mat.unreduced:
        x = lax.psum(x, _in_mesh_order(aval.mat.unreduced))
    if aval.mat.reduced:
        x = lax.pcast(x, _in_mesh_order(aval.mat.reduced), to="varying")
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        x = jax.reshard(x, aval.sharding.update(spec=PartitionSpec(*aval.sharding.spec.partitions)))
    return x


def may_be_sharded(aval: Any) -> bool:
    """Whether its type has a mesh axis, of several devices, that no `shard_map` is over."""
    mesh = aval.sharding.mesh
    return any(n > 1 and name not in mesh.manual_axes for name, n in mesh.shape.items())


def device_count(context: mlir.LoweringRuleContext) -> int:
    """Over how many devices an array can be split here."""
    devices = context.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        return prod(n for name, n in devices.mesh.shape.items() if name not in devices.manual_axes)
    return getattr(devices, "num_devices", 1)


def is_whole(context: mlir.LoweringRuleContext, aval: Any) -> bool:
    """Whether no axis can be sharded. On an automatic mesh, only the lowering can tell."""
    if aval.sharding.mesh.explicit_axes or aval.mat.unreduced or aval.mat.reduced:
        return False
    devices = context.module_context.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        mesh = devices.mesh
        return all(n == 1 or name in devices.manual_axes for name, n in mesh.shape.items())
    return getattr(devices, "num_devices", None) == 1
