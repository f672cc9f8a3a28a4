"""Which values are still gradients, so that a later sum of them is widened by default."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import AUTO, BF16, normal

pytestmark = pytest.mark.usefixtures("default_promotion")

X = normal((8, 4), BF16)


def through_a_ref(g, x):
    ref = jax.new_ref(x)
    ref[...] = g
    return ref[...]


STILL_GRADIENTS = {
    "scaled": lambda g, x: -(x * g / 3),
    "added": lambda g, x: x - (g + x),
    "cast": lambda g, x: lax.reduce_precision(g.astype(jnp.float32), 8, 7).astype(BF16),
    "reshaped": lambda g, x: g.T[None, ::-1].squeeze(0).reshape(8, 4).copy(),
    "in pieces": lambda g, x: jnp.pad(jnp.concatenate(jnp.split(g[2:], 2)), 1),
    "stacked": lambda g, x: jnp.stack(jnp.unstack(g)),
    "clipped": lambda g, x: lax.clamp(-x, jnp.clip(g, -1, 1), x),
    "masked": lambda g, x: jnp.where(x > 0, g, 0),
    "indexed": lambda g, x: lax.dynamic_update_slice(x, g[x.argmax()][None], (0, 0))[x.argmax(0)],
    "named": lambda g, x: lax.stop_gradient(checkpoint_name(g, "g")),
    "placed": lambda g, x: lax.with_sharding_constraint(
        jax.device_put(g, NamedSharding(AUTO, P())), NamedSharding(AUTO, P("a"))
    ),
    "past a barrier": lambda g, x: lax.optimization_barrier((x, g))[1],
    "through a ref": through_a_ref,
}
NO_LONGER = {
    "squared": lambda g, x: g * g,
    "a divisor": lambda g, x: x / g,
    "its size": lambda g, x: abs(g),
    "a forward pass with it": lambda g, x: x @ g.T,
    "a bias": lambda g, x: x + g[0],
    "its neighbour at a barrier": lambda g, x: lax.optimization_barrier((x, g))[0],
}


@pytest.mark.parametrize("name", STILL_GRADIENTS | NO_LONGER)
def test_a_later_sum(name):
    def fn(x):
        g = jax.vjp(jnp.sin, x)[1](x)[0]
        return lax.reduce_sum((STILL_GRADIENTS | NO_LONGER)[name](g, x), (0,))

    assert ("broadax_sum" in str(jax.make_jaxpr(bx.precise(fn))(X))) == (name in STILL_GRADIENTS)
