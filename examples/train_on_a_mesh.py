"""Train a Flax transformer on a 2 x 2 automatic mesh. Only `bx.fast` is added to its step.

It needs no accelerator: the step is exported for a TPU, and then compiled for four CPU devices.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import broadax as bx

RULES = (
    *((name, "fsdp") for name in ("batch", "embed")),
    *((name, "tensor") for name in ("vocab", "heads", "mlp")),
)
TOKENS = "batch", "length", "features"


class Sizes(NamedTuple):
    batch: int
    length: int
    words: int
    width: int
    layers: int = 4
    heads: int = 8


def weights(*axes):
    return nn.with_logical_partitioning(nn.initializers.normal(0.05), axes)


dense = partial(nn.Dense, use_bias=False, dtype=jnp.bfloat16)


class Block(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x, mask):
        width, heads, h = self.sizes.width, self.sizes.heads, nn.RMSNorm(dtype=x.dtype)(x)
        q, k, v = (
            dense(width, kernel_init=weights("embed", "heads"))(h).reshape(*h.shape[:2], heads, -1)
            for _ in range(3)
        )
        h = nn.dot_product_attention(q, k, v, mask=mask)
        x += dense(width, kernel_init=weights("heads", "embed"))(h.reshape(x.shape))
        h = dense(4 * width, kernel_init=weights("embed", "mlp"))(nn.RMSNorm(dtype=x.dtype)(x))
        h = nn.with_logical_constraint(nn.gelu(h), ("batch", "length", "mlp"))
        x += dense(width, kernel_init=weights("mlp", "embed"))(h)
        return nn.with_logical_constraint(x, TOKENS), None


class Transformer(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, tokens):
        _, _, words, width, layers, _ = self.sizes
        embed = nn.Embed(words, width, jnp.bfloat16, embedding_init=weights("vocab", "features"))
        blocks = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=layers,
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        x = nn.with_logical_constraint(embed(tokens), TOKENS)
        x, _ = blocks(self.sizes)(x, nn.make_causal_mask(tokens, dtype=bool))
        logits = dense(words, kernel_init=weights("embed", "vocab"))(nn.RMSNorm(dtype=x.dtype)(x))
        return nn.with_logical_constraint(logits, ("batch", "length", "vocab")).astype(jnp.float32)


def train_step(state, tokens):
    def loss(params):
        logits = state.apply_fn({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


class Trainer:
    def __init__(self, sizes, mesh):
        model, optimizer = (
            Transformer(sizes),
            optax.chain(optax.clip_by_global_norm(1), optax.adamw(3e-3)),
        )
        apply = model.apply

        def start():
            params = model.init(jax.random.key(0), jnp.zeros(sizes[:2], jnp.int32))["params"]
            return TrainState.create(apply_fn=apply, params=params, tx=optimizer)

        axes = nn.get_partition_spec(jax.eval_shape(start))
        self.shardings = (
            nn.logical_to_mesh_sharding(axes, mesh, RULES),
            NamedSharding(mesh, P("fsdp")),
        )
        self.start = jax.jit(lambda: nn.unbox(start()), out_shardings=self.shardings[0])
        self.shapes = self.start.eval_shape(), jax.ShapeDtypeStruct(sizes[:2], jnp.int32)

    def compiled(self, step):
        """For the devices that are here, with the loops that a TPU gets."""
        ends = {"in_shardings": self.shardings, "out_shardings": (self.shardings[0], None)}
        anywhere = [export.DisabledSafetyCheck.platform()]
        for_a_tpu = export.export(
            jax.jit(step, **ends), platforms=["tpu"], disabled_checks=anywhere
        )
        return jax.jit(for_a_tpu(*self.shapes).call, **ends).lower(*self.shapes).compile()


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh(
        (2, 2), ("fsdp", "tensor"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
        large = Trainer(Sizes(batch=16, length=2048, words=131_072, width=1024), mesh)
        print("131,072 words, and 8,192 tokens for each device")
        for name, step in ("stock JAX", train_step), ("bx.fast", bx.fast(train_step)):
            scratch = large.compiled(step).memory_analysis().temp_size_in_bytes
            print(f"  {name:10}{scratch / 2**30:5.1f} GiB of scratch on each")

        small = Trainer(Sizes(batch=4, length=128, words=4096, width=32, layers=2), mesh)
        tokens = jax.device_put(np.random.default_rng(0).zipf(1.5, (4, 128)) % 4096, P("fsdp"))
        print("4,096 words: the loss in each step")
        for name, step in (
            ("stock JAX", train_step),
            ("bx.fast", bx.fast(train_step, max_bytes=2**17)),
        ):
            run, state, losses = small.compiled(step), small.start(), []
            for _ in range(6):
                state, loss = run(state, tokens)
                losses.append(f"{loss:.3f}")
            print(f"  {name:10}", *losses)


if __name__ == "__main__":
    main()
