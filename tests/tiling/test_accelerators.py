"""The loops that a GPU or a TPU gets: their values, on the CPU, and their plans as data."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax

import broadax as bx
from benchmarks import pairwise
from broadax._arrays.reductions import group_for, peak_and_weight, top_k_by_groups
from broadax._tiling.ir import loops
from broadax._tiling.schedule import choosing, sizing
from tests.oracles import AUTO, BF16, EXPLICIT, error, normal, put, wide
from tests.tiling import heads
from tests.tiling.cases import (
    PROGRAMS,
    X,
    Y,
    assert_same,
    density,
    distances,
    forces,
    kernel,
    loss_of,
)
from tests.tiling.rounding import as_on_a_gpu, jittered
from tests.tiling.test_planner import schedule_of
from tests.tiling.test_reducers import REDUCTIONS, with_odd_scores

both = partial(jax.value_and_grad, argnums=(0, 1))


@pytest.fixture
def told(caplog, monkeypatch):
    """Gives the schedules so far, as text. Short rows are treated as long ones are."""
    monkeypatch.setattr(sizing, "FUSED_SOFTMAX", 8)
    caplog.set_level("DEBUG", "broadax.fast")
    return lambda: "".join(x for x in caplog.messages if x.startswith("schedule"))


@pytest.fixture
def sweeps():
    with mock.patch.object(
        choosing, "faster_of", lambda *two: min(two[::-1], key=lambda x: x.flaws)
    ):
        yield


def assert_gradients(loss, *args, max_bytes=4096, tolerance=2e-5, stock=None):
    fast, expected = partial(bx.fast, max_bytes=max_bytes), jax.jit(both(stock or loss))(*args)
    for fn in fast(both(loss)), both(fast(loss)):
        assert_same(as_on_a_gpu(fn)(*args), expected, tolerance)


SWEPT = {
    **{name: PROGRAMS[name] for name in ("Chamfer", "density", "forces", "both axes", "nearest")},
    **{name: PROGRAMS[name] for name in ("by matmuls", "any and all")},
    "each pair once": lambda x, y: jnp.triu(kernel(x, y), 1).sum(1),
    "logsumexp": lambda x, y: logsumexp(-distances(x, y), 1),
    "a product": lambda x, y: (1 + jnp.tanh(distances(x, y)) / 9).prod(1) * x[:, 0],
}


@pytest.mark.parametrize("features", [3, 1, 8])
@pytest.mark.parametrize("name", SWEPT)
def test_a_sweep_is_one_reduction(name, features, told, sweeps):
    x, y = (normal((n, features), seed=n) / features**0.5 for n in (53, 47))
    assert_gradients(loss_of(SWEPT[name]), x, y, max_bytes=2048)
    assert "in a sweep of 1 fold" in told() or name in ("both axes", "a product")


@pytest.mark.parametrize("max_bytes", [2**12, 2**9])
def test_equal_distances_share_a_gradient_in_a_sweep(max_bytes, told, sweeps):
    """With the smaller bound, the last tile of a row overlaps the one before."""
    assert_gradients(PROGRAMS["Chamfer"], np.round(X), np.round(Y), max_bytes=max_bytes)
    assert "count of min" in told()


def test_a_sweep_in_float64(told, sweeps):
    with jax.enable_x64():
        assert_gradients(loss_of(forces), wide(X), wide(Y), tolerance=1e-12)
    assert "in a sweep" in told()


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("name", ["Chamfer", "forces", "logsumexp"])
def test_a_sweep_on_a_mesh(name, mesh, told, sweeps, logged):
    x, y = put(normal((52, 3), seed=1), mesh, "a"), put(normal((48, 3), seed=2), mesh, "b")
    assert_gradients(loss_of(SWEPT[name]), x, y, max_bytes=600)
    assert logged("tiled")


@pytest.mark.parametrize("max_bytes", [2**14, 2**12], ids=["whole rows", "cut rows"])
@pytest.mark.parametrize("name", ["logsumexp", "by hand", "a weighted mean", "top_k", "picked"])
def test_rows_that_are_masked_or_not_finite(name, max_bytes, told):
    def fn(q, keys):
        return REDUCTIONS[name](with_odd_scores(q, keys))

    args = normal(6), normal(1009, seed=1)
    with jax.disable_jit():
        expected = fn(*args)
    results = as_on_a_gpu(bx.fast(fn, max_bytes=max_bytes))(*args)
    for got, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(np.delete(got, 3, 0), np.delete(wanted, 3, 0), 1e-5, 1e-5)
        assert np.isnan(got[3]).any() >= np.isnan(wanted[3]).any()
    assert "nest" in told()


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_a_maximum_and_its_weight_from_one_reduction(scale):
    x = np.sort(normal((7, 300)) * np.float32(scale))
    x[1], x[2, :200], x[3, 5], x[4] = -np.inf, -np.inf, np.inf, x[4, 0]
    peak, weight = peak_and_weight(x, [1])
    np.testing.assert_array_equal(peak, x.max(1))
    shift = np.where(np.isfinite(peak), wide(peak), 0)[:, None]
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(weight, np.exp(wide(x) - shift).sum(1), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, BF16, jnp.int32, jnp.uint16])
@pytest.mark.parametrize(("size", "k"), [(4099, 7), (128, 1), (20_000, 40)])
def test_top_k_by_groups_has_the_order_of_top_k(size, k, dtype):
    x = abs(np.round(3 * np.array(normal((9, size))))).astype(dtype)
    x[0], x[1, -k:] = 1, 99
    if jnp.issubdtype(dtype, jnp.floating):
        x[2], x[3], x[4], x[5] = -x[2], -np.inf, -np.nan, np.where(x[5] > 2, 0.0, -0.0)
        x[6, ::97], x[7, -1], x[8, 50:] = np.nan, np.inf, -np.nan
    got = top_k_by_groups(jnp.asarray(x), k, group_for(size, k, x.dtype), partial(lax.top_k, k=k))
    for ours, theirs in zip(got, lax.top_k(x, k), strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


RANKINGS = {
    "top_k": lambda s: lax.top_k(s, 3),
    "argsort": lambda s: jnp.argsort(-s, 1)[:, :3],
    "the end of a sort": lambda s: (jnp.sort(s)[:, -2:], jnp.argsort(s)[:, -2:]),
    "approx_min_k": lambda s: lax.approx_min_k(s, 3)[0],
}


@pytest.mark.parametrize("where", [None, AUTO, EXPLICIT], ids=["one", "automatic", "explicit"])
@pytest.mark.parametrize("name", RANKINGS)
def test_a_ranking_sorts_no_whole_row(name, where, told):
    def fn(q, keys):
        return RANKINGS[name](q @ keys.T)

    q, keys = np.round(normal((24, 5))), np.round(normal((2003, 5), seed=1))
    args = (put(q, where, "a"), put(keys, where)) if where else (q, keys)
    assert_same(as_on_a_gpu(bx.fast(fn, max_bytes=2**16))(*args), jax.jit(fn)(q, keys), 0)
    assert "= top_k(" in told()


def by_rows(h, w, labels, mode=None):
    rows = jnp.arange(len(labels))[:, None], jnp.arange(labels.shape[1])
    return jnp.nan_to_num(log_softmax(h @ w.T).at[(*rows, labels)].get(mode=mode)).sum()


def along_an_axis(h, w, labels, mode):
    scores = (h @ w.T).astype(jnp.float32) / 3
    return jnp.nan_to_num(jnp.take_along_axis(scores - 1, labels[..., None], -1, mode)).sum()


HEADS = {
    **{head.__name__: head for head in heads.HEADS},
    **{f"by rows, {x}": partial(by_rows, mode=x) for x in (None, "clip", "fill")},
    **{f"along an axis, {x}": partial(along_an_axis, mode=x) for x in ("clip", "fill")},
}


@pytest.mark.parametrize("max_bytes", [2**15, 2**11])
@pytest.mark.parametrize("name", HEADS)
def test_a_head(name, max_bytes, told):
    labels = np.arange(3 * 37, dtype=np.int32).reshape(3, 37) * 7 % 211
    if "," in name:
        labels[0, :4] = -1, 211, 900, -900
    h, w = normal((3, 37, 9)), normal((211, 9), seed=1)
    assert_gradients(partial(HEADS[name], labels=labels), h, w, max_bytes=max_bytes)
    assert "nest" in told()


GRID = tuple(np.float32(np.random.default_rng(n).integers(-40, 40, (n, 12))) for n in (1001, 1100))
HALF = np.arange(1001)[:, None] < np.arange(1100) // 2
APART = {
    "cold": lambda s: sum(logsumexp(s * 2.0**20, i).sum() for i in (0, 1)) / 2**20,
    "masked tiles": lambda s: sum(
        logsumexp(jnp.where(HALF, -jnp.inf, s / 99), i).sum() for i in (0, 1)
    ),
    "Chamfer": lambda s: s.min(0).sum() + s.max(1).sum(),
}


@pytest.mark.parametrize("max_bytes", [2**20, 2**18], ids=["whole rows", "cut twice"])
@pytest.mark.parametrize("name", APART)
def test_rounds_apart_may_each_round_in_their_own_way(name, max_bytes, told):
    def loss(rounding, x, y):
        return APART[name](rounding(x @ y.T))

    ours, stock = partial(loss, jittered), partial(loss, jnp.array)
    assert_gradients(ours, *GRID, max_bytes=max_bytes, tolerance=1e-4, stock=stock)
    assert "rounds apart" in told()


@pytest.mark.parametrize("extreme", [lambda d, i: logsumexp(d * 2.0**40, i) / 2.0**40, jnp.max])
def test_near_ties_share_a_whole_gradient_between_two_loops(extreme, told):
    """One bit decides which elements are the largest, and each loop decides that anew."""

    def loss(shifts, x, y):
        d = jittered(1 + 2.0**-23 * jnp.round(x @ y.T / 2000) + shifts)
        return extreme(d, 0).sum() + 0 * extreme(d, 1).sum()

    def both_shifts(x, y):
        def total(columns, rows):
            return loss(columns + rows[:, None], x, y)

        return jax.grad(total, (0, 1))(jnp.zeros(len(y)), jnp.zeros(len(x)))

    columns, rows = as_on_a_gpu(bx.fast(both_shifts, max_bytes=2**20))(*GRID)
    assert "rounds apart" in told()
    np.testing.assert_allclose(columns, 1, 1e-5)
    assert rows.sum() == pytest.approx(len(columns), 1e-5)


@pytest.mark.parametrize("mesh", [None, AUTO, EXPLICIT], ids=["one", "automatic", "explicit"])
def test_a_two_sided_loss_in_bfloat16(mesh, told):
    def loss(a, b):
        scores = lax.reduce_precision((a @ b.T).astype(jnp.float32), 8, 7)  # the CPU might not
        return sum(logsumexp(scores, i).sum() for i in (0, 1))

    a, b = (normal((n, 16), seed=n).astype(BF16) for n in (1200, 1100))
    args = (put(a, mesh, "a"), put(b, mesh)) if mesh else (a, b)
    got, stock = as_on_a_gpu(bx.fast(both(loss), max_bytes=2**20))(*args), jax.jit(both(loss))(a, b)
    exact = jax.jit(both(loss))(a.astype(np.float32), b.astype(np.float32))
    for ours, theirs, true in zip(*map(jax.tree.leaves, (got, stock, exact)), strict=True):
        assert error(ours, true) <= 2 * error(theirs, true) + 1e-3
    assert "rounds apart" in told()


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("max_bytes", [None, 2**31, 2**20])
@pytest.mark.parametrize("name", ["Chamfer", "softmax both ways", "density", "attention"])
def test_the_host_never_waits(name, max_bytes, platform):
    """Each loop compares its counter with a constant, and there is no branch."""
    points = shaped(100_000, 3, dtype=np.float32)
    fn = bx.fast(jax.grad(loss_of(PROGRAMS[name]), (0, 1)), max_bytes=max_bytes)
    text = lowered_for(platform, fn, points, points)
    conditions = re.findall(r"^ *cond \{\n(.*?)\} do \{", text, re.M | re.S)
    assert len(conditions) == text.count("stablehlo.while") > 0
    assert all(
        re.findall(r"stablehlo\.(\w+)", x) == ["constant", "compare", "return"] for x in conditions
    )
    assert "stablehlo.case" not in text


def test_one_export_for_a_gpu_and_a_tpu_has_the_loops_of_each():
    points, fn = shaped(100_000, 3, dtype=np.float32), jax.jit(bx.fast(forces))
    assert "complex<f64>" not in lowered_for("tpu", fn, points, points)
    text = jax.export.export(fn, platforms=("tpu", "cuda"))(points, points).mlir_module()
    assert "complex<f64>" in text
    assert text.count("stablehlo.while") > lowered_for("cuda", fn, points, points).count(
        "stablehlo.while"
    )


def matmuls_of(schedule):
    """How often each element of the logits' three matmuls is computed, in all."""
    nests = (x for x in schedule.steps if isinstance(x, loops.Nest))
    places = (x for nest in nests for x in loops.places_in(nest.steps))
    jobs = (
        x for x in places if not isinstance(x.step, loops.Loop) and x.step.op.name == "dot_general"
    )
    return sum(x.runs / np.prod([dim.tiles(n) for dim, n in x.sizes.items()]) for x in jobs)


