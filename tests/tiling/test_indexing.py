"""Gathers, scatters, triangles and rankings, as `benchmarks.idioms` has them and at their edges."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import broadax as bx
from benchmarks.idioms import NO_GRADIENT, PAIRS, bins
from tests.oracles import BF16, error, normal, scratch, wide
from tests.tiling.cases import (
    X,
    Y,
    assert_as_stock,
    assert_same,
    distances,
    kernel,
    largest_array,
    points,
    tiled,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in PAIRS if x not in ("nested loops", "cg")])
def test_an_idiom_has_stock_values_and_little_scratch(name):
    """`test_loops.py` has the other two."""
    fn, large = PAIRS[name], [points(40_000)] * 2
    with jax.enable_x64():
        x, y = (normal((67, 3), np.float64, seed) for seed in (1, 2))
        if name in NO_GRADIENT:
            assert_same(tiled(fn)(x, y), jax.jit(fn)(x, y), 1e-9)
        else:
            assert_as_stock(fn, x, y, tolerance=1e-9)
    if name in NO_GRADIENT:
        assert scratch(bx.fast(fn), *large) < 2**28
    else:
        assert largest_array(fn, *large) < 2**26


@pytest.mark.parametrize("mode", ["clip", "drop", "fill"])
@pytest.mark.parametrize("method", ["add", "subtract", "max", "min", "multiply", "get"])
def test_indices_that_are_negative_or_out_of_bounds(method, mode, logged):
    def fn(x, y):
        at = (1 + x[:9, 0] / 9).at[bins(x, y) - 12]
        if method == "get":
            return at.get(mode=mode, fill_value=2).sum(0)
        return getattr(at, method)(1 + kernel(x, y) / 999, mode=mode)

    assert_same(tiled(fn)(X, Y), fn(X, Y))
    assert logged("tiled")


def test_rows_that_two_tiles_share_are_counted_once():
    def fn(x, y):
        return jnp.bincount(bins(x, y).ravel(), length=99)

    for max_bytes in 1, 2000, 9000:
        np.testing.assert_array_equal(bx.fast(fn, max_bytes=max_bytes)(X, Y), fn(X, Y))


def test_a_bin_counts_past_what_float32_adds_one_by_one():
    """Stock JAX stops at 2**24."""
    x = jnp.zeros((5000, 1))
    counts, _ = bx.fast(lambda x: jnp.histogram(distances(x, x), jnp.float32([-1, 1, 2])))(x)
    assert counts.tolist() == pytest.approx([len(x) ** 2, 0], rel=1e-6)


def test_a_narrow_table_is_added_up_in_float32():
    def fn(a, b):
        return (
            jnp.zeros(2, a.dtype).at[(a[:, None] > b).astype(int)].add(jnp.maximum(a[:, None], b))
        )

    a, b = abs(normal(500, BF16)), abs(normal(300, BF16, 1))
    pairs, above = np.maximum.outer(wide(a), wide(b)), np.greater.outer(wide(a), wide(b))
    assert error(tiled(fn)(a, b), [pairs[~above].sum(), pairs[above].sum()]) < 2**-8


def test_a_function_that_is_applied_at_indices():
    def fn(x, y):
        return kernel(x, y).at[np.array([0, 50, 0]), np.array([3, 46, 3])].apply(jnp.cos).sum(1)

    assert_same(tiled(fn)(X, Y), fn(X, Y))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_among_equal_edges_and_for_a_nan(side, logged):
    def fn(x, y):
        return jnp.searchsorted(jnp.float32([0, 1, 1, 1, 2, 5, 5]), distances(x, y), side).sum(1)

    x, y = X.round().at[3, 0].set(jnp.nan), Y.round()
    np.testing.assert_array_equal(tiled(fn)(x, y), fn(x, y))
    assert logged("tiled")


def test_an_index_that_is_only_repeated_is_looked_up_once():
    def fn(x, y):
        places = jnp.broadcast_to(x.argmax(1)[:, None], (len(x), len(y)))
        return (y[0][places] * kernel(x, y)).sum(1)

    assert_as_stock(fn, X, Y)
    text = jax.jit(bx.fast(fn)).lower(points(40_000), points(40_000)).as_text()
    (result,) = re.findall(r"stablehlo.gather.* -> tensor<(.*)xf32>", text)
    assert "1" in result.split("x")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("indices", "offset"), [(jnp.triu_indices, -9), (jnp.triu_indices, 20), (jnp.tril_indices, -1)]
)
def test_reductions_over_a_triangle(indices, offset):
    def fn(x, y):
        i, j = indices(len(x), offset, len(y))
        picked = distances(x, y)[i, j]
        return (
            picked.std(),
            picked.min(),
            jnp.sin(x[i] * y[j]).max(0),
            jnp.zeros(9).at[j].add(picked),
        )

    assert_as_stock(fn, X, Y)
    assert scratch(bx.fast(fn), points(20_000), points(19_000)) < 2**27


@pytest.mark.slow
@pytest.mark.parametrize("by_list", [False, True])
def test_a_pair_outside_the_triangle_gives_no_nan(by_list):
    """A point's distance to itself has no derivative, and its inverse is infinite."""

    def fn(x):
        i, j = jnp.triu_indices(len(x), 1)
        squares = ((x[i] - x[j]) ** 2).sum(-1) if by_list else distances(x, x)[i, j]
        return (1 / jnp.sqrt(squares)).mean()

    assert_as_stock(fn, X)
    assert largest_array(fn, points(20_000)) < 2**25


