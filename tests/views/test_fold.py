"""`fold` and `dilation`."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export, lax
from jax.experimental import jet
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import (
    AUTO,
    BF16,
    EXPLICIT,
    assert_rounded_once,
    assert_sharded,
    collectives,
    normal,
    put,
    wide,
)


def numpy_windows(x, window, axis, step, dilation):
    for size, i, hop, gap in zip(window, axis, step, dilation, strict=True):
        x = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * gap + 1, i)[..., ::gap]
        x = np.take(x, np.arange(0, x.shape[i], hop), i)
    return x


@st.composite
def geometries(draw):
    shape = tuple(draw(st.lists(st.sampled_from([13, 8, 21, 2, 1]), min_size=1, max_size=3)))
    left, rows = list(shape), []
    for i in draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=3)):
        hop, gap = draw(st.integers(1, 6)), draw(st.integers(1, 5))
        most = (left[i] - 1) // gap + 1
        size = draw(st.integers(min(2, most), most))
        left[i] = (left[i] - (size - 1) * gap - 1) // hop + 1
        rows.append((size, i, hop, gap))
    return shape, *zip(*rows, strict=True)


@given(geometries(), st.sampled_from([jnp.float32, BF16, jnp.float16]))
def test_against_numpy(geometry, dtype):
    shape, window, axis, step, dilation = geometry
    x, spacing = normal(shape, dtype), {"step": step, "dilation": dilation}
    indices = numpy_windows(np.arange(x.size).reshape(shape), *geometry[1:])
    expected = np.asarray(x).ravel()[indices]
    np.testing.assert_array_equal(
        bx.sliding_window_view(x, window, axis, **spacing), expected, strict=True
    )
    np.testing.assert_array_equal(bx.view(x).sliding_window(window, axis, **spacing), expected)
    g = normal(indices.shape, dtype, seed=1)
    total = bx.fold(g, shape, axis, **spacing)
    assert (total.shape, total.dtype) == (shape, dtype)
    exact = np.bincount(indices.ravel(), wide(g).ravel(), x.size).reshape(shape)
    assert_rounded_once(total, exact)


@pytest.mark.parametrize(
    ("window", "step", "dilation"),
    [
        ((3, 3), (1, 1), (1, 1)),
        ((3, 2), (2, 1), (3, 5)),
        ((4, 4), (4, 5), (1, 2)),
        ((20, 17), (3, 2), (1, 1)),
        ((1, 4), (1, 5), (1, 7)),
    ],
)
def test_against_pytorch(window, step, dilation):
    torch = pytest.importorskip("torch")
    functions, x = torch.nn.functional, normal((2, 3, 29, 31))

    def as_columns(patches):
        columns = np.array(patches).transpose(0, 1, 4, 5, 2, 3)
        return torch.tensor(columns.reshape(2, 3 * np.prod(window), -1))

    patches = bx.sliding_window_view(x, window, (2, 3), step=step, dilation=dilation)
    expected = functions.unfold(torch.tensor(np.array(x)), window, dilation, 0, step)
    np.testing.assert_array_equal(as_columns(patches), expected)
    g = normal(patches.shape, seed=1)
    np.testing.assert_allclose(
        bx.fold(g, x.shape, (2, 3), step=step, dilation=dilation),
        functions.fold(as_columns(g), x.shape[2:], window, dilation, 0, step),
        atol=1e-4,
    )


def test_against_a_convolution():
    x = normal((2, 3, 15, 16))
    patches = bx.sliding_window_view(x, (3, 2), (-2, -1), step=2, dilation=(3, 4))
    expected = lax.conv_general_dilated_patches(x, (3, 2), (2, 2), "VALID", rhs_dilation=(3, 4))
    np.testing.assert_allclose(
        patches.transpose(0, 1, 4, 5, 2, 3).reshape(expected.shape), expected
    )


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_known_sums(self):
        fold = self.variant(lambda g: bx.fold(g, 7, step=2, dilation=3))
        np.testing.assert_array_equal(fold(jnp.array([[1.0, 2], [3, 4]])), [1, 0, 3, 2, 0, 4, 0])
        long = self.variant(lambda g: bx.fold(g, 1999))
        assert long(jnp.ones((1000, 1000), BF16)).max() == 1000


@pytest.mark.parametrize("dtype", [bool, jnp.uint8, jnp.int32, jnp.complex64, jnp.float8_e4m3fn])
@pytest.mark.parametrize("axes", [1, 2])
def test_dtypes_are_those_of_a_sum(dtype, axes):
    g = jnp.full((3,) * 2 * axes, 200 if dtype == jnp.uint8 else 1).astype(dtype)
    total, most = bx.fold(g, (5,) * axes), bx.sum_to_shape(g[(0,) * axes], ())
    np.testing.assert_array_equal(total[(2,) * axes], most, strict=True)


def test_operands_that_are_not_jax_arrays():
    expected = [1, 5, 4]
    assert bx.fold([[1, 2], [3, 4]], 3).tolist() == expected
    assert bx.fold(bx.view(np.array([[1, 3], [2, 4]])).transpose(), [3]).tolist() == expected


@pytest.mark.parametrize(
    ("windows", "shape", "axis"),
    [((0, 4, 2), (0, 5), 1), ((6, 0), (5,), 0), ((3,), (3,), ()), ((), (), None)],
)
def test_nothing_to_add(windows, shape, axis):
    g = normal(windows)
    expected = g if windows == shape else np.zeros(shape, np.float32)
    np.testing.assert_array_equal(bx.fold(g, shape, axis), expected, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: bx.fold(g, 7), r"\(7,\) gives windows of shape \(5, 3\), but these have .*4, 3"),
        (lambda g: bx.fold(g, 6, step=2), r"with step=2 and dilation=1, .* shape \(2, 3\)"),
        (lambda g: bx.fold(g, (4, 3)), r"have 4 axes, but these have shape \(4, 3\)"),
        (lambda g: bx.fold(g, 2), "a window of 3 does not fit axis 0, of size 2"),
        (
            lambda g: bx.fold(g, 6, dilation=3),
            "of 3, which dilation 3 spreads over 7, does not fit",
        ),
        (lambda g: bx.fold(g, 6, 1), "axis=1 is out of range"),
        (lambda g: bx.fold(g, 6, dilation=0), "dilation=0 must be one positive int"),
        (lambda g: bx.sliding_window_view(g, 2, 0, dilation=(1, 1)), "or one per window axis"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((4, 3)))


def test_bad_types():
    with pytest.raises(TypeError, match="dilation must be made of integers"):
        bx.Layout.contiguous(9).sliding_window(2, dilation=1.5)
    with pytest.raises(TypeError, match="cannot sum"):
        bx.fold(jax.random.split(jax.random.key(0), (2, 2)), 3)


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.jacrev,
        lambda f: jax.hessian(lambda g: (f(g) ** 3).sum()),
        lambda f: lambda g: jax.linear_transpose(f, g)(f(g)),
        lambda f: lambda g: jax.vmap(f, -1)(jnp.stack([g, 2 * g], -1)),
        lambda f: lambda g: jax.vmap(f)(g[None][:0]),
        lambda f: lambda g: lax.map(jax.checkpoint(f), g[None]),
        lambda f: bx.precise(jax.grad(lambda g: (f(g) ** 2).sum())),
    ],
)
def test_transformations(transform, axes):
    shape = (7,) * axes
    indices = numpy_windows(
        np.arange(7**axes).reshape(shape), [2] * axes, range(axes), [1] * axes, [3] * axes
    )
    g = normal(indices.shape)
    expected = transform(lambda g: jnp.zeros(7**axes).at[indices].add(g).reshape(shape))(g)
    got = transform(lambda g: bx.fold(g, shape, dilation=3))(g)
    chex.assert_trees_all_close(got, expected, rtol=1e-5, atol=1e-5)


def test_taylor_series():
    def fn(x):
        windows = bx.sliding_window_view(x, 3, dilation=2) ** 2
        return bx.sum_like(bx.broadcast_left(bx.fold(windows, 9, dilation=2), 2), x)

    x, v = normal(9), normal(9, seed=1)
    _, (first, second) = jet.jet(fn, (x,), ((v, 0 * v),))
    chex.assert_trees_all_close((first, second), (jax.jvp(fn, (x,), (v,))[1], 2 * fn(v)), atol=1e-5)


fold_images = partial(bx.fold, axis=(1, 2), step=(1, 2), dilation=(2, 1))
PATCHES, IMAGES = (4, 8, 5, 2, 3, 3), (4, 12, 12, 2)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_axes_that_pass_through_keep_their_sharding(mesh):
    fold, parts = partial(fold_images, shape=IMAGES), ("a", None, None, "b")
    g = put(normal(PATCHES), mesh, *parts)
    assert_sharded(fold(g), mesh, *parts)
    np.testing.assert_allclose(fold(g), fold(normal(PATCHES)), atol=1e-5)
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda g: (fold(g) ** 2).sum())
        assert collectives(gradient, g) == set()
        assert_sharded(jax.jit(gradient)(g), mesh, *parts)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("parts", [("a",), (None, "b"), (("a", "b"),)], ids=str)
@pytest.mark.parametrize("length", [998, 999])
def test_sharded_windows(mesh, parts, length):
    g, fold = normal((300, 400), BF16), partial(bx.fold, shape=length, step=2)
    assert_rounded_once(fold(put(g, mesh, *parts)), fold(g.astype(jnp.float32)))


def test_under_shard_map_and_a_sharded_vmap():
    g = normal(PATCHES)
    expected = fold_images(g, IMAGES)
    with jax.set_mesh(EXPLICIT):
        for mapped in (
            jax.vmap(lambda g: fold_images(g, IMAGES[1:], axis=(0, 1))),
            jax.shard_map(lambda g: fold_images(g, (2, *IMAGES[1:])), out_specs=P("a")),
        ):
            total = jax.jit(mapped)(put(g, EXPLICIT, "a"))
            assert_sharded(total, EXPLICIT, "a")
            np.testing.assert_allclose(total, expected, atol=1e-5)


@pytest.mark.parametrize("spec", ["b, 12, 12, c", "b, h + 8, 2 * w + 6, 2", "4, h + 8, w + 8, 2"])
def test_symbolic_sizes(spec):
    def round_trip(x):
        patches = bx.sliding_window_view(x, (3, 3), (1, 2), step=(1, 2), dilation=(2, 1))
        return fold_images(patches, x.shape)

    x = normal(IMAGES)
    program = export.export(jax.jit(round_trip))(*export.symbolic_args_specs((x,), (spec,)))
    np.testing.assert_allclose(program.call(x), round_trip(x), atol=1e-5)
