"""Each platform's way of reading gives the same values. Here they all run on this machine."""

from math import prod
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import export
from jax.sharding import PartitionSpec as P

import broadax as bx
from broadax._integers import tap_plan
from broadax._views.lowering import doubling, tpu
from broadax._views.lowering.cpu import Cpu
from broadax._views.lowering.general import General
from broadax._views.primitives import add_on, read_on
from tests.oracles import BF16, EXPLICIT, assert_rounded_once, examples, normal, put, wide

PLATFORMS = {"cpu": Cpu(), "gpu": General(), "tpu": tpu.Tpu(), "tpu in pieces": tpu.Tpu()}


@pytest.fixture(params=PLATFORMS, scope="module")
def platform(request):
    """With thresholds so low that small arrays take the ways that large ones do."""
    memory = 0 if request.param == "tpu in pieces" else tpu.FAST_MEMORY
    with (
        mock.patch.object(tpu, "FAST_MEMORY", memory),
        mock.patch.multiple(doubling, LANES=4, MANY_ROWS=8),
        mock.patch.object(tap_plan, "MAX_TAPS", 12),
    ):
        yield PLATFORMS[request.param]


def both_ways(platform, layout, base):
    return lambda x, g: (read_on(platform, x, layout, base), add_on(platform, g, layout, base))


def check(run, layout, base, dtype):
    indices = layout.offset + np.tensordot(
        np.array(layout.strides, int), np.indices(layout.shape), 1
    )
    x, g = normal(base, dtype), normal(layout.shape, dtype, seed=1)
    values, total = run(x, g)
    np.testing.assert_array_equal(values, np.asarray(x).ravel()[indices], strict=True)
    assert (total.shape, total.dtype) == (base, dtype)
    assert_rounded_once(total, np.bincount(indices.ravel(), wide(g).ravel(), x.size).reshape(base))


@st.composite
def windows(draw):
    base = draw(st.sampled_from([(301,), (2, 150), (90, 3), (23, 30), (2, 17, 19, 2)]))
    layout = bx.Layout.contiguous(base)[draw(st.sampled_from([..., np.s_[1:], np.s_[::-1]]))]
    long = [i for i, size in enumerate(base) if size > 3]
    for axis in draw(st.lists(st.sampled_from(long), min_size=1, max_size=2, unique=True)):
        size, dilation = layout.shape[axis], draw(st.sampled_from([1, 1, 2, 3, 7]))
        most = (size - 1) // dilation + 1
        window = draw(st.integers(2, min(most, 5)) | st.integers(1, most))
        step = draw(st.sampled_from([1, 2, 3, 5, 40]))
        layout = layout.sliding_window(window, axis, step=step, dilation=dilation)
    return layout, base


@st.composite
def strided(draw):
    axes = draw(st.lists(st.tuples(st.integers(1, 7), st.integers(-12, 12)), max_size=4))
    offset = draw(st.integers(0, 3)) - sum((n - 1) * s for n, s in axes if s < 0)
    stop = offset + sum((n - 1) * s for n, s in axes if s > 0)
    trailing = draw(st.sampled_from([(), (3,), (1, 2, 5)]))
    layout = bx.Layout([n for n, _ in axes], [s for _, s in axes], offset)
    return layout, (stop // prod(trailing) + 1, *trailing)


@pytest.mark.slow
@examples(60)
@given(windows() | strided(), st.sampled_from([jnp.float32, BF16]))
@example((bx.Layout((3, 50, 4), (0, 3, 1)), (151,)), BF16)
@example((bx.Layout((), ()), ()), BF16)
def test_any_layout_against_numpy(platform, case, dtype):
    check(jax.jit(both_ways(platform, *case)), *case, dtype)


CASES = [(5, 1, 1), (40, 16, 1), (3, 2, 5), (4, 4, 1), (30, 1, 2), (20, 2, 3)]


def windows_of(base, window, step, dilation):
    return bx.Layout.contiguous(base).sliding_window(window, 1, step=step, dilation=dilation)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_symbolic_sizes(platform, case):
    base = export.symbolic_shape("b, 16 * n + 64")
    layout = windows_of(base, *case)
    specs = [jax.ShapeDtypeStruct(shape, BF16) for shape in (base, layout.shape)]
    program = export.export(jax.jit(both_ways(platform, layout, base)))(*specs)
    check(program.call, windows_of((2, 96), *case), (2, 96), BF16)


def test_a_symbolic_window(platform):
    n, w = export.symbolic_shape("n, w")
    base = (2, 3 * n + w)
    layout = windows_of(base, w, 3, 1)
    specs = [jax.ShapeDtypeStruct(shape, BF16) for shape in (base, layout.shape)]
    program = export.export(jax.jit(both_ways(platform, layout, base)))(*specs)
    check(program.call, windows_of((2, 37), 7, 3, 1), (2, 37), BF16)


@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_in_shard_map(platform, case):
    local = both_ways(platform, windows_of((2, 96), *case), (2, 96))
    mapped = jax.jit(jax.shard_map(local, mesh=EXPLICIT, out_specs=P("a")))
    check(
        lambda *args: mapped(*(put(x, EXPLICIT, "a") for x in args)),
        windows_of((4, 96), *case),
        (4, 96),
        BF16,
    )


def test_an_infinity_reaches_only_its_own_element(platform):
    layout = windows_of((1, 96), 5, 2, 1)
    g = jnp.ones(layout.shape).at[0, 43, 1].set(np.inf)
    assert np.flatnonzero(~np.isfinite(add_on(platform, g, layout, (1, 96)))).tolist() == [87]