@pytest.mark.parametrize("head", [heads.plain, heads.masked_and_capped, heads.smoothed])
@pytest.mark.parametrize(
    ("tokens", "width", "words"),
    [((8192,), 2304, 256_000), ((3000,), 1024, 524_288), ((7, 4999), 4096, 200_019)],
)
def test_a_head_has_three_matmuls_at_any_vocabulary(head, tokens, width, words):
    shapes = shaped(*tokens, width), shaped(words, width), shaped(*tokens, dtype=np.int32)
    assert matmuls_of(schedule_of(both(head), *shapes, platform="cuda")) == 3


@pytest.mark.parametrize(("tokens", "is_tiled"), [(2560, False), (4096, False), (8192, True)])
def test_a_head_is_left_alone_where_its_total_takes_what_tiles_save(tokens, is_tiled):
    shapes = shaped(tokens, 4096), shaped(131_072, 4096), shaped(tokens, dtype=np.int32)
    decision, *_ = schedule_of(both(heads.plain), *shapes, platform="cuda").decisions
    assert (decision.tile is not None) == is_tiled
    assert is_tiled or "float32 total" in decision.cause


@pytest.mark.parametrize(("tokens", "is_tiled"), [(5120, False), (6144, True)])
def test_with_the_derivative_outside_only_memory_pays_for_a_fourth_matmul(tokens, is_tiled):
    """Stock JAX takes six bytes for each logit, which is 4 GiB at 5,461 tokens."""
    shapes = shaped(tokens, 1024), shaped(131_072, 1024), shaped(tokens, dtype=np.int32)
    text = lowered_for("cuda", both(bx.fast(heads.plain)), *shapes)
    assert text.count("stablehlo.while") == 2 * is_tiled


