"""Carrying out a read plan: from a base and a layout to an array."""

from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from .._arrays.broadcast import broadcast_to
from .._arrays.operands import accumulator, is_narrow
from .._arrays.sharding import (
    explicit_sharding,
    laid_out_by_compiler,
    mesh_axes,
    partitions,
    with_partitions,
)
from .._integers.arguments import Shape
from .._integers.layout import Layout
from .._integers.read_plan import Overlap, Pad, ReadPlan, Reshape, Slice, Step, plan_read
from .overlap import overlap_read_p


def read(base: jax.Array, layout: Layout) -> jax.Array:
    """The elements of `base` that `layout` describes. The layout lies within the base."""
    return base if layout == Layout.contiguous(base.shape) else _read(base, layout)


@partial(jax.jit, static_argnums=1, inline=True)
def _read(base: jax.Array, layout: Layout) -> jax.Array:
    if 0 in layout.shape:
        return jnp.zeros_like(base, shape=layout.shape)
    plan = plan_read(base.shape, layout)
    sums = sum(isinstance(step, Overlap) for step in plan.steps)
    sums += any(n != 1 for i, n in enumerate(layout.shape) if i not in plan.positions)
    run = _run_rounding_once if sums > 1 and is_narrow(base.dtype) else _run
    sharding = _result_sharding(base, plan, layout.shape)
    return laid_out_by_compiler(partial(run, plan, layout.shape), base, sharding)


def _result_sharding(base: jax.Array, plan: ReadPlan, shape: Shape) -> NamedSharding | None:
    """On an explicit mesh, each axis is split like its source, if it divides evenly."""
    sharding = explicit_sharding(jax.typeof(base))
    if sharding is None:
        return None
    held = partitions(sharding, base.ndim)
    parts = [None if source is None else held[source] for source in plan.sources]
    shards = [prod(sharding.mesh.shape[name] for name in mesh_axes(part)) for part in parts]
    return with_partitions(
        sharding,
        [p if size % n == 0 else None for p, size, n in zip(parts, shape, shards, strict=True)],
    )


def _run(plan: ReadPlan, shape: Shape, x: jax.Array) -> jax.Array:
    for step in plan.steps:
        x = _take(step, x)
    x = lax.transpose(x, plan.order)
    x = lax.rev(x, plan.flips) if plan.flips else x
    return broadcast_to(x, shape, axes=plan.positions)


def _run_rounding_once(plan: ReadPlan, shape: Shape, x: jax.Array) -> jax.Array:
    """For a gradient that passes through several sums. Only the tangent is widened, so the values
    keep their bits."""
    run = jax.custom_jvp(partial(_run, plan, shape))
    run.defjvps(lambda t, *_: _run(plan, shape, t.astype(accumulator(t.dtype))).astype(t.dtype))
    return run(x)


def _take(step: Step, x: jax.Array) -> jax.Array:
    match step:
        case Reshape(shape):
            return x.reshape(shape)
        case Slice(axis, start, stop, stride) if (start, stop, stride) != (0, x.shape[axis], 1):
            return lax.slice_in_dim(x, start, stop, stride, axis)
        case Pad(axis, extra) if extra != 0:
            padding = [(0, extra if i == axis else 0, 0) for i in range(x.ndim)]
            return lax.pad(x, jnp.zeros((), x.dtype), padding)
        case Overlap(axis, shape, strides):
            return overlap_read_p.bind(x, axis=axis, shape=shape, strides=strides)
    return x
