"""Fix the bias gradients of an unmodified bfloat16 Flax model in one line."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import broadax as bx


def network(dtype):
    layers = [nn.Conv(16, (3, 3), dtype=dtype), nn.relu, nn.Conv(10, (3, 3), dtype=dtype)]
    return nn.Sequential([*layers, lambda x: x.mean((1, 2))])


def loss_in(dtype):
    def loss(params, batch):
        logits = network(dtype).apply(params, batch[0]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss


batch = jax.random.normal(jax.random.key(0), (60, 32, 32, 3)), jnp.arange(60) % 3
params = network(jnp.float32).init(jax.random.key(1), batch[0])
loss = loss_in(jnp.bfloat16)

reference = jax.jit(jax.grad(loss_in(jnp.float32)))(params, batch)
stock = jax.jit(jax.grad(loss))(params, batch)
grads = jax.jit(bx.precise(jax.grad(loss)))(params, batch)

print("error against float32   stock JAX   precise")
for name, layer in reference["params"].items():
    errors = [
        jnp.linalg.norm(g["params"][name]["bias"] - layer["bias"]) / jnp.linalg.norm(layer["bias"])
        for g in (stock, grads)
    ]
    print(f"{name + '/bias':22}{errors[0]:11.1%}{errors[1]:10.1%}")
