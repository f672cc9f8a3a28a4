"""How the arrays of a run are split over a mesh, and holding an array to that."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from ..._arrays.sharding import explicit_sharding, mesh_axes, partitions
from ..._jaxpr.graph import Value
from ..ir.jobs import MeshAxes

Spec: TypeAlias = tuple[MeshAxes, ...]
"""For each axis of an array, the mesh axes that it is split over."""


class Shardings(NamedTuple):
    """Those that the program has without tiles."""

    mesh: AbstractMesh
    spec_of: Callable[[Value], Spec | None]
    """`None` stands for a sharding that no `Spec` on this mesh describes."""
    constrained: Callable[..., Any]
    """From a context, a value and MLIR's value for it, to MLIR's value with its sharding.

    With `evenly`, an axis that the devices do not divide is not split."""

    def shards(self, x: Value) -> int:
        """Into how many shards it is split."""
        return prod(self.mesh.shape[name] for names in self.spec_of(x) or () for name in names)


def from_types(x: Value) -> Shardings | None:
    """On the mesh of `x`, if its types say all about shardings."""
    mesh = x.var.aval.sharding.mesh
    is_typed = mesh.explicit_axes and all(mesh.shape[name] == 1 for name in mesh.auto_axes)
    return Shardings(mesh, _typed_spec, _as_typed) if is_typed else None


def _typed_spec(x: Value) -> Spec:
    sharding = x.var.aval.sharding
    parts = map(mesh_axes, partitions(sharding, len(x.shape)))
    return tuple(tuple(name for name in part if sharding.mesh.shape[name] > 1) for part in parts)


def _as_typed(context: mlir.LoweringRuleContext, value: Value, array: Any, **_: bool) -> Any:
    if not (sharding := explicit_sharding(value.var.aval)):
        return array
    rule = mlir.lower_fun(lambda x: [jax.reshard(x, sharding)])
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return rule(context.replace(avals_in=[value.var.aval]), array)[0]


class Part(NamedTuple):
    """A mesh axis, or a factor of one, which Shardy may use where a reshape takes an axis apart.

    It is what divides the axis into `end` pieces, once it has been divided into `start`.
    """

    name: str
    start: int
    end: int


class Placement(NamedTuple):
    """A sharding as Shardy states it."""

    mesh: tuple[tuple[str, int], ...]
    parts: tuple[tuple[Part, ...], ...]

    @property
    def has_factors(self) -> bool:
        return any(x.end // x.start < dict(self.mesh)[x.name] for axis in self.parts for x in axis)

    def attribute(self) -> Any:
        def reference(part: Part) -> Any:
            size = part.end // part.start
            is_whole = size == dict(self.mesh)[part.name]
            factor = None if is_whole else sdy.SubAxisInfoAttr.get(part.start, size)
            return sdy.AxisRefAttr.get(part.name, factor)

        mesh = sdy.MeshAttr.get([sdy.MeshAxisAttr.get(*axis) for axis in self.mesh])
        axes = [sdy.DimensionShardingAttr.get(list(map(reference, x)), True) for x in self.parts]
        return sdy.TensorShardingAttr.get(mesh, axes)


def from_placements(
    context: mlir.LoweringRuleContext, placements: Mapping[Any, Placement | None]
) -> Shardings:
    """From those of the variables, or `None` if replicated. The mesh is the largest array's."""
    devices: Any = context.module_context.axis_context
    split = {var: x for var, x in placements.items() if x and any(x.parts)}
    if isinstance(devices, mlir.SPMDAxisContext):  # inside a `shard_map`, there is no other
        whole = tuple((str(name), n) for name, n in devices.mesh.shape.items())
    elif split:
        whole = split[max(split, key=lambda var: var.aval.size)].mesh
    else:
        whole = (("devices", devices.num_devices),)
    own = {var: x.parts for var, x in split.items() if x.mesh == whole}
    mesh, axes = _mesh_for(devices, whole, {z for x in own.values() for y in x for z in y})

    def spec_of(x: Value) -> Spec | None:
        parts = own.get(x.var) if x.shape else None
        if not parts:
            return ((),) * len(x.shape)
        if not all(part in axes for axis in parts for part in axis):
            return None
        return tuple(tuple(z for part in axis for z in axes[part]) for axis in parts)[
            : len(x.shape)
        ]

    def constrained(_: mlir.LoweringRuleContext, x: Value, array: Any, evenly: bool = False) -> Any:
        if not x.shape:
            return array
        shape = ir.RankedTensorType(array.type).shape
        on, parts = split.get(x.var, (whole, ((),) * len(shape)))
        if evenly:
            counts = (prod(part.end // part.start for part in axis) for axis in parts)
            parts = tuple(() if n % m else y for n, m, y in zip(shape, counts, parts, strict=True))
        return sdy.sharding_constraint(array, Placement(on, parts).attribute())

    return Shardings(mesh, spec_of, constrained)


def _mesh_for(
    devices: Any, whole: tuple[tuple[str, int], ...], used: set[Part]
) -> tuple[AbstractMesh, dict[Part, MeshAxes]]:
    """A mesh with an axis for each of the `used` parts, if there is one, and the axes of each."""
    if isinstance(devices, mlir.SPMDAxisContext):
        names, sizes = devices.mesh.axis_names, devices.mesh.axis_sizes
        kinds = (AxisType.Manual if x in devices.manual_axes else AxisType.Auto for x in names)
        axes = {Part(str(x), 1, n): (x,) * (n > 1) for x, n in zip(names, sizes, strict=True)}
        return AbstractMesh(sizes, names, tuple(kinds)), axes
    pieces: dict[str, Part] = {}
    for name, size in whole:
        cuts = sorted({1, size, *(n for x in used if x.name == name for n in (x.start, x.end))})
        if len(cuts) > 2 and not any(end % start for start, end in pairwise(cuts)):
            pieces |= {f"{name}:{end}": Part(name, start, end) for start, end in pairwise(cuts)}
        else:
            pieces[name] = Part(name, 1, size)
    axes = {}
    for x in used:
        inside = {
            name: y
            for name, y in pieces.items()
            if y.name == x.name and x.start <= y.start < y.end <= x.end
        }
        if inside or x.start == x.end:
            axes[x] = tuple(inside)
    sizes = tuple(x.end // x.start for x in pieces.values())
    return AbstractMesh(sizes, tuple(pieces), (AxisType.Auto,) * len(pieces)), axes
