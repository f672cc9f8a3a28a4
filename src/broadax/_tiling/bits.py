"""Getting the same bits from a value in each pass that computes it.

How XLA rounds depends on what it fuses, and so on who reads each step, and on a tile's shape. Most
arithmetic is made *repeatable* at almost no cost: each product is rounded before anything is added
to it, and a short sum is added in order. The rest has to be *isolated*, where a tie needs it.
"""

from collections.abc import Collection, Iterable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from .._arrays.operands import is_narrow
from .._arrays.rounding import round_p
from .._cpu.tiles import MAX_FEATURES, MAX_SPLIT
from .._jaxpr.graph import Op, Value, flood
from .._jaxpr.primitives import primitives
from .growth import depth_of, made_from, maker_of
from .signatures import ACCUMULATIONS, ELEMENTWISE, PLACEMENTS, REDUCERS

SHORT_SUM = 4
"""Up to so many terms are added one by one, so that their order does not depend on the layout."""
_PRODUCTS = primitives("mul div square integer_pow")
"""XLA turns a division by a constant into a product."""
_ROUNDED_ONE_WAY = (
    _PRODUCTS
    | PLACEMENTS
    | {round_p}
    | primitives(
        "abs add add_any ceil clamp convert_element_type copy floor max min name neg pvary "
        "reduce_precision round select_n sign stop_gradient sub"
    )
)
_IN_ANY_ORDER = ACCUMULATIONS.keys() - primitives("scatter-max scatter-min") | primitives(
    "cumlogsumexp cumprod cumsum dot_general reduce_prod triangular_solve"
)


def _is_wide_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating) and not is_narrow(value.dtype)


def products_behind(values: Iterable[Value], computed: Collection[Value]) -> set[Value]:
    """The products among the `computed` values that lead to `values`."""
    behind = flood(values, lambda value: [x for x in made_from(value) if x in computed])
    thin = {x for x in behind if 0 < depth_of(maker_of(x)) <= MAX_FEATURES}
    roots = {x for x in behind if maker_of(x).primitive is lax.sqrt_p}  # `a / sqrt(b)` is a product
    products = (x for x in behind if maker_of(x).primitive in _PRODUCTS or x in thin or x in roots)
    return set(filter(_is_wide_float, products))


def _is_repeatable(op: Op, in_sweeps: bool) -> bool:
    """Given operands with the same bits. XLA may keep a narrow float in float32, or not."""
    result = op.results[0]
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return True
    if in_sweeps and op.primitive is lax.sqrt_p:  # which the CPU rounds correctly
        return _is_wide_float(result)
    if op.primitive in ELEMENTWISE:
        return op.primitive in _ROUNDED_ONE_WAY and _is_wide_float(result)
    if in_sweeps and REDUCERS.get(op.primitive) == "sum":  # which add all their terms in order
        return _is_wide_float(result)
    if op.primitive in _IN_ANY_ORDER:
        return False
    if REDUCERS.get(op.primitive) == "sum":
        terms = prod(op.operands[0].shape) // prod(result.shape)
        return terms <= SHORT_SUM and _is_wide_float(result)
    return True


def unrepeatable_behind(
    values: Iterable[Value], virtual: Collection[Value], in_sweeps: bool = False
) -> set[Value]:
    """The last `virtual` value on each way to `values` whose bits could vary.

    What leads to such a value is computed again with it. Deep matmuls are too costly for that, and
    so are among them.
    """

    def before(value: Value) -> list[Value]:
        return [
            x
            for x in made_from(value)
            if x in virtual and _is_repeatable(maker_of(value), in_sweeps)
        ]

    last = {
        value for value in flood(values, before) if not _is_repeatable(maker_of(value), in_sweeps)
    }
    behind = flood(last, lambda value: [x for x in made_from(value) if x in virtual])
    return last | {x for x in behind if depth_of(maker_of(x)) > MAX_SPLIT}


def hidden(number: Any) -> Any:
    """A number that the compiler does not know while it simplifies loops and branches."""
    return lax.optimization_barrier(number)


def hidden_zero() -> jax.Array:
    """-0.0, which changes nothing that it is added to. So a fused `a * b + zero` is `a * b`.

    It comes out of a loop, since jaxlib 0.10 drops barriers before it fuses.
    """
    return lax.fori_loop(np.int32(0), hidden(np.int32(1)), lambda _, x: -x, np.float32(0))


def isolated(closed: core.ClosedJaxpr, index: Any) -> list[jax.Array]:
    """The results of `closed`, from a branch that is taken since `index` is not negative.

    A branch is compiled by itself, and so alike wherever it stands.
    """
    return lax.cond(
        hidden(index) >= 0,
        core.jaxpr_as_fun(closed),
        lambda: list(map(ad.zeros_like_aval, closed.out_avals)),
    )
