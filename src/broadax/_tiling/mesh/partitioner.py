"""Hearing how XLA shards arrays on an automatic mesh, and giving it a program for each device.

XLA chooses those shardings after the program is lowered. So the program keeps its operations on
whole arrays, which are sharded just as without `fast`, and beside them gets a custom call that
reads some of them. When the partitioner reaches that call, it asks us what each device is to run.
One result of our answer is a constant, which selects either our results or those of the whole
arrays. XLA then drops the others, with all that computes them.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from ..._arrays.wide import wide_if
from ..._internals import (
    hlo_sharding,
    hlo_tuple_sharding,
    module_for_each_device,
    register_partitioner,
)
from ..ir.shards import MeshSizes
from .groups import Spec

PLATFORMS = frozenset({"cpu", "cuda", "rocm"})
"""Those whose partitioner calls back. The TPU's does not."""
_TARGET = "broadax_tiles"


class ForEachDevice(NamedTuple):
    fn: Callable[..., Sequence[jax.Array]]
    in_specs: Sequence[Spec]
    out_specs: Sequence[Spec]


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


@dataclass(eq=False)
class Question:
    """What the partitioner will ask of one custom call.

    Attributes:
        answer: From the specs of the call's operands and results, to the program that each device
            runs on the last of the operands, or to `None` for the whole arrays.
        name: The same in each process, for the compilation cache.
        identity: With the name, equal only for questions that have the same answers.
        is_wide: Whether the program has a 64-bit type.
    """

    answer: Callable[[Sequence[Spec | None], MeshSizes], ForEachDevice | None]
    name: str
    identity: Hashable
    is_wide: bool


@dataclass(eq=False)
class _Asked:
    question: Question
    axes: Sequence[tuple[int, bool]]
    """The size of each axis of the mesh, and whether it is inside a `shard_map` over that."""
    platforms: Sequence[str]

    def __reduce__(self) -> Any:
        return str, ()  # a serialised executable needs no answer any more


_ASKED: WeakValueDictionary[bytes, _Asked] = WeakValueDictionary()


@functools.cache
def _release() -> bytes:
    """The answers are no part of the program that the compilation cache sees, so this is."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def _key_for(context: mlir.LoweringRuleContext, question: Question) -> str:
    module = context.module_context
    devices: Any = module.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        axes = [(n, name in devices.manual_axes) for name, n in devices.mesh.shape.items()]
    else:
        axes = [(devices.num_devices, False)]
    new = _Asked(question, axes, tuple(context.platforms or module.platforms))
    digest = hashlib.sha256(_release() + question.name.encode()).hexdigest()[:32]
    for key in (f"{digest}-{number}" for number in itertools.count()):
        old = _ASKED.setdefault(key.encode(), new)
        if (old.question.identity, old.axes, old.platforms) == (
            question.identity,
            axes,
            new.platforms,
        ):
            module.add_keepalive(old)
            return key
    raise AssertionError


def ask(
    context: mlir.LoweringRuleContext,
    question: Question,
    operands: Sequence[Any],
    whole: Sequence[Any],
) -> Sequence[Any]:
    """The results of the answer, or else those of the `whole` arrays. All are MLIR's values."""
    register_partitioner(_TARGET, _partition)
    flag = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1))
    is_tiled, *tiled = stablehlo.CustomCallOp(
        [flag, *(x.type for x in whole)],
        list(operands),
        call_target_name=_TARGET,
        backend_config=ir.StringAttr.get(_key_for(context, question)),
    ).results
    return [stablehlo.select(is_tiled, *pair) for pair in zip(tiled, whole, strict=True)]


