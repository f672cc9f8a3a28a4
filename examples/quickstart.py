"""A first look: `fast` and `plan`, a caught accident, and a gradient that keeps its precision."""

import jax
import jax.numpy as jnp

import broadax as bx

print("1. A language model's loss. `plan` says what `fast` saves, and runs nothing.\n")


def cross_entropy(hidden, words, labels):
    logits = hidden @ words.T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


hidden = jax.ShapeDtypeStruct((8192, 1024), jnp.float32)
words = jax.ShapeDtypeStruct((128_256, 1024), jnp.float32)
labels = jax.ShapeDtypeStruct((8192,), jnp.int32)
print(bx.plan(jax.value_and_grad(cross_entropy, (0, 1)), hidden, words, labels))


print("\n2. A density over 36 million pairs of points, run both ways.\n")


def density(x, y):
    return jax.nn.logsumexp(-((x[:, None] - y) ** 2).sum(-1), axis=1).mean()


points, step = jax.random.normal(jax.random.key(0), (6000, 3)), jax.value_and_grad(density)
# On a GPU or TPU, the default bound would leave so small a program alone.
for name, fn in {"stock JAX": step, "bx.fast": bx.fast(step, max_bytes=2**24)}.items():
    program = jax.jit(fn).lower(points, points).compile()
    scratch = program.memory_analysis().temp_size_in_bytes / 2**20
    _, gradient = program(points, points)
    norm = jnp.linalg.norm(gradient)
    print(f"  {name:10} {scratch:4.0f} MiB of scratch memory; the gradient's norm is {norm:.4f}")


print("\n3. A broadcast that nobody meant.\n")


@bx.strict
def loss(weights, x, y):
    return jnp.mean((x @ weights - y) ** 2)


try:
    loss(jnp.ones((3, 1)), points[:32], jnp.ones(32))
except bx.BroadcastError as error:
    print(error)


print("\n4. The gradient of this bfloat16 bias is a sum of 32768 ones.\n")

bias, images = jnp.zeros(16, jnp.bfloat16), jnp.ones((32, 32, 32, 16), jnp.bfloat16)
gradient = jax.grad(lambda bias, images: ((images + bias) ** 2).sum() / 2)
for name, fn in {"stock JAX": gradient, "bx.precise": bx.precise(gradient)}.items():
    print(f"  {name:10} {float(jax.jit(fn)(bias, images)[0]):6.0f}")
