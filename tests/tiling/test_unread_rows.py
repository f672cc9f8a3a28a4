"""Rows of a matmul that nobody reads are not computed, nor are products with one-hot arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot

import broadax as bx
from broadax._hlo import flops_in, parsed
from tests.oracles import AUTO, BF16, normal, put, quick_jit
from tests.tiling.cases import assert_same, loss_of

H, W = normal((4, 64, 24)) / 3, normal((24, 601), seed=1) / 3
PLACES = np.random.default_rng(0).integers(0, 64, (4, 8), np.int32)
ODD_PLACES = np.where(PLACES % 5 == 0, PLACES * 9 - 200, PLACES).astype(np.int32)
both = partial(jax.value_and_grad, argnums=(0, 1))


def compared(fn, *args, max_bytes=2**14, tolerance=2e-5):
    """The matmul work over stock JAX's, with the derivative inside and outside."""
    loss, fast = loss_of(fn), partial(bx.fast, max_bytes=max_bytes)
    assert_same(jax.jit(fast(fn))(*args), quick_jit(fn)(*args), tolerance)
    ways = both(loss), fast(both(loss)), both(fast(loss))
    stock, *ours = (quick_jit(way).lower(*args).compile() for way in ways)
    for program in ours:
        assert_same(program(*args)[1], stock(*args)[1], tolerance)
    first, *others = (flops_in(parsed(program.as_text())) for program in (stock, *ours))
    return [x / first for x in others]


PICKS = {
    "a slice": lambda x, _: x[:, -9:-1],
    "the last token": lambda x, _: x[:, -1],
    "a dynamic slice": lambda x, i: lax.dynamic_slice_in_dim(x, i[0, 0], 8, 1),
    "the same places": lambda x, i: x[:, i[0]],
    "along an axis": lambda x, i: jnp.nan_to_num(jnp.take_along_axis(x, i[..., None], 1)),
    "one for each sequence": lambda x, i: x[jnp.arange(4), i[:, 0]],
    "flattened": lambda x, i: x.reshape(256, -1).at[3 * i.ravel()].get(mode="fill", fill_value=1),
    "clipped": lambda x, i: jnp.take(x, i[1], 1, mode="clip"),
}
LOGITS = {
    "plain": lambda h, w: h @ w,
    "biased and capped": lambda h, w: 3 * jnp.tanh((h @ w + w[0]) / (2 + h[..., :1] ** 2)),
    "normalised": lambda h, w: log_softmax(h @ w),
}


@pytest.mark.parametrize("max_bytes", [2**14, 2**18], ids=["tiled", "then too small to tile"])
@pytest.mark.parametrize("places", [PLACES, ODD_PLACES], ids=["in range", "out of range"])
@pytest.mark.parametrize("logits", LOGITS)
@pytest.mark.parametrize("pick", PICKS)
def test_only_the_kept_tokens_get_logits(pick, logits, places, max_bytes):
    def fn(h, w, places):
        kept = PICKS[pick](LOGITS[logits](h, w), places)
        return logsumexp(2 * kept, -1) - kept[..., 5]

    assert max(compared(fn, H, W, places, max_bytes=max_bytes)) <= 0.25


def test_logits_that_are_all_read_too_are_not_made_twice():
    def fn(h, w):
        logits = h @ w
        return logsumexp(logits, -1), logsumexp(logits[:, :30], -1), logits[:, PLACES[0]].max(-1)

    plan = bx.plan(bx.fast(fn, max_bytes=2**18), H, W)
    assert plan.flops <= 1.01 * plan.stock_flops
    compared(fn, H, W, max_bytes=2**18)


@pytest.mark.parametrize("pick", ["a slice", "along an axis"])
def test_rows_on_a_mesh(pick):
    def fn(h, w, places):
        return logsumexp(PICKS[pick](h @ w, places), -1)

    assert max(compared(fn, put(H, AUTO, "a"), put(W, AUTO), put(PLACES, AUTO, "a"))) <= 0.25


def slots(i):
    return one_hot(i % 16, 16)[..., None] * one_hot(i // 16, 12)[..., None, :]


ONE_HOTS = {
    "a lookup": lambda x, t, i: one_hot(i, 192) @ t,
    "transposed": lambda x, t, i: t.T @ one_hot(i.ravel(), 192, axis=0),
    "a scatter": lambda x, t, i: one_hot(i.ravel(), 192).T @ x.reshape(256, -1),
    "weighted": lambda x, t, i: (one_hot(i, 192) * x[..., :1]) @ t,
    "a bag": lambda x, t, i: jnp.einsum("btk,bkd->btd", one_hot(i, 192), x[:, :1] * t),
    "by hand": lambda x, t, i: (jnp.arange(192) == i[..., None]).astype(t.dtype) @ t,
    "experts": lambda x, t, i: jnp.einsum(
        "gtec,gecd->gtd",
        slots(i) * x[..., :1, None],
        jnp.tanh(jnp.einsum("gtec,gtd->gecd", slots(i), x)),
    ),
}
INDICES = np.random.default_rng(0).integers(-9, 200, (4, 64), np.int32)


@pytest.mark.parametrize("name", ONE_HOTS)
def test_a_one_hot_product_runs_no_matmul(name):
    assert compared(ONE_HOTS[name], H, normal((192, 24)), INDICES) == [0, 0]


def test_a_scatter_adds_in_float32():
    x, i = normal((4096, 8), BF16) + 1, jnp.zeros(4096, jnp.int32)
    got = bx.fast(lambda x, i: one_hot(i, 192, dtype=BF16).T @ x, max_bytes=2**14)(x, i)
    np.testing.assert_allclose(np.float32(got[0]), np.float32(x).sum(0), rtol=2**-8)


def test_few_classes_keep_their_matmul():
    def fn(x, t, i):
        return one_hot(i, 100) @ t

    assert min(compared(fn, H, normal((100, 24)), INDICES)) >= 1


@pytest.mark.parametrize("logits", LOGITS)
def test_a_long_slice_passes_through_the_backward_pass(logits):
    work = compared(lambda h, w: LOGITS[logits](h, w)[:, :-16], H, W, max_bytes=2**16)
    assert work == pytest.approx([3 / 4, 1], abs=0.05)
