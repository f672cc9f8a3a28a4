"""The public broadcasting functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .._integers.arguments import (
    AxesLike,
    Shape,
    ShapeLike,
    as_integers,
    as_placement,
    as_shape,
    check_callable,
)
from .._integers.shapes import broadcast_shapes, place
from .operands import Operand, as_array, type_of, type_of_call
from .primitives import broadcast_p
from .sharding import common_sharding, explicit_sharding, placed_like, placed_on_mesh, vary_like

Result = TypeVar("Result")


def _bind(
    x: jax.Array, shape: Shape, positions: tuple[int, ...], sharding: NamedSharding | None
) -> jax.Array:
    return broadcast_p.bind(x, shape=shape, positions=positions, sharding=sharding)


_bind_compiled = jax.jit(_bind, static_argnums=(1, 2, 3), inline=True)


def _broadcast(
    x: jax.Array, shape: Shape, axes: AxesLike, sharding: NamedSharding | None
) -> jax.Array:
    positions = place(x.shape, shape, axes)
    if x.shape == shape and (sharding is None or sharding == jax.typeof(x).sharding):
        return x
    run = _bind if isinstance(x, jax.core.Tracer) else _bind_compiled  # one dispatch outside `jit`
    return run(x, shape, positions, sharding)


def broadcast_to(
    x: Operand,
    shape: ShapeLike,
    *,
    axes: AxesLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """`x` stretched to `shape`. Its gradient is `sum_to_shape`, accumulated in float32 or wider.

    The dtype, weak type and bits are kept, and `x` itself comes back where nothing changes.
    Outside `jit` the result is written out in full; `view(x).broadcast_to(shape)` writes nothing.

    Args:
        x: The array to stretch.
        shape: The result's shape.
        axes: Where the axes of `x` sit in `shape`. `None` aligns on the right; an int is the
            position of the first axis; a sequence gives one increasing position per axis.
        out_sharding: The result's sharding. Without it, new axes are replicated.

    Raises:
        BroadcastError: If `x` does not fit `shape`.

    Examples:
        >>> bx.broadcast_to([1, 2], (2, 2))
        Array([[1, 2],
               [1, 2]], dtype=int32)
        >>> bx.broadcast_to([1, 2], (2, 2), axes=0)
        Array([[1, 1],
               [2, 2]], dtype=int32)
    """
    x, shape = as_array(x), as_shape(shape)
    if out_sharding is None:
        return _broadcast(x, shape, axes, None)
    if isinstance(out_sharding, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(
                f"out_sharding={out_sharding} needs a mesh: enter `jax.set_mesh(mesh)`, or pass "
                "a NamedSharding"
            )
        out_sharding = NamedSharding(mesh, out_sharding)
    if not isinstance(out_sharding, NamedSharding):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, but got {out_sharding!r}"
        )
    if not out_sharding.mesh.abstract_mesh.explicit_axes:
        return lax.with_sharding_constraint(_broadcast(x, shape, axes, None), out_sharding)
    x, positions = placed_on_mesh(x, out_sharding), place(x.shape, shape, axes)
    # Tracing the stock operation checks the sharding, and puts it in the form that types hold.
    with jax.sharding.use_abstract_mesh(out_sharding.mesh.abstract_mesh):
        result = type_of_call(
            lambda: lax.broadcast_in_dim(x, shape, positions, out_sharding=out_sharding)
        )
    return _broadcast(x, shape, axes, result.sharding)


def expand(x: Operand, shape: ShapeLike) -> jax.Array:
    """`broadcast_to`, where a size of -1 keeps that axis of `x`, as in PyTorch.

    Examples:
        >>> bx.expand(jnp.ones((3, 1)), (2, -1, 4)).shape
        (2, 3, 4)
    """
    x, sizes = as_array(x), as_integers(shape, "shape")
    new = len(sizes) - x.ndim
    if -1 in sizes[: max(new, 0)]:
        raise ValueError(
            f"shape {sizes} has -1 on a new axis; -1 keeps a size of x, whose shape is {x.shape}"
        )
    return broadcast_to(x, [x.shape[i - new] if n == -1 else n for i, n in enumerate(sizes)])


def broadcast_like(x: Operand, other: Operand, *, axes: AxesLike = None) -> jax.Array:
    """`x` stretched to the shape of `other`, keeping its own dtype.

    On an explicit mesh the result takes the sharding of `other`, and under `shard_map` its varying
    axes, so the gradient is summed on each device before it is all-reduced.

    Args:
        x: The array to stretch.
        other: An array or a `jax.ShapeDtypeStruct`. Its values are not read.
        axes: As in `broadcast_to`.

    Examples:
        >>> images = jnp.zeros((8, 3, 32, 32))
        >>> bx.broadcast_like(jnp.arange(3), images, axes=1).shape
        (8, 3, 32, 32)
    """
    partner = type_of(other)
    x = vary_like(placed_like(as_array(x), other), partner)
    return _broadcast(x, as_shape(partner.shape), axes, explicit_sharding(partner))


def broadcast_left(x: Operand, batch_shape: ShapeLike) -> jax.Array:
    """`x` with `batch_shape` put in front of its shape.

    Examples:
        >>> bx.broadcast_left(jnp.ones(3), (5, 2)).shape
        (5, 2, 3)
    """
    x = as_array(x)
    return broadcast_to(x, as_shape(batch_shape, "batch_shape") + x.shape)


def _core_ndims(core_ndim: int | Sequence[int], arrays: Sequence[jax.Array]) -> tuple[int, ...]:
    given = as_placement(core_ndim, "core_ndim")
    cores = given if isinstance(given, tuple) else as_integers(given, "core_ndim") * len(arrays)
    if len(cores) != len(arrays):
        raise ValueError(f"core_ndim={core_ndim} must be one int, or {len(arrays)}: one per array")
    for i, (x, core) in enumerate(zip(arrays, cores, strict=True)):
        if not 0 <= core <= x.ndim:
            raise ValueError(f"core_ndim={core} is out of range for array {i}, of shape {x.shape}")
    return cores


def broadcast_arrays(*xs: Operand, core_ndim: int | Sequence[int] = 0) -> tuple[jax.Array, ...]:
    """All of `xs` at their common shape. On a mesh, they take each other's sharding.

    Args:
        *xs: The arrays. Their dtypes are kept.
        core_ndim: How many trailing axes to spare: one int, or one per array.

    Raises:
        BroadcastError: If the shapes, without their core axes, do not broadcast.

    Examples:
        >>> a, b = bx.broadcast_arrays(jnp.ones((5, 1, 3, 4)), jnp.ones((7, 4, 2)), core_ndim=2)
        >>> a.shape, b.shape
        ((5, 7, 3, 4), (5, 7, 4, 2))
    """
    arrays = [as_array(x) for x in xs]
    cores = _core_ndims(core_ndim, arrays)
    types = [jax.typeof(x) for x in arrays]
    partners = list(zip(types, cores, strict=True))
    batch = broadcast_shapes(*(aval.shape[: aval.ndim - core] for aval, core in partners))
    return tuple(
        _broadcast(
            vary_like(placed_like(x, *arrays), *types),
            as_shape(batch + x.shape[x.ndim - core :]),
            None,
            common_sharding(aval, core, partners, len(batch)),
        )
        for x, (aval, core) in zip(arrays, partners, strict=True)
    )


def elementwise(
    fn: Callable[..., Result], *, core_ndim: int | Sequence[int] = 0
) -> Callable[..., Result]:
    """`fn`, which needs operands of one shape, made to broadcast its positional arguments.

    Gradients come back in each operand's own shape. Keyword arguments pass through untouched.

    Args:
        fn: For example a `lax` operation, a `custom_vjp` function or a Pallas call.
        core_ndim: As in `broadcast_arrays`.

    Examples:
        >>> bx.elementwise(jax.lax.atan2)(jnp.ones((2, 3)), jnp.ones(3)).shape
        (2, 3)
    """
    check_callable(fn, "elementwise")

    @functools.wraps(fn, updated=())
    def broadcasting(*args: Operand, **kwargs: Any) -> Result:
        return fn(*broadcast_arrays(*args, core_ndim=core_ndim), **kwargs)

    return broadcasting
