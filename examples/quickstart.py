"""A first look: the core functions, `fast`, and a caught accident."""

import jax
import jax.numpy as jnp

import broadax as bx

print("1. A broadcast, and the sum that undoes it")
images = bx.broadcast_to(jnp.array([1.0, 2.0, 3.0]), (8, 3, 32, 32), axes=1)
print(f"   a vector of 3 channels, stretched along axis 1: {images.shape}")
print(f"   summed back: {bx.sum_to_shape(images, (3,), axes=1).tolist()}")


def bias_gradient(broadcast_to):
    bias = jnp.zeros(16, jnp.bfloat16)
    return float(jax.grad(lambda b: broadcast_to(b, (32, 32, 32, 16)).sum())(bias)[0])


print("   a bfloat16 bias is used 32768 times, so its gradient should be 32768:")
print(f"     stock JAX  {bias_gradient(jnp.broadcast_to):.0f}")
print(f"     broadax    {bias_gradient(bx.broadcast_to):.0f}")


print("\n2. A broadcast of 36 million pairs that is never stored")


def density(x, y):
    return jax.nn.logsumexp(-((x[:, None] - y) ** 2).sum(-1), axis=1).mean()


points, step = jax.random.normal(jax.random.key(0), (6000, 3)), jax.value_and_grad(density)
# On a GPU or TPU, the default bound would leave so small a program alone.
for name, fn in {"stock JAX": step, "bx.fast": bx.fast(step, max_bytes=2**24)}.items():
    program = jax.jit(fn).lower(points, points).compile()
    scratch = program.memory_analysis().temp_size_in_bytes / 2**20
    _, gradient = program(points, points)
    norm = jnp.linalg.norm(gradient)
    print(f"     {name:10} {scratch:4.0f} MiB of scratch memory; the gradient's norm is {norm:.4f}")


print("\n3. A broadcast that nobody meant")


@bx.strict
def loss(weights, x, y):
    return jnp.mean((x @ weights - y) ** 2)


try:
    loss(jnp.ones((3, 1)), points[:32], jnp.ones(32))
except bx.BroadcastError as error:
    print(error)
