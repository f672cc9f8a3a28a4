"""Tiles that a mask hides are not computed, and the values are still stock JAX's."""

import random
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.nn import dot_product_attention, logsumexp, softmax

import broadax as bx
from benchmarks import masks
from benchmarks.masks import documents
from broadax._tiling.schedule import skips
from tests.oracles import AUTO, BF16, EXPLICIT, normal, put, quick_jit
from tests.tiling.cases import assert_same, distances, loss_of
from tests.tiling.rounding import LOOPS, jittered

LOWEST = float(np.finfo(np.float32).min)
MASKS = {
    "causal": lambda i, j, ids: j <= i,
    "strictly causal": lambda i, j, ids: j < i,
    "a window": lambda i, j, ids: abs(i - j) < 12,
    "a window and sinks": lambda i, j, ids: (j <= i) & ((i - j < 9) | (j < 3)),
    "a prefix": lambda i, j, ids: (j <= i) | (j < 30),
    "blocks": lambda i, j, ids: i // 25 == j // 25,
    "dilated blocks": lambda i, j, ids: (i // 36 - j // 36) % 4 == 0,
    "not the future": lambda i, j, ids: ~(j - i > 5),
    "documents": lambda i, j, ids: ids[i] == ids[j],
    "causal documents": lambda i, j, ids: (ids[i] == ids[j]) & (j <= i),
    "padded documents": lambda i, j, ids: (ids[i] % 4 == ids[j]) & (ids[j] < 4),
    "a length": lambda i, j, ids: (j < (ids == 0).sum() + 9) & (i >= 0),
    "an offset": lambda i, j, ids: j <= i - ids[70] * 9,
}
WAYS = {
    "-inf": lambda s, mask: softmax(jnp.where(mask, s, -jnp.inf)),
    "lowest": lambda s, mask: softmax(jnp.where(mask, s, LOWEST)),
    "-1e4": lambda s, mask: softmax(jnp.where(~mask, -1e4, s)),
    "a bias": lambda s, mask: softmax(s + jnp.where(mask, 0, -1e9)),
    "a product for a bias": lambda s, mask: softmax(s + (1.0 - mask) * LOWEST),
    "where=": lambda s, mask: softmax(s, where=mask),
    "log_softmax": lambda s, mask: jnp.exp(jax.nn.log_softmax(jnp.where(mask, s, -1e30))),
    "a product": lambda s, mask: jax.nn.sigmoid(s) * mask / 9,
    "normalised": lambda s, mask: (w := jnp.exp(s) * mask) / (w.sum(-1, keepdims=True) + 1),
}


def attention(mask, way, jitter=lambda x: x):
    def fn(q, k, v, ids):
        i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
        return way(jitter(q @ k.mT), mask(i, j, ids)) @ v

    return fn


def arguments(rows=288, columns=288, heads=3, width=17, scale=0.4):
    q, k, v = (
        scale * normal((heads, n, width), seed=i) for i, n in enumerate((rows, columns, columns))
    )
    return q, k, v, jnp.asarray(documents(max(rows, columns), 6))


def with_gradients(fn, count=3):
    return lambda *args: (fn(*args), jax.grad(loss_of(fn), range(count))(*args))


@pytest.fixture
def skipped(logged, monkeypatch):
    """Whether all that was tiled left columns out. At these sizes, that pays only with a bonus."""

    def bonus(steps):
        return dict.fromkeys(("launch", "tile nest"), -1e6 * bool(skips.skipping_in(steps)))

    monkeypatch.setattr(skips, "gathering", bonus)
    return lambda: bool(logged("tiled")) and all("computing" in x for x in logged("tiled"))


def assert_as_stock(fn, args, loops="cpu", max_bytes=2**17, oracle=None, tolerance=2e-5, count=3):
    """A NaN of stock JAX's may vanish."""
    fast, run = partial(bx.fast, max_bytes=max_bytes), LOOPS[loops]
    expected = quick_jit(with_gradients(oracle or fn, count))(*args)
    outside = run(jax.grad(fast(loss_of(fn)), range(count)))(*args)
    got = run(fast(with_gradients(fn, count)))(*args), outside
    got = jax.tree.map(lambda x, y: np.where(np.isnan(y), y, x), got, (expected, expected[1]))
    assert_same(got, (expected, expected[1]), tolerance)


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mask", MASKS)
def test_attention_under_a_mask(mask, way, loops, skipped):
    """A bias hides only scores that have known bounds, which jittered ones have not."""
    oracle = attention(MASKS[mask], WAYS[way])
    fn = oracle if "bias" in way else attention(MASKS[mask], WAYS[way], jittered)
    assert_as_stock(fn, arguments(), loops, oracle=oracle)
    assert skipped()


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("seed", range(24))
def test_random_masks_sizes_and_scales(seed, loops, skipped):
    """With scores of 1e5, a fill of -1e4 hides little. Two masks may leave a row nothing."""
    pick = random.Random(seed).choice
    first, second, way = (
        pick([*MASKS.values()]),
        pick([*MASKS.values()]),
        pick([*WAYS.values()][:7]),
    )
    join, fill = pick([jnp.logical_and, jnp.logical_or, None]), pick([-jnp.inf, LOWEST, -1e4, -3])

    def fn(q, k, v, ids):
        i, j, scores = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]), q @ k.mT
        if join:
            return way(scores, join(first(i, j, ids), second(i, j, ids))) @ v
        return way(jnp.where(second(i, j, ids), scores, fill), first(i, j, ids)) @ v

    with jax.enable_x64():
        sizes = pick([83, 128, 201]), pick([97, 277, 320]), pick([1, 3]), pick([4, 17])
        *arrays, ids = arguments(*sizes, scale=pick([0.5, 0.5, 70]))
        args = *(x.astype(np.float64) for x in arrays), ids
        assert_as_stock(fn, args, loops, pick([2**13, 2**15, 2**16]), tolerance=1e-6)


