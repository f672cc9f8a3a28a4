"""Two more primitives: reading a layout, and adding the reads back, each the other's transpose.

Both take `layout`, `base` (the shape that it reads) and `sharding` (of their result on an explicit
mesh, or `None`). Their operands are not empty.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from .._arrays.broadcast import broadcast_to
from .._arrays.linear import linear_primitive, lower_as
from .._arrays.operands import accumulator
from .._arrays.rounding import rounded
from .._arrays.sharding import (
    explicit_sharding,
    insert_mapped_axis,
    laid_out_by_compiler,
    with_partitions,
)
from .._arrays.sums import sum_to_shape
from .._compat import Primitive
from .._integers.arguments import Shape
from .._integers.layout import Layout, collapsed
from .._integers.read_plan import ReadPlan, plan_read
from .lowering.cpu import Cpu
from .lowering.general import General, pad, positions, widened
from .lowering.tpu import Tpu


def plan_for(platform: General, base: Shape, layout: Layout) -> ReadPlan | None:
    """`None` where symbolic sizes leave a comparison open."""
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        if all(size > 0 for size in layout.shape):  # a plan needs an element to read
            return plan_read(base, layout, platform.max_waste)
    return None


def _index(layout: Layout) -> jax.Array:
    stored = collapsed(layout)
    return stored.offset + positions(stored.shape, stored.strides)


def read_on(platform: General, x: jax.Array, layout: Layout, base: Shape) -> jax.Array:
    plan = plan_for(platform, base, layout)
    if plan is None:
        flat = pad(x.reshape(x.size), 0, 0, 1)  # a gather refuses an array that may be empty
        return broadcast_to(jnp.take(flat, _index(layout), mode="clip"), layout.shape)
    x = platform.read(x.reshape(plan.lengths), plan)
    x = lax.rev(x, plan.flips) if plan.flips else x
    return broadcast_to(x, layout.shape, axes=plan.positions)


def add_on(platform: General, x: jax.Array, layout: Layout, base: Shape) -> jax.Array:
    plan, dtype = plan_for(platform, base, layout), x.dtype
    stored = collapsed(layout).shape
    if stored != x.shape:
        x = sum_to_shape(x, stored, dtype=accumulator(dtype))
    if plan is None:
        flat = jnp.zeros_like(widened(x), shape=prod(base) + 1).at[_index(layout)].add(widened(x))
        return rounded(flat[:-1], dtype).reshape(base)
    x = x.reshape(plan.shape)
    x = lax.rev(x, plan.flips) if plan.flips else x
    return platform.add(x, plan, dtype).reshape(base)


def _primitive(
    name: str,
    compute: Callable[[General, jax.Array, Layout, Shape], jax.Array],
    result_shape: Callable[[Layout, Shape], Shape],
    transpose: Callable[[], Primitive],
) -> Primitive:
    def result_type(x: Any, *, layout: Layout, base: Shape, sharding: NamedSharding | None) -> Any:
        shape = result_shape(layout, base)
        sharding = sharding or with_partitions(x.sharding, [None] * len(shape))
        return x.update(shape=shape, sharding=sharding)

    def expansion(platform: General, x: jax.Array, **params: Any) -> jax.Array:
        layout, base = params["layout"], params["base"]
        plan = plan_for(platform, base, layout)
        lengths = (prod(base),) if plan is None else plan.lengths
        beyond_int32 = any(type(n) is int and n > np.iinfo(np.int32).max for n in lengths)
        with jax.enable_x64(beyond_int32 or jax.enable_x64.value):
            return laid_out_by_compiler(
                lambda x: compute(platform, x, layout, base),
                x,
                explicit_sharding(result_type(jax.typeof(x), **params)),
            )

    def transposed(ct: jax.Array, x: Any, **params: Any) -> jax.Array:
        return transpose().bind(ct, **params | {"sharding": explicit_sharding(x)})

    def batch(
        axis: Any, x: jax.Array, dim: int, *, layout: Layout, base: Shape, sharding: Any
    ) -> tuple[jax.Array, int]:
        x, size = jnp.moveaxis(x, dim, 0), x.shape[dim]
        if size == 0:
            return jnp.zeros_like(x, shape=(0, *result_shape(layout, base))), 0
        layout = Layout((size, *layout.shape), (prod(base), *layout.strides), layout.offset)
        sharding = insert_mapped_axis(sharding, 0, axis)
        return primitive.bind(x, layout=layout, base=(size, *base), sharding=sharding), 0

    general = partial(expansion, General())
    primitive = linear_primitive(name, general, result_type, transposed, batch)
    lower_as(primitive, partial(expansion, Cpu()), "cpu")
    lower_as(primitive, partial(expansion, Tpu()), "tpu")
    return primitive


read_p: Primitive = _primitive(
    "broadax_read", read_on, lambda layout, _: layout.shape, lambda: add_p
)
add_p: Primitive = _primitive("broadax_overlap_add", add_on, lambda _, base: base, lambda: read_p)