BY_PLACE = {
    "argmin": lambda pairs: pairs.argmin() / 9,
    "a slice": lambda pairs: pairs[5:50].sum(),
    "an index": lambda pairs: pairs[np.array([3, 700])],
    "a count": lambda pairs: (pairs * jnp.arange(len(pairs))).mean(),
    "stored weights": lambda pairs: pairs @ np.sin(np.arange(len(pairs), dtype=np.float32)),
    "cumsum": lambda pairs: pairs.cumsum().mean(),
    "flipped": lambda pairs: (pairs * pairs[::-1]).mean(),
    "median": jnp.median,
    "returned": lambda pairs: pairs,
    "top_k": lambda pairs: lax.top_k(pairs, 3)[0],
}


@pytest.mark.parametrize("name", BY_PLACE)
def test_pairs_whose_places_matter_stay_in_their_list(name):
    assert_as_stock(lambda x: BY_PLACE[name](distances(x, x)[jnp.triu_indices(len(x), 1)]), X)


def test_two_triangles_of_one_size():
    def fn(x):
        k = jnp.sin(x[:, None, 0] - x[:, 1])
        return (k[jnp.triu_indices(len(x), 1)] * k[jnp.tril_indices(len(x), -1)]).sum()

    assert_as_stock(fn, X)


def ends(d, cut, **options):
    return cut(jnp.argsort(d, 1, **options)), cut(jnp.sort(d, 1, **options))


RANKINGS = {
    "the first": partial(ends, cut=lambda a: a[:, :5]),
    "all but the first": partial(ends, cut=lambda a: a[:, 1:5]),
    "the last": partial(ends, cut=lambda a: a[:, -5:]),
    "reversed": partial(ends, cut=lambda a: a[:, ::-1][:, :5:2]),
    "descending": partial(ends, cut=lambda a: a[:, :5], descending=True),
    "descending, the last": partial(ends, cut=lambda a: a[:, -3:], descending=True),
    "approx_min_k": lambda d: lax.approx_min_k(jnp.nan_to_num(d), 5)[0],
    "approx_max_k": lambda d: lax.approx_max_k(jnp.nan_to_num(d), 5, 0)[0],
}


@pytest.mark.parametrize("name", RANKINGS)
def test_a_ranking_sorts_nothing_and_keeps_ties_zeros_and_nans_in_order(name):
    def fn(a, b):
        return RANKINGS[name](jnp.round(a[:, None] * b))

    a = normal(37).at[:2].set(jnp.float32([0, 0.1]))
    b = normal(301, seed=1).at[:200:50].set(np.float32([np.nan, np.inf, -np.nan, -np.inf]))
    jax.tree.map(np.testing.assert_array_equal, tiled(fn)(a, b), fn(a, b))
    text = jax.jit(tiled(fn)).trace(a, b).lower(lowering_platforms=("cpu",)).as_text()
    assert "top_k" in text
    assert "stablehlo.sort" not in text


@pytest.mark.slow
def test_the_gradient_of_a_product_with_zeros(logged):
    def fn(a, b):
        return jnp.prod(1 + a[:, None] * b / 2, 1)

    a, b = X[:, 0].at[:2].set(1), (Y[:, 0] / 9).at[7].set(-2)
    assert fn(a, b)[0] == 0
    assert_as_stock(fn, a, b)
    assert logged("tiled")


def test_the_gradient_of_a_neighbour_list_is_cut_along_its_points():
    """The result of its scatter has as many rows as the updates, and is then read row by row."""
    fn = jax.grad(lambda x, y: jnp.sin(PAIRS["neighbour list"](x, y)).sum(), (0, 1))
    args = [jax.ShapeDtypeStruct((40_000, 3), jnp.float32)] * 2
    with jax.numpy_rank_promotion("allow"):
        assert scratch(bx.fast(fn), *args) < 4 * 40_000 * 192 * 4
