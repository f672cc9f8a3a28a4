"""Reductions of windows, and of differences of shifted slices."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import broadax as bx
from benchmarks.idioms import IMAGES, total_variation
from tests.oracles import examples, normal, scratch
from tests.tiling.cases import assert_as_stock, most_scratch

IMAGE = jax.ShapeDtypeStruct((2000, 2000), jnp.float32)


@pytest.mark.parametrize("name", IMAGES)
def test_an_idiom_has_stock_values_and_little_scratch(name):
    def fn(image):
        return IMAGES[name](image, None)

    assert_as_stock(fn, normal((31, 40)), fast=partial(bx.fast, max_bytes=2**15), tolerance=1e-4)
    assert most_scratch(fn, IMAGE) < 2**28


@pytest.mark.slow
@examples(10)
@given(st.data())
def test_windows_with_hops_dilation_and_flips(data):
    shape = data.draw(st.lists(st.integers(9, 23), min_size=1, max_size=3))
    axes = tuple(data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, 2))])
    sizes, steps, dilations = (
        tuple(data.draw(st.integers(*limits)) for _ in axes) for limits in ((3, 5), (1, 3), (1, 2))
    )
    flipped = data.draw(st.sampled_from([None, 0, -1]))
    reduced = data.draw(st.sampled_from([-1, 0, None]))
    fast = partial(bx.fast, max_bytes=data.draw(st.sampled_from([64, 700, 4000])))

    def fn(x):
        windows = bx.view(x).sliding_window(sizes, axes, step=steps, dilation=dilations)
        windows = (windows if flipped is None else windows.flip(flipped)).materialize()
        weights = lax.broadcasted_iota(x.dtype, windows.shape, windows.ndim - 1)
        return jnp.sin(windows + weights).sum(reduced), windows.max(reduced)

    with jax.enable_x64():
        assert_as_stock(fn, normal(shape, float), fast=fast, tolerance=1e-9)


def test_without_fast_windows_take_no_more_than_two_vmaps():
    def by_vmaps(x):
        def std(i, j):
            return lax.dynamic_slice(x, (i, j), (15, 15)).std()

        places = jnp.arange(len(x) - 14)
        return jax.vmap(jax.vmap(std, (None, 0)), (0, None))(places, places)

    image = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    ours = scratch(lambda x: bx.sliding_window_view(x, (15, 15)).std((2, 3)), image)
    assert ours <= 1.05 * scratch(by_vmaps, image)


def test_shifted_slices_are_not_stored():
    image = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    assert scratch(bx.fast(total_variation), image, None) < 4096**2 * 4 / 3
