"""Primitives that carry a note from one stage of the compiler to a later one.

The first two change no value. `remat/crossings.py` puts them into the program, so they outlast
JAX's transforms. The last two lead from `rewrites/factors.py` to `emit/attempts.py`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from .._arrays.wide import lowering_of

stored_p = core.Primitive("broadax_stored")
"""The identity. No tile can run it, so its operand is computed once, and passed on whole."""

pin_p = core.Primitive("broadax_pin")
"""`pin(x, own, kept)` is `x`, with `kept` in the place of its extreme, `own`.

`x` is being computed again, and `kept` is the extreme that it had the first time. So the two differ
only by rounding, and `x == kept` still finds the element.
"""


def _pinned(x: jax.Array, own: jax.Array, kept: jax.Array, *, largest: bool) -> jax.Array:
    return jnp.where((x == own) | (x > kept if largest else x < kept), kept, x)


def _jvp(marker: core.Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    return marker.bind(*primals, **params), tangents[0]


def _batch(marker: core.Primitive, axis: Any, operands: Any, dims: Any, /, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return marker.bind(*operands, **params), None
    in_front = jax.vmap(lambda *xs: xs, tuple(dims), spmd_axis_name=axis.spmd_name)(*operands)
    return marker.bind(*in_front, **params), 0


for _marker in stored_p, pin_p:
    _marker.def_impl(partial(xla.apply_primitive, _marker))
    _marker.def_abstract_eval(lambda x, *_, **__: x)
    ad.primitive_jvps[_marker] = partial(_jvp, _marker)
    batching.fancy_primitive_batchers[_marker] = partial(_batch, _marker)
ad.primitive_transposes[stored_p] = lambda ct, _: [ct]
ad.primitive_transposes[pin_p] = lambda ct, *_, **__: [ct, None, None]
mlir.register_lowering(stored_p, lambda _, x: [x])
mlir.register_lowering(pin_p, lowering_of(_pinned))


scale_p = core.Primitive("broadax_scale")
"""A scalar: 2 to the power of the first of `shifts`, or in the second attempt, of the second."""
scale_p.def_abstract_eval(lambda *, shifts, dtype: jax.core.ShapedArray((), dtype))

retried_p = core.Primitive("broadax_retried")
"""What the second attempt gives for a sum. It means something only where the sum is not finite."""
retried_p.def_abstract_eval(lambda total: total)