def _partition(
    in_shapes: Sequence[Any], in_shardings: Sequence[Any], out: Any, out_sharding: Any, key: bytes
) -> tuple[bytes, Sequence[Any], Any]:
    asked = _ASKED[key]
    shapes = [*in_shapes, *out.tuple_shapes()]
    shardings = [*in_shardings, *out_sharding.tuple_elements()]
    ranks, count = [len(x.dimensions()) for x in shapes], len(in_shapes)
    mesh, free, specs = _mesh_for(shardings, ranks, asked.axes)
    program = asked.question.answer([*specs[:count], *specs[count + 1 :]], mesh.shape)
    if program:
        wanted = *program.in_specs, (), *program.out_specs
        shardings[-len(wanted) :] = (
            hlo_sharding(NamedSharding(free, partition_spec(spec)), len(spec)) for spec in wanted
        )
    shards = [
        jax.ShapeDtypeStruct(sharding.tile(shape).dimensions(), shape.numpy_dtype())
        for sharding, shape in zip(shardings, shapes, strict=True)
    ]

    def run(*operands: jax.Array) -> list[Any]:
        if program:
            return [np.True_, *program.fn(*operands[count - len(program.in_specs) :])]
        return [jnp.zeros(x.shape, x.dtype) for x in shards[count:]]

    no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
    with core.set_current_trace(None), no_mesh, wide_if(asked.question.is_wide):
        closed = jax.make_jaxpr(run, axis_env=list(mesh.shape.items()))(*shards[:count])
        module = module_for_each_device(closed, mesh, asked.platforms)
    return module, shardings[:count], hlo_tuple_sharding(out, shardings[count:])


def _factorisations(n: int) -> Iterator[tuple[int, ...]]:
    """Into primes, in each order."""
    primes = (p for p in range(2, n + 1) if n % p == 0 and all(p % q for q in range(2, p)))
    yield from ((p, *rest) for p in primes for rest in _factorisations(n // p)) if n > 1 else [()]


def _mesh_for(
    shardings: Sequence[Any], ranks: Sequence[int], axes: Sequence[tuple[int, bool]]
) -> tuple[AbstractMesh, AbstractMesh, list[Spec | None]]:
    """A mesh, its part outside all `shard_map`s, and the specs of `shardings` on that.

    XLA speaks of devices and not of axes, and may use a part of an axis. So each axis is taken
    apart into primes, in the order that describes the first shardings.
    """
    found: list[Any] = []
    for parts in itertools.product(
        *([(n,)] if manual else _factorisations(n) for n, manual in axes)
    ):
        each = [(n, manual) for part, (_, manual) in zip(parts, axes, strict=True) for n in part]
        sizes = {f"axis{i}": n for i, (n, _) in enumerate(each)}
        free = {name: n for name, (n, manual) in zip(sizes, each, strict=True) if not manual}
        specs = [_spec_of(*pair, free) for pair in zip(shardings, ranks, strict=True)]
        meshes = (AbstractMesh(tuple(x.values()), tuple(x)) for x in (sizes, free))
        found.append((*meshes, specs))
        if None not in specs:
            break
    return min(found, key=lambda each: [spec is None for spec in each[-1]])


def _spec_of(sharding: Any, rank: int, mesh: dict[str, int]) -> Spec | None:
    if sharding.is_replicated() or not sharding.is_tiled():
        return ((),) * rank if sharding.is_replicated() else None
    places = np.argsort(sharding.tile_assignment_devices())
    sizes = tuple(mesh.values())
    coordinates = dict(zip(mesh, np.indices(sizes).reshape(len(sizes), -1), strict=True))
    steps = {name: prod(sizes[i + 1 :]) for i, name in enumerate(mesh)}
    spec = []
    for shard in np.unravel_index(places, sharding.tile_assignment_dimensions())[:rank]:
        strides = {name: shard[step] for name, step in steps.items() if shard[step]}
        names = tuple(sorted(strides, key=strides.__getitem__, reverse=True))
        expected: Any = 0
        for name in names:
            expected = expected * mesh[name] + coordinates[name]
        if np.any(shard != expected):
            return None
        spec.append(names)
    return tuple(spec)
