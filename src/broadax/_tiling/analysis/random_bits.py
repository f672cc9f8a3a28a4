"""Which random bits a tile can draw by itself: those that are a function of their place alone."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
from jax.extend import core
from jax.extend.random import threefry_prng_impl

from ..._jaxpr.graph import Op

draw_p = core.primitives.random_bits_p
hash_p = core.primitives.threefry2x32_p


@cache
def _threefry_key() -> Any:
    return jax.eval_shape(partial(jax.random.key, 0, impl="threefry2x32")).dtype


def is_counted(op: Op) -> bool:
    """Whether it draws from the partitionable threefry, which hashes each element's flat index."""
    if op.primitive is not draw_p or op.eqn.params.get("num_streams", 1) != 1:
        return False
    with op.eqn.ctx.manager:
        is_partitionable = jax.config.values.get("jax_threefry_partitionable", True)
        is_threefry = op.operands[0].dtype == _threefry_key()
    is_indexed = all(type(n) is int and 0 < n < 2**32 for n in op.results[0].shape)
    return is_partitionable and is_threefry and is_indexed


def drawing(op: Op) -> Callable[[jax.Array], jax.Array]:
    """JAX's own function from the keys to the bits."""
    params = op.eqn.params
    sharding = {"out_sharding": x} if (x := params.get("out_sharding")) else {}

    def draw(keys: jax.Array) -> jax.Array:
        if keys.ndim:
            return jax.vmap(draw)(keys)
        words, width = jax.random.key_data(keys), params["bit_width"]
        return threefry_prng_impl.random_bits(words, width, params["shape"], **sharding)  # type: ignore[no-any-return]

    return draw
