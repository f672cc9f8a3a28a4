"""Broadcast a bfloat16 bias, differentiate, and compare the gradient with stock JAX's."""

import jax
import jax.numpy as jnp

import broadax as bx

bias = jnp.zeros(16, jnp.bfloat16)
shape = (32, 32, 32, 16)
print(f"a bias of shape {bias.shape}, broadcast to {bx.broadcast_to(bias, shape).shape}")


def gradient(broadcast_to):
    return jax.grad(lambda bias: broadcast_to(bias, shape).sum())(bias)


print("the gradient of the sum:")
print(f"  exact      {32 * 32 * 32}")
print(f"  broadax    {float(gradient(bx.broadcast_to)[0]):.0f}")
print(f"  stock JAX  {float(gradient(jnp.broadcast_to)[0]):.0f}")

print(f"ones (4, 3) summed to (4, 1): {bx.sum_to_shape(jnp.ones((4, 3)), (4, 1)).tolist()}\n")
print(bx.explain((32,), (32, 10)))
