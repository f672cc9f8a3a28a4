"""Sweeps, which accumulate on the CPU, and the choice between them, tiles and doing nothing."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import logsumexp, softmax

import broadax as bx
from benchmarks import pairwise
from benchmarks.prices import forced
from broadax._compat import LIBRARY_FUSES_WRONGLY, LIBRARY_STREAMS
from broadax._cpu import tiles as cpu
from broadax._tiling.schedule import candidates
from tests.oracles import BF16, error, normal, scratch, wide
from tests.tiling import programs
from tests.tiling.cases import PROGRAMS, assert_same, distances, kernel, loss_of

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has sweeps"),
]


@pytest.fixture(autouse=True)
def _however_long_they_take_to_compile(monkeypatch):
    monkeypatch.setattr(candidates, "MAX_COMPILING", np.inf)


def swept(fn, *args, max_bytes=2**14):
    with forced("sweep") as chosen:
        result = jax.jit(bx.fast(fn, max_bytes=max_bytes))(*args)
    assert any(candidate.choice.sweeps for _, candidate in chosen)
    return result


SHAPES = {
    "square": [(211, 3), (197, 3)],
    "few centres": [(1009, 2), (7, 2)],
    "more centres": [(19, 1), (1009, 1)],
    "many features": [(131, 9), (67, 9)],
    "a batch": [(5, 131, 3), (5, 43, 3)],
}


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("name", ["density", "forces", "both axes", "Chamfer"])
def test_values_and_gradients(name, shapes):
    args = [normal(shape, seed=i) / 2 for i, shape in enumerate(SHAPES[shapes])]
    fn = jax.vmap(PROGRAMS[name]) if args[0].ndim == 3 else PROGRAMS[name]
    assert_same(swept(fn, *args), jax.jit(fn)(*args))
    gradient = jax.grad(loss_of(fn), (0, 1))
    with forced("sweep"):
        assert_same(
            jax.jit(bx.fast(gradient, max_bytes=2**14))(*args), jax.jit(gradient)(*args), 1e-4
        )


@pytest.mark.parametrize("way", ["sweep", "tile"])
@pytest.mark.parametrize("seed", range(30, 38))
def test_random_programs(seed, way):
    with jax.enable_x64(), forced(way):
        fn, args = programs.program(seed), programs.arguments(seed)
        assert_same(bx.fast(fn, max_bytes=[300, 1500][seed % 2])(*args), jax.jit(fn)(*args), 1e-8)


def test_elements_that_two_steps_share_count_once():
    def fn(x, y):
        d = distances(x, y)
        return (d < 4).sum(), (d < 1).any(0), (1 + 1 / (99 + d)).prod(1), d.max(0), jnp.log(d).T @ x

    x, y = normal((401, 3)), normal((389, 3), seed=1)
    assert_same(swept(fn, x, y, max_bytes=2**17), fn(x, y), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_a_long_sum_loses_nothing(dtype):
    x, y = jnp.linspace(1, 2, 130).astype(dtype), jnp.full(300_001, 0.1, dtype)
    got = swept(lambda x, y: (x[:, None] + y).sum(1), x, y, max_bytes=2**16)
    assert error(got, (wide(x) + wide(y[0])) * len(y)) < 3 * float(jnp.finfo(dtype).eps)


PAIRINGS = {
    "differences": distances,
    "a matmul": lambda x, y: (y**2).sum(1) - 2 * x @ y.T,
    "roots": lambda x, y: 1e5 / jnp.sqrt(distances(x, y)),
}


@pytest.mark.parametrize("features", [3, 7])
@pytest.mark.parametrize("name", PAIRINGS)
def test_an_element_cancels_its_extreme_in_another_sweep(name, features):
    def fn(x, y):
        d = PAIRINGS[name](x, y) * 0.3
        return jnp.exp((d.min(1, keepdims=True) - d) * 1e9).sum(1), (d == d.max(0)).sum(0)

    totals, counts = swept(fn, 99 * normal((301, features)), 99 * normal((277, features), seed=1))
    np.testing.assert_array_equal(totals, 1)
    np.testing.assert_array_equal(counts, 1)


def test_a_nan_reaches_a_minimum():
    x, y = normal((211, 3)), normal((197, 3), seed=1).at[150].set(np.nan)
    assert np.isnan(swept(lambda x, y: distances(x, y).min(1), x, y)).all()


@pytest.mark.parametrize("x64", [False, True])
def test_totals_of_different_kinds_share_a_loop_and_keep_their_bits(x64):
    def fn(x, y):
        d = distances(x, y)
        ranks = (d * 9).astype(jnp.int32)
        return d.min(1), -ranks.sum(1), d.argmax(1), ranks.max(1), (d > 1).all(1), (-d).max(1)

    with jax.enable_x64(x64):
        x, y = (jnp.round(4 * normal((n, 2), seed=n)).astype(float) for n in (211, 197))
        x = x.at[3].set(np.inf)
        for got, expected in zip(swept(fn, x, y), fn(x, y), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("centres", [5, 43, 1009])
@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_the_first_extreme_wins_and_a_nan_is_one(name, centres):
    def fn(x, y):
        return getattr(jnp, name)(abs(x[:, None] - y), 1)

    x = (jnp.arange(1201.0) % 11).at[7].set(np.inf).at[8].set(np.nan)
    y = jnp.round(3 * normal((centres,)))
    for each in y, y.at[-2:].set(np.nan):
        np.testing.assert_array_equal(swept(fn, x, each), fn(x, each))


def test_few_features_take_one_loop_for_all_their_totals():
    forces = bx.fast(partial(pairwise.forces, jnp))
    text = jax.jit(forces).lower(*shapes_of((6000, 3), (6000,))).compile().as_text()
    assert len(re.findall(r"= c128\[[\d,]+\]\S* fusion\(.*while/body", text)) == 1


def density(x, y, weights):
    return logsumexp(weights[:, None] - distances(x, y), 1)


def test_a_logsumexp_and_its_gradient_share_a_pass_and_an_exponential():
    step = bx.fast(jax.value_and_grad(lambda *args: (density(*args) ** 2).sum()))
    text = jax.jit(step).lower(*shapes_of((6000, 3), (5120, 3), (6000,))).as_text()
    bodies = [x for x in text.split("func.func") if re.search(r"exponential.*<\d+x6000x", x)]
    assert len(bodies) == 1
    assert len(re.findall(r"exponential.*<\d+x6000x", text)) <= cpu.MAX_FOLDS


@pytest.mark.parametrize("wrt", [0, 1, (0, 2)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e3])
def test_folded_softmaxes_on_badly_scaled_data(scale, wrt):
    def loss(x, y, weights):
        return (density(x / scale, y / scale, weights) * weights).sum()

    x, y = scale * normal((211, 3)).at[0].mul(20), scale * normal((211, 3), seed=1)
    args = x, y, 10.0 ** (4 * normal((211,), seed=2)).clip(None, 1)
    step = jax.value_and_grad(loss, wrt)
    assert_same(swept(step, *args), jax.jit(step)(*args), 1e-4)


@pytest.mark.slow
def test_a_tiny_bandwidth_is_applied_before_the_sum():
    def loss(x, y, variance):
        return (logsumexp(-distances(x, y) / variance, 1) ** 2).sum() / 20

    args = 1e-18 * normal((211, 3)), 1e-18 * normal((1997, 3), seed=1), jnp.float32(1e-37)
    expected = jax.grad(loss)(*args)
    assert error(swept(jax.grad(loss), *args), wide(expected)) < 1e-2


def test_rows_whose_maximum_is_not_finite():
    def fn(x, y, weights):
        value, pull = jax.vjp(lambda x: density(x, y, weights), x)
        return value, pull(jnp.ones_like(value))[0][3:]

    weights = jnp.zeros(211).at[:3].set(jnp.array([-np.inf, np.inf, np.nan]))
    args = normal((211, 3)), normal((197, 3), seed=1), weights
    for got, expected in zip(swept(fn, *args), fn(*args), strict=True):
        np.testing.assert_allclose(got, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("size", [1e-30, 3e38])
def test_a_softmax_weighs_values_of_any_size(size):
    x, y, v = normal((211, 3)), normal((197, 3), seed=1), jnp.full((197, 2), size)
    np.testing.assert_allclose(
        swept(lambda x, y, v: softmax(-distances(x, y)) @ v, x, y, v), size, 1e-5
    )


def test_a_maximum_that_is_taken_off_along_the_other_axis_makes_no_softmax():
    def fn(x, y):
        d = -distances(x, y)
        powers = jnp.exp(d - d.max(1)[None])
        return (powers / powers.sum(1, keepdims=True) * d).sum(1), logsumexp(d, 1)

    x, y = normal((211, 3)), normal((211, 3), seed=1)
    assert_same(swept(fn, x, y), fn(x, y), 1e-4)


def shapes_of(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def test_many_pairs_are_swept_and_so_take_little_scratch():
    args = shapes_of((6000, 3), (6000, 3))
    assert scratch(bx.fast(lambda x, y: kernel(x, y).sum(1)), *args) < 2**21


def test_what_the_library_fuses_whole_is_left_alone():
    gradient = jax.grad(pairwise.loss_of(partial(pairwise.attention, jnp)))
    plan = bx.plan(gradient, *shapes_of(*[(8, 2048, 64)] * 3))
    if LIBRARY_FUSES_WRONGLY:  # it would be given the sums' operands in memory
        assert plan.arrays[0].tiled
    else:
        assert "faster stored" in plan.arrays[0].reason


@pytest.mark.parametrize("fn", [partial(logsumexp, axis=1), lambda s: softmax(s).max(0)])
def test_over_a_gibibyte_memory_comes_first(fn):
    assert scratch(bx.fast(lambda a, b: fn(a @ b.T)), *shapes_of(*[(20_000, 512)] * 2)) < 2**28


def expanded_kernel(a, b):
    return jnp.exp(2 * a @ b.T - (a**2).sum(1)[:, None] - (b**2).sum(1)).sum(1)


@pytest.mark.parametrize(
    ("fn", "shape"), [(distances, (3000, 768)), (expanded_kernel, (32_768, 129))]
)
def test_what_stock_jax_never_holds_is_left_alone_at_any_size(fn, shape):
    plan = bx.plan(fn, *shapes_of(shape, shape))
    assert plan.arrays[0].tiled != LIBRARY_STREAMS
    assert plan.scratch < 2**27


def test_a_small_gain_is_taken_only_where_the_sums_would_be_guarded():
    def fn(x, y):
        return jnp.exp(-(((x[:, None] - y) * jnp.exp(y)) ** 2).sum(-1)).sum(1)

    plan = bx.plan(fn, *shapes_of((500, 128), (500, 128)))
    assert plan.arrays[0].tiled == LIBRARY_FUSES_WRONGLY


@pytest.mark.parametrize("reduction", [jnp.min, jnp.sum, jnp.var, logsumexp])
def test_a_slow_function_is_stored_only_where_a_sum_would_repeat_it(reduction):
    def fn(x, y):
        return reduction(jnp.cos(((x[:, None] - y) ** 2).sum(-1)), 1)

    args = shapes_of((1500, 3), (1500, 3))
    with mock.patch.object(candidates.Tiler, "why_alone", return_value=candidates.FASTER):
        ours, stock = (jax.jit(x).lower(*args).compile() for x in (bx.fast(fn), fn))
    assert ours.as_text().count(" cosine(") <= stock.as_text().count(" cosine(")
    if reduction in (jnp.min, jnp.sum):
        assert ours.memory_analysis().temp_size_in_bytes <= 1.1 * 4 * 1500**2  # one matrix


def test_a_region_that_is_left_alone_keeps_its_sums():
    def fn(x, y):
        return jnp.exp(-((x[:, :, None] - y[:, None]) ** 2).sum(0)).min(1)

    args = shapes_of((2, 16_830), (2, 1151))
    with mock.patch.object(candidates.Tiler, "why_alone", return_value=candidates.FASTER):
        assert scratch(bx.fast(fn), *args) == scratch(fn, *args)
