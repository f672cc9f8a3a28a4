"""Fine-tune pretrained distilgpt2 for a few steps, with and without `bx.fast`.

The two runs differ in one line of `train`. Each has a process of its own, so that the peak memory
is its own too. Needs the `pretrained` extra, and downloads distilbert/distilgpt2 (350 MB) from the
Hugging Face Hub.
"""

import argparse
import multiprocessing
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import broadax as bx

NAME = "distilbert/distilgpt2"
LAYERS, HEADS, POSITIONS = 6, 12, 1024


def load_weights():
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    return {
        name.removeprefix("transformer."): jnp.asarray(weight)
        for name, weight in stored.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask
    }


def load_tokens():
    """English prose that comes with Python: chapters of its language reference."""
    chapters = "execmodel", "objects", "types", "specialnames"
    text = re.sub(r"[\s*=]+", " ", "".join(map(topics.get, chapters)))
    return np.array(Tokenizer.from_pretrained(NAME).compile().encode(text).ids, np.int32)


def model(params, tokens, dtype, checkpoints):
    """The logits. Parameters and norms are float32 and all else is in `dtype`, as in Flax."""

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


def loss(params, inputs, labels, dtype=jnp.float32, checkpoints=True):
    logits = model(params, inputs, dtype, checkpoints).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def peak_bytes():
    """Of the GPU or TPU, or on a CPU of the whole process."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(name, steps, batch, length):
    """The loss at each step, the peak memory, and the seconds of the quickest step."""
    params, text, optimizer = load_weights(), load_tokens(), optax.adam(1e-4)
    state = optimizer.init(params)
    # On a GPU or TPU, `fast` leaves alone what takes under 1 GiB, so the batch is larger there.
    batch = batch or (8 if jax.default_backend() == "cpu" else 32)

    def step(params, state, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens[:, :-1], tokens[:, 1:])
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    if name == "bx.fast":
        step = bx.fast(step)
    step = jax.jit(step, donate_argnums=(0, 1))

    losses, times, draws = [], [], np.random.default_rng(0)
    for _ in (bar := tqdm(range(steps), f"{name:9}", unit="step")):
        tokens = text[draws.integers(len(text) - length, size=(batch, 1)) + np.arange(length + 1)]
        start = time.perf_counter()
        params, state, value = step(params, state, tokens)
        losses.append(float(value))
        times.append(time.perf_counter() - start)
        bar.set_postfix(loss=losses[-1])
    return losses, peak_bytes(), min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, help="by default 8 on a CPU, and otherwise 32")
    parser.add_argument("--length", type=int, default=512, help="tokens in each sequence")
    options = parser.parse_args()
    if any(n is not None and n < 1 for n in vars(options).values()) or options.length > POSITIONS:
        parser.error(f"each number must be positive, and --length at most {POSITIONS}")

    runs = {}
    for name in "stock JAX", "bx.fast":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name, **vars(options)).result()

    def row(label, cells, form):
        print(f"{label:20}" + "".join(format(cell, form) for cell in cells))

    losses, peaks, times = zip(*runs.values(), strict=True)
    row("", runs, ">12")
    for number, pair in enumerate(zip(*losses, strict=True), 1):
        row(f"loss at step {number}", pair, "12.4f")
    row("peak memory, GiB", [peak / 2**30 for peak in peaks], "12.2f")
    row("quickest step, s", times, "12.2f")


if __name__ == "__main__":
    main()