@pytest.mark.parametrize("loops", LOOPS)
def test_a_row_that_is_all_masked_keeps_its_uniform_weights(loops, skipped):
    _, _, v, _ = args = arguments()
    fn = attention(lambda i, j, ids: (j <= i) & (i != 77), WAYS["lowest"])
    got = LOOPS[loops](bx.fast(fn, max_bytes=2**17))(*args)
    np.testing.assert_allclose(got[:, 77], v.mean(1), atol=1e-6)
    assert skipped()


def test_a_mild_fill_hides_nothing(logged, skipped):
    fn = attention(MASKS["causal"], lambda s, mask: softmax(jnp.where(mask, s, -3)))
    assert_as_stock(fn, arguments())
    assert logged("tiled")
    assert not any("computing" in x for x in logged("tiled"))


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("way", ["-inf", "a bias", "a product"])
def test_no_nan_appears_from_behind_a_mask(way, loops, skipped):
    q, k, v, ids = arguments()
    args = q, k.at[:, -1].set(np.inf), v.at[:, -2].set(np.nan), ids
    assert_as_stock(attention(lambda i, j, _: (j <= i) & (j < 250), WAYS[way]), args, loops)


def by_flax(q, k, v, ids):
    same = nn.make_attention_mask(ids, ids, jnp.equal)
    mask = nn.combine_masks(
        nn.make_causal_mask(ids), same, nn.make_attention_mask(ids < 5, ids < 5)
    )
    return nn.dot_product_attention(q, *(jnp.repeat(x, 2, 2) for x in (k, v)), mask=mask)


