"""`fast` on the results of wide matmuls: loss heads, contrastive losses, retrieval, attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import broadax as bx
from tests.oracles import BF16, error, normal, scratch
from tests.tiling.cases import assert_same, distances
from tests.tiling.heads import CONTRASTIVE, HEADS, plain, shifted

both = partial(jax.value_and_grad, argnums=(0, 1))
MIB = 2**20


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def matmuls(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("stablehlo.dot_general")


def small_head(dtype=jnp.float32):
    labels = np.random.default_rng(0).integers(0, 1001, (3, 101))
    return normal((3, 101, 130), dtype) / 4, normal((1001, 130), dtype, 1) / 4, jnp.asarray(labels)


@pytest.mark.parametrize("max_bytes", [2**16, 2**20])
@pytest.mark.parametrize("head", HEADS)
def test_a_head_has_stock_values_and_gradients(head, max_bytes, logged):
    args, fast = small_head(), partial(bx.fast, max_bytes=max_bytes)
    expected = jax.jit(both(head))(*args)
    assert_same(fast(both(head))(*args), expected)
    assert_same(jax.jit(both(fast(head)))(*args), expected)
    assert len(logged("tiled")) == 3


@pytest.mark.parametrize("head", HEADS)
def test_a_head_runs_three_matmuls_and_stores_no_logits(head):
    args = array(8, 1024, 768), array(50_257, 768), array(8, 1024, dtype=jnp.int32)
    assert matmuls(bx.fast(both(head)), *args) == 3
    assert scratch(bx.fast(both(head)), *args) < 256 * MIB


def test_a_head_with_the_gradient_outside_copies_no_weights():
    args = array(8192, 1024), array(128_256, 1024), array(8192, dtype=jnp.int32)
    assert scratch(both(bx.fast(plain)), *args) < 256 * MIB


def test_logits_that_are_also_read_whole_are_not_computed_twice():
    def fn(h, w, labels):
        return shifted(h, w, labels) + (h @ w.T).max()

    def shared(h, w):
        scores = h @ w.T
        return jnp.sin(scores[:, :-1]).sum() + scores.max()

    args = small_head()
    assert matmuls(bx.fast(shared, max_bytes=2**20), *args[:2]) == 1
    assert_same(bx.fast(both(fn), max_bytes=2**20)(*args), jax.jit(both(fn))(*args))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda fn: fn, bx.precise], ids=["plain", "precise"])
@pytest.mark.parametrize("outside", [False, True])
def test_a_bfloat16_head_keeps_its_totals_in_float32(wrap, outside, logged):
    """Each of many tiles adds a little to the weights' gradient."""
    h, w = abs(normal((4096, 64), BF16)) / 8, normal((300, 64), BF16, 1) / 8
    labels, fast = jnp.zeros(4096, int), partial(bx.fast, max_bytes=2**15)
    fn = wrap(both(fast(plain))) if outside else fast(wrap(both(plain)))
    _, (_, got) = jax.jit(fn)(h, w, labels)
    _, (_, exact) = both(plain)(h.astype("float32"), w.astype("float32"), labels)
    assert got.dtype == BF16
    assert error(got, exact) < 2**-8
    assert logged("tiled")


@pytest.mark.slow
@pytest.mark.parametrize("loss", CONTRASTIVE)
def test_a_contrastive_loss(loss, logged):
    a, b = normal((403, 20)) / 2, normal((403, 20), seed=1) / 2
    expected, fast = jax.jit(both(loss))(a, b), partial(bx.fast, max_bytes=2**17)
    assert_same(fast(both(loss))(a, b), expected)
    assert_same(jax.jit(both(fast(loss)))(a, b), expected)
    assert logged("tiled")
    for fn in bx.fast(both(loss)), both(bx.fast(loss)):
        assert scratch(fn, array(32_768, 512), array(32_768, 512)) < 256 * MIB


def causal(q, k):
    return (jax.nn.dot_product_attention(q, k, k, is_causal=True) ** 2).sum()


def gaussian(a, b):
    return jnp.exp(2 * a @ b.T - (a * a).sum(1)[:, None] - (b * b).sum(1)).sum(1)


N = 32_768
LARGE = {
    "nearest neighbours": (lambda q, db: (q @ db.T).argmax(1), (10**4, 768), (10**6, 768)),
    "fewer queries than features": (
        lambda q, db: lax.top_k(q @ db.T, 10),
        (256, 768),
        (10**6, 768),
    ),
    "attention": (both(causal), (1, N, 2, 256), (1, N, 2, 256)),
    "a Gram matrix": (lambda x, z: (k := jnp.exp(-distances(x, z))).T @ k, (10**6, 3), (1000, 3)),
    "a kernel": (gaussian, (N, 129), (N, 129)),
    "a diagonal": (lambda t, c: jnp.diag(jnp.exp(-distances(t, t)) - c @ c.T), (N, 2), (N, 100)),
}


@pytest.mark.parametrize("name", LARGE)
def test_scratch_does_not_grow_with_the_pairs(name):
    fn, *shapes = LARGE[name]
    # Attention's gradient keeps its result, and a few arrays as large.
    kept = 3 * sum(4 * np.prod(shape) for shape in shapes) * (name == "attention")
    assert scratch(bx.fast(fn), *(array(*shape) for shape in shapes)) < 64 * MIB + kept


def feed_forward(up, down, x):
    for _ in range(2):
        x += jax.nn.gelu(x @ up) @ down
    return (x**2).mean()


@pytest.mark.parametrize(("outside", "max_bytes"), [(False, None), (True, None), (False, 2**20)])
def test_a_feed_forward_block_is_computed_once(outside, max_bytes):
    """With both, it is computed twice: see test_chains.py."""
    args, fast = (
        (array(128, 512), array(512, 128), array(2**16, 128)),
        partial(bx.fast, max_bytes=max_bytes),
    )
    fn = both(fast(feed_forward)) if outside else fast(both(feed_forward))
    assert matmuls(fn, *args) == matmuls(both(feed_forward), *args)
    assert scratch(fn, *args) <= scratch(both(feed_forward), *args) + 4 * MIB


@pytest.mark.slow
def test_a_scan_over_batches_keeps_no_copy_of_the_weights_for_each():
    def loss(h, w, labels):
        return lax.scan(lambda total, x: (total + plain(x[0], w, x[1]), None), 0.0, (h, labels))[0]

    args = small_head()
    assert_same(bx.fast(both(loss), max_bytes=2**17)(*args), jax.jit(both(loss))(*args))
    large = array(32, 4096, 128), array(100_000, 128), array(32, 4096, dtype=jnp.int32)
    assert scratch(bx.fast(both(loss)), *large) < 512 * MIB


def test_a_head_for_each_example_of_a_batch(logged):
    args, each = small_head(), partial(jax.vmap, in_axes=(0, None, 0))
    assert_same(
        each(bx.fast(both(plain), max_bytes=2**17))(*args), jax.jit(each(both(plain)))(*args)
    )
    assert logged("tiled")
