"""What the manual's limits say of sparse arrays and `jet`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet, sparse

import broadax as bx
from tests.oracles import BF16, normal

pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.mark.parametrize("fn", [bx.broadcast_to, bx.sum_to_shape, bx.sliding_window_view])
def test_a_sparse_array_is_refused_by_name(fn):
    with pytest.raises(TypeError, match=r"dense array.*BCOO.*todense"):
        fn(sparse.BCOO.fromdense(jnp.eye(3)), (3, 3))


@pytest.mark.parametrize("transform", [bx.precise, bx.fast])
def test_a_sparse_argument_gives_what_it_does_in_stock_jax(transform):
    gradient = jax.grad(lambda v, matrix: (matrix @ v).sum())
    arguments = jnp.ones(1, BF16), sparse.BCOO.fromdense(jnp.ones((1000, 1), BF16))
    np.testing.assert_array_equal(transform(gradient)(*arguments), gradient(*arguments))


def test_jet_goes_inside_fast():
    def series(fn, x):
        return jet.jet(fn, (x,), ((x, x),))[1]

    x, energy = normal(50), lambda x: jnp.cos(x[:, None] - x).sum()
    inside = bx.fast(lambda x: series(energy, x), max_bytes=1024)(x)
    np.testing.assert_allclose(inside, series(energy, x), rtol=1e-4)
    with pytest.raises(KeyError, match="broadax_fast"):
        series(bx.fast(energy), x)
