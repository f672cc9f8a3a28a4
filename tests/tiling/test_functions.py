"""No function of JAX's that works element by element stops the tiles, in any version of JAX."""

import inspect
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import broadax as bx
from broadax._compat import HIGH_LEVEL_PRIMITIVE
from broadax._jaxpr.primitives import ABSENT, primitive
from tests.tiling.cases import X, Y, assert_as_stock, assert_same, tiled

SHAPE = 2003, 2011
POINTS = [jax.ShapeDtypeStruct((n, 16), jnp.float32) for n in SHAPE]

STOPS = {
    "gcd",
    "lcm",
    "betaincinv",
    "gammaincinv",
    "gammainccinv",
    "exp1",
    "expi",
    "expn",
    "hyp1f1",
}
"""The functions that do. Each iterates on its whole argument until all elements have converged."""
if jax.__version_info__ < (0, 12):  # where these hold loops over long polynomials
    STOPS |= {"dawsn", "erfcx", "fresnel", "sici", "wofz"}
NOT_ELEMENTWISE = {"dot_product_attention", "flip", "isin", "take"}
CONSTANT = {"empty_like", "imag", "iscomplex", "isreal", "ones_like", "zeros_like"}
"""These do not read a real matrix, so nothing is left to tile."""


def elementwise_in(module):
    """Each function that takes one to three matrices of floats or integers, and keeps any shape."""
    for name, fn in sorted(vars(module).items()):
        if name.startswith("_") or inspect.isclass(fn) or not callable(fn) or "print" in name:
            continue
        forms = [(n, dtype) for dtype in (jnp.float32, jnp.int32) for n in (1, 2, 3)]
        for count, dtype in forms:

            def call(x, fn=fn, count=count, dtype=dtype):
                return jax.tree.leaves(fn(*[(x + i).astype(dtype) for i in range(count)]))[0]

            if all(shape_of(call, shape) == shape for shape in ((5, 7), (), (3, 1, 2))):
                yield name, call
                break


def shape_of(fn, shape):
    try:
        return jax.eval_shape(fn, jax.ShapeDtypeStruct(shape, jnp.float32)).shape
    except Exception:
        return None


def is_tiled(fn):
    """Nothing is compiled. Whatever is no tile shows in the lowered program."""
    text = jax.jit(bx.fast(fn, max_bytes=2**20)).lower(*POINTS).as_text()
    return f"{SHAPE[0]}x{SHAPE[1]}x" not in text


@pytest.mark.slow
@pytest.mark.parametrize("module", [jnp, jax.nn, jax.scipy.special], ids=lambda x: x.__name__)
def test_each_elementwise_function_between_a_matmul_and_a_reduction(module):
    with warnings.catch_warnings(action="ignore"):  # some are deprecated
        functions = dict(elementwise_in(module))
        stops = {
            name
            for name, fn in functions.items()
            if not is_tiled(lambda x, y, fn=fn: fn(jnp.einsum("ik,jk->ij", x, y)).sum(1))
        }
    assert len(functions) > 20
    assert stops - NOT_ELEMENTWISE - CONSTANT - STOPS == set()


@pytest.mark.parametrize("fn", [lambda s: jnp.ldexp(s, 2), lambda s: jnp.frexp(s)[0]])
def test_a_high_level_function_and_its_derivative(fn, logged):
    assert_as_stock(lambda x, y: fn(x @ y.T).sum(1), X, Y)
    assert not [message for message in logged("not tiled") if "[53, 47]" in message]


def test_a_high_level_einsum_is_a_matmul():
    if "Einsum" in ABSENT:
        pytest.skip("this JAX has none")
    hijax = inspect.getmodule(primitive("Einsum"))

    def loss(x, y):
        return jax.nn.logsumexp(hijax.einsum("ik,jk->ij", x, y), 1).sum()

    assert is_tiled(loss)
    assert is_tiled(jax.grad(loss))
    assert_as_stock(loss, X, Y)


class Steeper(HIGH_LEVEL_PRIMITIVE):
    """A sine whose derivative is not that of its expansion."""

    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return jnp.sin(x)

    def jvp(self, primals, tangents):
        return self(*primals), 3 * tangents[0]


class Backwards(Steeper):
    def vjp_fwd(self, _, x):
        return self(x), None

    def vjp_bwd_retval(self, _, cotangent):
        return (5 * cotangent,)


def through(kind, x, y):
    return kind(jax.typeof(s := x @ y.T))(s).sum()


def test_a_high_level_primitive_of_the_users_keeps_its_rules():
    assert is_tiled(partial(through, Steeper))
    slopes = [jax.jvp(f(partial(through, Steeper)), (X, Y), (X, Y)) for f in (tiled, jax.jit)]
    assert_same(*slopes)
    assert_same(*(jax.grad(f(partial(through, Backwards)))(X, Y) for f in (tiled, jax.jit)))


def test_custom_derivatives_with_the_upgrade_flags_on(upgraded):
    def loss(x, y):
        return jax.nn.softplus(jax.nn.relu(x @ y.T)).mean()

    assert is_tiled(loss)
    assert is_tiled(jax.grad(loss))
    assert_as_stock(loss, X, Y)
