"""Keeping 64-bit types whole where a program is traced again.

`jax.enable_x64()` may have been on for only a few of its lines. When a rule runs it can be off, and
`jax.numpy` would then narrow each type that it is given.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))


def is_wide(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in _WIDE


def wide_if(wide: bool) -> AbstractContextManager[Any]:
    return jax.enable_x64() if wide else nullcontext()


def wide_enough_for(avals: Iterable[Any]) -> AbstractContextManager[Any]:
    return wide_if(any(map(is_wide, avals)))


def lowering_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`mlir.lower_fun`, for one result, and types of any width."""
    rule = mlir.lower_fun(fn, multiple_results=False)

    def lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        with wide_enough_for((*context.avals_in, *context.avals_out)):
            return rule(context, *operands, **params)

    return lower
