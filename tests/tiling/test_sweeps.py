"""Sweeps, which accumulate on the CPU, and the choice between them, tiles and doing nothing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import logsumexp, softmax

import broadax as bx
from benchmarks import pairwise
from benchmarks.prices import forced
from tests.oracles import BF16, error, normal, scratch, wide
from tests.tiling import programs
from tests.tiling.cases import PROGRAMS, assert_same, distances, kernel, loss_of

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has sweeps")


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


PAIRINGS = {"differences": distances, "a matmul": lambda x, y: (y**2).sum(1) - 2 * x @ y.T}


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


def shapes_of(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def test_many_pairs_are_swept_and_so_take_little_scratch():
    args = shapes_of((6000, 3), (6000, 3))
    assert scratch(bx.fast(lambda x, y: kernel(x, y).sum(1)), *args) < 2**21


def test_what_the_library_fuses_whole_is_left_alone():
    gradient = jax.grad(pairwise.loss_of(partial(pairwise.attention, jnp)))
    plan = bx.plan(gradient, *shapes_of(*[(8, 2048, 64)] * 3))
    assert "faster stored" in plan.arrays[0].reason


@pytest.mark.parametrize("fn", [partial(logsumexp, axis=1), lambda s: softmax(s).max(0)])
def test_over_a_gibibyte_memory_comes_first(fn):
    assert scratch(bx.fast(lambda a, b: fn(a @ b.T)), *shapes_of(*[(20_000, 512)] * 2)) < 2**28