def test_a_function_of_a_logsumexp_costs_no_pass_of_its_own():
    def loss(h, w, labels):
        total = logsumexp(logits := h @ w.T, -1, keepdims=True)
        return (total**2).sum() - (
            jax.nn.one_hot(labels, len(w), dtype=BF16) * (logits - total)
        ).sum()

    shapes = shaped(32_768, 1024), shaped(131_072, 1024), shaped(32_768, dtype=np.int32)
    assert lowered_for("cuda", both(bx.fast(loss)), *shapes).count("stablehlo.dot_general") == 4


FUSED = {
    "the nearest": (lambda x, y: distances(x, y).argmin(1), 3, True),
    "the nearest, in 64 dimensions": (lambda x, y: distances(x, y).argmin(1), 64, True),
    "a sum in 15 dimensions": (density, 15, True),
    "a sum in 16 dimensions": (density, 16, False),
    "both minima": (PROGRAMS["Chamfer"], 3, True),
    "forces": (forces, 3, False),
    "a mixture": (lambda x, y: pairwise.mixture(jnp, x, -x, y), 3, False),
    "a lookup": (lambda x, y: y[:9, 0][distances(x, y).astype(int)].sum(1), 3, False),
    "a softmax times an array": (lambda x, y: softmax(-distances(x, y)) @ y, 3, False),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_a_gpu_fuses_whole_is_left_to_it(name):
    fn, features, is_fused = FUSED[name]
    (decision,) = schedule_of(fn, *[(100_000, features)] * 2, platform="cuda").decisions
    assert (decision.tile is None and "XLA fuses it" in decision.cause) == is_fused
    assert schedule_of(fn, *[(100_000, features)] * 2, platform="cuda", max_bytes=2**30).tilings


def test_a_mask_that_both_sides_share_does_not_stop_the_tiles():
    def loss(a, b):
        scores, labels = a @ b.T, jnp.eye(len(a))
        return sum((labels * log_softmax(x)).sum() for x in (scores, scores.T))

    assert schedule_of(both(loss), *[(49_152, 512)] * 2, platform="cuda").decisions[0].tile
    assert_gradients(loss, normal((90, 7)), normal((90, 7), seed=1), max_bytes=2**13)


@pytest.mark.optimised
@pytest.mark.parametrize("steps", [lambda d: (d + 0.1 + 0.7) / 1e-6, lambda d: d * 0.3 * 1.7 + 0.1])
def test_a_picked_element_has_the_bits_that_it_has_in_its_tile(steps):
    def matches(x, y):
        d = steps(x @ y.T)
        return (d == jnp.take_along_axis(d, d.argmax(1, keepdims=True), 1)).sum(1)

    args = normal((300, 9)), normal((200, 9), seed=1)
    np.testing.assert_array_equal(as_on_a_gpu(bx.fast(matches, max_bytes=2**17))(*args), 1)