SPELLINGS = {
    "causal": lambda q, k, v, _: dot_product_attention(q, k, v, is_causal=True),
    "a window": lambda q, k, v, _: dot_product_attention(q, k, v, local_window_size=(9, 4)),
    "lengths": lambda q, k, v, ids: dot_product_attention(
        q, k, v, query_seq_lengths=(ids < 4).sum(1), key_value_seq_lengths=(ids < 2).sum(1)
    ),
    "tril": lambda q, k, v, _: dot_product_attention(q, k, v, mask=jnp.tri(288, dtype=bool)),
    "cut from a longer one": lambda q, k, v, _: dot_product_attention(
        q, k, v, mask=nn.make_causal_mask(jnp.ones((1, 500)), dtype=bool)[..., :288, :288]
    ),
    "triu_indices": lambda q, k, v, _: dot_product_attention(
        q, k, v, jnp.zeros((288, 288)).at[jnp.triu_indices(288, 1)].set(-jnp.inf)
    ),
    "by NumPy": lambda q, k, v, _: dot_product_attention(q, k, v, mask=np.tri(288, dtype=bool)),
    "Flax": by_flax,
    "under vmap": jax.vmap(lambda q, k, v, _: dot_product_attention(q, k, v, is_causal=True)),
    "under checkpoint": jax.checkpoint(by_flax),
    "in a scan": lambda q, k, v, ids: lax.scan(
        lambda x, _: (by_flax(x, k, v, ids), None), q, length=2
    )[0],
}


def grouped():
    ids = np.stack([documents(288, 6), documents(328, 6)[40:]])
    return *(normal((2, 288, n, 17), seed=n + i) for i, n in enumerate((4, 2, 2))), jnp.asarray(ids)


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_grouped_heads_as_libraries_spell_them(name, loops, skipped):
    assert_as_stock(SPELLINGS[name], grouped(), loops, 2**18)
    assert skipped()


