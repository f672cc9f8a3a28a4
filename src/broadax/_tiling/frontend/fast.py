"""`fast`: running a function so that a large array which is only reduced is never stored."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend import core

from ..._compat import open_jaxpr
from ..._integers.arguments import check_callable
from ..._jaxpr.graph import Program
from ..._jaxpr.wrappers import transformed
from ..analysis.precheck import is_opaque, precheck
from ..options import Options
from . import primitive  # noqa: F401  (which gives a run its rules)
from .runs import wrapped

Params = ParamSpec("Params")
Result = TypeVar("Result")

SWITCHED_OFF = jax.make_user_context(False)
"""Inside `with SWITCHED_OFF(True):`, `fast` changes nothing. JAX's caches tell the two apart."""


def _checked(max_bytes: Any) -> int | None:
    if max_bytes is None:
        return None
    is_scalar = not getattr(max_bytes, "shape", ())
    is_integer = np.dtype(getattr(max_bytes, "dtype", int)).kind in "iu"
    if isinstance(max_bytes, bool) or not (
        is_scalar and is_integer and hasattr(max_bytes, "__index__")
    ):
        raise TypeError(f"max_bytes must be an integer or None, but got {max_bytes!r}")
    if max_bytes <= 0:
        raise ValueError(f"max_bytes must be positive, but got {max_bytes}")
    return operator.index(max_bytes)


def with_runs(closed: Any, max_bytes: int | None) -> Any:
    """A closed jaxpr as `fast` runs it."""
    if not precheck(closed).is_straight:
        Program(closed, warns=is_opaque)
    return wrapped(closed, Options(max_bytes))


def fast(fn: Callable[Params, Result], *, max_bytes: int | None = None) -> Callable[Params, Result]:
    """`fn`, with each large broadcast or matmul that is only reduced computed tile by tile.

    The pairs in `((x[:, None] - y) ** 2).sum(-1).min(1)`, or the logits in `logsumexp(h @ w.T, 1)`,
    are then never stored whole. On the CPU, the remaining sums are planned as `sum_to_shape` is.
    The results are the same up to rounding, and derivatives may be taken inside or outside. What
    cannot be tiled is left as it is. `plan` says which lines, and why; so does the logger
    `"broadax.fast"`, at level `INFO`.

    On a mesh each device tiles its own shard, and `max_bytes` is for each device.

    On a CPU with AVX-512, give the `jit` around it
    `compiler_options={"xla_cpu_prefer_vector_width": 512}`.

    Arguments and state are handled as by `precise`, and the two nest in either order.

    Args:
        fn: Any function that JAX can trace.
        max_bytes: Smaller arrays are not tiled. For one that is, scratch is a few times this, plus
            the running totals. By default, tiling starts where it pays: on a GPU or TPU between
            1 and 4 GiB, and on the CPU between 1 and 64 MiB, with tiles of 16 or 32 MiB.

    Raises:
        ValueError: If `max_bytes` is not positive. When called, if a write by `fn` would be lost.
        TypeError: If `max_bytes` is no integer. When called, if `fn` returns arrays inside an
            object that is no pytree.

    Examples:
        >>> nearest = bx.fast(lambda x, y: ((x[:, None] - y) ** 2).sum(-1).argmin(1))
        >>> points = jnp.arange(30_000.0).reshape(-1, 3)
        >>> nearest(points, points[::-1])[:3]
        Array([9999, 9998, 9997], dtype=int32)
    """
    check_callable(fn, "fast")
    bound = _checked(max_bytes)

    def run(closed: Any, arrays: Sequence[Any]) -> Sequence[Any]:
        if SWITCHED_OFF.value:
            return core.jaxpr_as_fun(closed)(*arrays)
        return jax.core.eval_jaxpr(open_jaxpr(with_runs(closed, bound)), closed.consts, *arrays)

    return transformed(fn, run, "fast")
