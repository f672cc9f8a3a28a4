"""Carrying out a read plan: from a base and a layout to an array."""

import contextlib
from collections.abc import Callable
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
from .._integers.layout import Layout, collapsed
from .._integers.read_plan import Overlap, Pad, ReadPlan, Reshape, Slice, Step, plan_read
from .overlap import overlap_read_p, positions

Reader = Callable[[jax.Array], jax.Array]


def read(base: jax.Array, layout: Layout) -> jax.Array:
    """The elements of `base` that `layout` describes. The layout lies within the base."""
    return base if layout == Layout.contiguous(base.shape) else _read(base, layout)


@partial(jax.jit, static_argnums=1, inline=True)
def _read(base: jax.Array, layout: Layout) -> jax.Array:
    if 0 in layout.shape:
        return jnp.zeros_like(base, shape=layout.shape)
    if jnp.issubdtype(base.dtype, jax.dtypes.prng_key):
        return _read_keys(base, layout)
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        if all(size > 0 for size in layout.shape):  # a plan needs an element to read
            return _read_by_plan(base, layout)
    gather = partial(_gather, layout)
    return _rounding_once(gather)(base) if is_narrow(base.dtype) else gather(base)


def _read_keys(keys: jax.Array, layout: Layout) -> jax.Array:
    """By their bits, since JAX cannot pad keys."""
    bits = jax.random.key_data(keys)
    key = Layout.contiguous(bits.shape[keys.ndim :])
    size = prod(key.shape)
    strides = *(size * stride for stride in layout.strides), *key.strides
    bits = read(bits, Layout(layout.shape + key.shape, strides, size * layout.offset))
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(keys))


def _gather(layout: Layout, x: jax.Array) -> jax.Array:
    """Element by element, for symbolic sizes that leave a plan's comparisons open."""
    stored = collapsed(layout)
    flat = _take(Pad(0, 1), x.reshape(x.size))  # a gather refuses an array that may be empty
    index = stored.offset + positions(stored.shape, stored.strides)
    return broadcast_to(jnp.take(flat, index, mode="clip"), layout.shape)


def _read_by_plan(base: jax.Array, layout: Layout) -> jax.Array:
    plan = plan_read(base.shape, layout)
    sums = sum(isinstance(step, Overlap) for step in plan.steps)
    sums += any(n != 1 for i, n in enumerate(layout.shape) if i not in plan.positions)
    run: Reader = partial(_run, plan, layout.shape)
    if sums > 1 and is_narrow(base.dtype):
        run = _rounding_once(run)
    return laid_out_by_compiler(run, base, _result_sharding(base, plan, layout.shape))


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


def _rounding_once(run: Reader) -> Reader:
    """For a gradient that passes through several sums, or a scatter. Only the tangent is widened,
    so the values keep their bits."""
    wrapped = jax.custom_jvp(run)
    wrapped.defjvps(lambda t, *_: run(t.astype(accumulator(t.dtype))).astype(t.dtype))
    return wrapped


def _take(step: Step, x: jax.Array) -> jax.Array:
    match step:
        case Reshape(shape):
            return x.reshape(shape)
        case Slice(axis, start, stop, stride) if (start, stop, stride) != (0, x.shape[axis], 1):
            return lax.slice_in_dim(x, start, stop, stride, axis)
        case Pad(axis, extra) if extra != 0:
            padding = [(0, extra if i == axis else 0, 0) for i in range(x.ndim)]
            return lax.pad(x, lax.full_like(x, 0, shape=()), padding)
        case Overlap(axis, shape, strides):
            return overlap_read_p.bind(x, axis=axis, shape=shape, strides=strides)
    return x