def test_bfloat16(skipped):
    *arrays, ids = grouped()
    args = *(x.astype(BF16) for x in arrays), ids
    assert_as_stock(SPELLINGS["a window"], args, "gpu", 2**16, tolerance=3e-2)
    assert skipped()


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("mask", ["causal", "documents"])
def test_a_mesh_whose_batch_and_heads_are_sharded(mask, mesh, skipped):
    def fn(q, k, v, ids):
        i = jnp.arange(q.shape[1])
        keep = (
            (ids[:, :, None] == ids[:, None])[:, None] if mask == "documents" else i[:, None] >= i
        )
        weights = softmax(jnp.where(keep, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    q, _, _, ids = grouped()
    with jax.set_mesh(mesh):
        args = (
            *(put(x, mesh, "a", None, "b") for x in (q / 3, q[:, ::-1] / 3, q + 1)),
            put(ids, mesh, "a"),
        )
        assert_as_stock(fn, args)
    assert skipped()


def test_inside_a_shard_map(skipped):
    specs = *[jax.P("a", None, "b")] * 3, jax.P("a")
    fn = jax.shard_map(by_flax, mesh=AUTO, in_specs=specs, out_specs=specs[0])
    assert_as_stock(fn, grouped())
    assert skipped()


def gaps(x):
    return jnp.arange(len(x))[:, None] - jnp.arange(len(x))


PAIRS = {
    "a band": lambda x, y: jnp.where(abs(gaps(x)) < 20, jnp.exp(-distances(x, y)), 0) @ y,
    "each pair once": lambda x, y: jnp.triu(1 / (distances(x, y) + 1), 1).sum() / 99,
    "triu_indices": lambda x, y: jnp.exp(-distances(x, y))[jnp.triu_indices(len(x), 1)].sum() / 99,
    "the nearest so far": lambda x, y: jnp.where(gaps(x) >= 0, distances(x, y), jnp.inf).min(1),
    "a banded density": lambda x, y: logsumexp(-distances(x, y), 1, where=abs(gaps(x)) < 20),
    "by time": lambda x, y: ((abs(x[:, :1] - y[:, 0]) < 0.1) * distances(x, y)).sum(0),
}


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("name", PAIRS)
def test_pairs_of_points(name, loops, logged, skipped):
    args = [normal((301, 3), seed=seed).sort(0) for seed in (1, 2)]
    assert_as_stock(PAIRS[name], args, loops, 2**16, count=2)
    assert any("computing" in x for x in logged("tiled"))


TERMS = (
    lambda x, y: distances(x, y),
    lambda x, y: jnp.tile(x, 6) @ jnp.tile(y, 6).T / 9,
    lambda x, y: jnp.tanh(x[:, :1] * y[:, 1]) - y[:, 0],
)
REDUCTIONS = (
    lambda d, keep, axis, _: jnp.where(keep, jnp.sin(d), 0).sum(axis) / 9,
    lambda d, keep, axis, _: (jnp.exp(-d) * keep).mean(axis) + keep.sum(axis),
    lambda d, keep, axis, _: jnp.where(keep, 1 + d / 999, 1).prod(axis),
    lambda d, keep, axis, _: (d * keep).max(axis),
    lambda d, keep, axis, _: (keep & (d > 3)).any(axis) * 1.0,
    lambda d, keep, axis, _: d.min(axis, where=keep, initial=99),
    lambda d, keep, axis, _: d.std(axis, where=keep),
    lambda d, keep, axis, low: jnp.where(keep, d, low).argmax(axis) * 1.0,
    lambda d, keep, axis, low: jnp.maximum(jnp.where(keep, d, low).max(axis), -9),
    lambda d, keep, axis, low: jnp.maximum(logsumexp(d + jnp.where(keep, 0, low), axis), -9),
    lambda d, keep, axis, low: (softmax(jnp.where(keep, d, low), axis) * d).sum(axis),
    lambda d, keep, axis, low: (softmax(jnp.where(keep, d, low), axis) ** 2).sum(0),
)


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("seed", range(30))
def test_random_programs_with_masks(seed, loops, skipped):
    pick = random.Random(seed).choice
    term, mask, axis = pick(TERMS), pick([*MASKS.values()]), pick([0, 1, 1, None])
    reductions, low = [pick(REDUCTIONS) for _ in range(pick([1, 1, 2]))], pick([-1e30, -999, -3])

    def fn(x, y, ids):
        keep = mask(jnp.arange(len(x))[:, None], jnp.arange(len(y)), ids)
        return [reduce(term(x, y), keep, axis, low) for reduce in reductions]

    with jax.enable_x64():
        x, y = (normal((pick([83, 256, 301]), 3), np.float64, seed + i) for i in range(2))
        args = x, y, jnp.asarray(documents(301, 6))
        assert_as_stock(fn, args, loops, pick([2**14, 2**16]), tolerance=1e-7, count=2)


def planned(mask, tokens=16_384, outside=False):
    x, ids = (
        jax.ShapeDtypeStruct((1, tokens, *rest), dtype)
        for rest, dtype in (((2, 64), "f"), ((), "i"))
    )
    loss, derive = masks.loss_of(masks.ATTENTION[mask]), partial(jax.grad, argnums=(0, 1, 2))
    return jax.jit(derive(bx.fast(loss)) if outside else bx.fast(derive(loss))), x, x, x, ids


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    ("mask", "most"), [("window", 25), ("window and sinks", 25), ("causal", 64)]
)
def test_a_mask_of_indices_is_known_when_planning(mask, most, platform, outside, logged):
    fn, *args = planned(mask, 16_001 if outside else 20_000, outside)
    fn.trace(*args).lower(lowering_platforms=(platform,))
    shares = [re.search(r"computing (\d+)% of it", line) for line in logged("tiled")]
    assert shares
    assert all(x and int(x[1]) <= most for x in shares)


def test_the_program_does_not_grow_with_the_number_of_tiles():
    small, large = (
        fn.lower(*args).as_text() for fn, *args in map(partial(planned, "window"), (8192, 65_536))
    )
    assert large.count("\n") <= 1.1 * small.count("\n")


@pytest.mark.parametrize("outside", [False, True])
def test_a_plan_says_what_is_computed_and_draws_it(outside):
    plan = bx.plan(*planned("window", outside=outside))
    assert 1 / 16 < plan.arrays[0].share < 1 / 8
    assert plan.flops < plan.stock_flops / 6
    assert re.search(r"tiled as .*, computing \d+% of it", str(plan))
    assert 32 < plan._repr_html_().split("<svg")[1].count("h1v1") <= 4 * 32


def test_a_plan_cannot_know_what_data_hides():
    plan = bx.plan(*planned("documents"))
    assert (plan.arrays[0].share, round(plan.flops / plan.stock_flops, 1)) == (1, 1)
    assert "computing what the masks leave" in str(plan)
