"""From a base and a layout to an array, and back."""

from collections.abc import Iterable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from .._arrays.rounding import cast
from .._arrays.sharding import (
    explicit_sharding,
    laid_out_by_compiler,
    mesh_axes,
    partitions,
    with_partitions,
)
from .._arrays.sums import sum_dtype
from .._integers.arguments import Shape
from .._integers.layout import Layout
from .._integers.read_plan import ReadPlan
from .lowering.general import General
from .primitives import add_p, plan_for, read_on, read_p

_LARGE = 2**16
"""From this many elements on, it matters to a TPU how an axis is cut into rows."""


def read(base: jax.Array, layout: Layout) -> jax.Array:
    """The elements of `base` that `layout` describes. The layout lies within the base."""
    return base if layout == Layout.contiguous(base.shape) else _read(base, layout)


@partial(jax.jit, static_argnums=1, inline=True)
def _read(base: jax.Array, layout: Layout) -> jax.Array:
    if 0 in layout.shape:
        return jnp.zeros_like(base, shape=layout.shape)
    if jnp.issubdtype(base.dtype, jax.dtypes.prng_key):
        return _read_keys(base, layout)
    plan = plan_for(General(), base.shape, layout)
    sharding = _passed_on(base, layout.shape, enumerate(plan.sources if plan else ()))
    if plan is None or _depends_on_platform(plan, base.size):
        return read_p.bind(base, layout=layout, base=base.shape, sharding=sharding)
    return laid_out_by_compiler(lambda x: read_on(General(), x, layout, x.shape), base, sharding)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def add_back(x: jax.Array, layout: Layout, base: Shape) -> jax.Array:
    """The transpose of `read` from an array of shape `base`."""
    x = cast(x, dtype=sum_dtype(x.dtype))
    if 0 in layout.shape:
        return jnp.zeros_like(x, shape=base)
    plan = plan_for(General(), base, layout)
    pairs = [(axis, i) for i, axis in enumerate(plan.sources if plan else ()) if axis is not None]
    return add_p.bind(x, layout=layout, base=base, sharding=_passed_on(x, base, pairs))


def _depends_on_platform(plan: ReadPlan, size: int) -> bool:
    """Only such a read needs `read_p`. The others stay plain `lax`, which all of JAX knows."""
    return bool(plan.overlaps) or (plan.cuts_rows and type(size) is int and size >= _LARGE)


def _read_keys(keys: jax.Array, layout: Layout) -> jax.Array:
    """By their bits, since JAX cannot pad keys."""
    bits = jax.random.key_data(keys)
    key = Layout.contiguous(bits.shape[keys.ndim :])
    size = prod(key.shape)
    strides = *(size * stride for stride in layout.strides), *key.strides
    bits = read(bits, Layout(layout.shape + key.shape, strides, size * layout.offset))
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(keys))


def _passed_on(
    x: jax.Array, shape: Shape, sources: Iterable[tuple[int, int | None]]
) -> NamedSharding | None:
    """On an explicit mesh, each axis of `shape` is split like its source in `x`, if it divides."""
    sharding = explicit_sharding(jax.typeof(x))
    if sharding is None:
        return None
    held, parts = partitions(sharding, x.ndim), [None] * len(shape)
    for axis, source in sources:
        part = None if source is None else held[source]
        if shape[axis] % prod(sharding.mesh.shape[name] for name in mesh_axes(part)) == 0:
            parts[axis] = part
    return with_partitions(sharding, parts)
