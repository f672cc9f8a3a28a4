"""distilbert/distilgpt2 in plain JAX, with its published weights. Needs the `pretrained` extra."""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

NAME = "distilbert/distilgpt2"
LAYERS, HEADS = 6, 12


def _weights():
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    return {
        name.removeprefix("transformer."): jnp.asarray(weight)
        for name, weight in stored.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask
    }


def _tokens(batch, length):
    """English prose that comes with Python: chapters of its language reference."""
    chapters = "execmodel", "objects", "types", "specialnames"
    text = re.sub(r"[\s*=]+", " ", "".join(map(topics.get, chapters)))
    ids = Tokenizer.from_pretrained(NAME).compile().encode(text).ids
    return jnp.array(ids[: batch * length]).reshape(batch, length)


def logits(params, tokens, dtype, checkpoints=False):
    """Mixed precision as Flax does it: float32 parameters and norms, all else in `dtype`."""

    def dense(name, x):
        return x @ params[f"{name}.weight"].astype(dtype) + params[f"{name}.bias"].astype(dtype)

    def norm(name, x):
        x = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
        return (x * params[f"{name}.weight"] + params[f"{name}.bias"]).astype(dtype)

    def block(layer, x):
        qkv = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        heads = jnp.split(qkv.reshape(*tokens.shape, 3 * HEADS, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += dense(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        return x + dense(f"{layer}.mlp.c_proj", hidden)

    words = params["wte.weight"].astype(dtype)
    x = words[tokens] + params["wpe.weight"].astype(dtype)[: tokens.shape[1]]
    for i in range(LAYERS):
        x = (jax.checkpoint(block, static_argnums=0) if checkpoints else block)(f"h.{i}", x)
    return norm("ln_f", x) @ words.T


def distilgpt2(dtype, batch=4, length=128, checkpoints=False):
    def loss(params, inputs, labels):
        scores = logits(params, inputs, dtype, checkpoints).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    tokens = _tokens(batch, length + 1)
    return loss, (_weights(), tokens[:, :-1], tokens[:, 1:])
