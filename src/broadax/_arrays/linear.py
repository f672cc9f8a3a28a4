"""Defining a linear primitive."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.experimental import jet
from jax.interpreters import ad, batching, mlir, xla

from .._compat import Primitive
from .._internals import checkify_as
from .wide import lowering_of


def linear_primitive(
    name: str,
    expansion: Callable[..., jax.Array],
    abstract_eval: Callable[..., Any],
    transpose: Callable[..., jax.Array],
    batch: Callable[..., tuple[jax.Array, int]],
) -> Primitive:
    """A linear primitive of one operand that works under every JAX transformation.

    Each rule also gets the parameters. `transpose` gets the cotangent and the type to give its
    result; `batch` gets the `vmap` axis's description, the operand and its mapped axis.
    """
    primitive = Primitive(name, expansion)

    def batch_rule(axis: Any, args: Any, dims: Any, /, **params: Any) -> tuple[Any, int | None]:
        if dims[0] is None:
            return primitive.bind(*args, **params), None
        return batch(axis, *args, *dims, **params)

    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    ad.deflinear2(primitive, lambda ct, x, **params: [transpose(ct, x.aval, **params)])
    batching.fancy_primitive_batchers[primitive] = batch_rule
    jet.deflinear(primitive)
    checkify_as(primitive, expansion)
    lower_as(primitive, expansion)
    return primitive


def lower_as(
    primitive: Any, expansion: Callable[..., jax.Array], platform: str | None = None
) -> None:
    mlir.register_lowering(primitive, lowering_of(expansion), platform)
