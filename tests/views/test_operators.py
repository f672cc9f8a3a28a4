"""A view's operators against an array's: values, dtypes, errors and derivatives."""

import operator
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import broadax as bx
from tests.oracles import BF16, assert_rounded_once, exact_sum, examples, normal, pullback, wide

pytestmark = pytest.mark.usefixtures("default_promotion")

SMOOTH = ["add", "sub", "mul", "truediv", "pow", "mod", "floordiv"]
BINARY = [*SMOOTH, "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "lshift", "rshift"]
UNARY = ["neg", "pos", "abs", "invert"]
DTYPES = [jnp.float32, jnp.int32, BF16, jnp.complex64, bool, jnp.uint8, jnp.float16]
VALUES = np.array([0, -7, 2, 1, -1.5, 3])

# Each reads six elements as an array that broadcasts to (4, 3).
LAYOUTS = [
    bx.Layout(3, 1),
    bx.Layout((4, 3), (1, 1)),  # windows
    bx.Layout((4, 3), (-1, 1), 3),
    bx.Layout((4, 3), (0, 2)),  # repeats, with gaps
    bx.Layout((4, 1), (1, 0), 2),
    bx.Layout((), (), 1),
    bx.Layout((4, 3), (0, 0), 2),
]
NUMBERS = [0, 1, 2, 3, -1, -2, True, 2.0, 0.5, np.int8(2), np.int64(-1), np.float32(2), np.array(1)]
OTHERS = [
    *NUMBERS,
    1j,
    2**40,
    np.array([2, 0, -1]),
    np.array([0.5, 2, -1], np.float16),
    [0.0, -7.0, 2.0],
    (0, 1, 2),
    {0},
    {0: 1},
    None,
    "text",
    np.array(["a", "b", "c"]),
    SimpleNamespace(__jax_array__=lambda: jnp.arange(3)),
]


def as_view(base, layout):
    return bx.View(base, layout)


def as_array(base, layout):
    return base[
        layout.offset + np.tensordot(np.array(layout.strides, int), np.indices(layout.shape), 1)
    ]


def dense(result):
    return result.materialize() if isinstance(result, bx.View) else result


def outcome(op, *operands):
    try:
        return dense(op(*operands))
    except (TypeError, ValueError, OverflowError) as error:
        return type(error)


def assert_same(got, expected):
    if not isinstance(expected, jax.Array):  # an error, or the `False` of `x == None`
        assert got is expected
        return
    assert jax.typeof(got) == jax.typeof(expected)
    tolerance = 1e-5 if expected.dtype.itemsize >= 4 else 1e-2
    np.testing.assert_allclose(wide(got), wide(expected), rtol=tolerance)


def base_of(dtype):
    if dtype is None:  # weakly typed
        return jnp.where(np.arange(6) % 2, -2.0, 3.0)
    return jnp.asarray((abs(VALUES) if dtype == jnp.uint8 else VALUES).astype(dtype))


stored = st.tuples(st.sampled_from([*DTYPES, None]).map(base_of), st.sampled_from(LAYOUTS))


@pytest.mark.slow
@examples(150)
@given(st.sampled_from(BINARY), stored, st.sampled_from(OTHERS), st.booleans())
def test_with_anything_else(name, x, other, reflected):
    def op(a):
        return getattr(operator, name)(*((other, a) if reflected else (a, other)))

    if not (reflected and name == "mod" and isinstance(other, str)):  # which formats the text
        assert_same(outcome(op, as_view(*x)), outcome(op, as_array(*x)))


@examples(80)
@given(st.sampled_from(BINARY), stored, stored, st.sampled_from([as_view, as_array]))
def test_with_a_view_or_an_array(name, x, y, make):
    op = getattr(operator, name)
    assert_same(outcome(op, as_view(*x), make(*y)), outcome(op, as_array(*x), as_array(*y)))


@given(st.sampled_from(UNARY), stored)
def test_alone(name, x):
    op = getattr(operator, name)
    assert_same(outcome(op, as_view(*x)), outcome(op, as_array(*x)))


@examples(30)
@given(
    st.sampled_from(SMOOTH),
    st.sampled_from(LAYOUTS),
    st.sampled_from(NUMBERS) | st.sampled_from(LAYOUTS),
    st.booleans(),
)
def test_first_and_second_derivatives(name, layout, other, reflected):
    def derivatives(make):
        def loss(base):
            operands = [make(base, layout), other]
            if isinstance(other, bx.Layout):
                operands[1] = make(base[::-1], other)
            result = dense(getattr(operator, name)(*operands[:: -1 if reflected else 1]))
            return (result * abs(normal(result.shape))).sum()

        return jax.jit(lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x)))

    ours, stock = derivatives(as_view), derivatives(as_array)
    for base in (abs(normal(6)) + 0.5, base_of(jnp.float32)):
        for got, expected in zip(ours(base), stock(base), strict=True):
            finite = np.isfinite(expected)  # at a pole, the order of additions picks inf or NaN
            np.testing.assert_allclose(got[finite], expected[finite], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("whole", [int, np.int64, np.array, jnp.array, bx.view])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_whole_powers_are_products(whole, wrap):
    one, two, inverse = whole(1), whole(2), whole(-1)
    hessian = wrap(jax.hessian(lambda x: (bx.view(x) ** one).sum()))
    np.testing.assert_array_equal(hessian(jnp.zeros(2)), np.zeros((2, 2)))
    assert wrap(lambda x: (bx.view(x) ** two).materialize())(complex(-7)) == 49
    with pytest.raises(TypeError, match="negative powers"):
        wrap(lambda x: bx.view(x) ** inverse)(jnp.arange(1, 4))


@pytest.mark.parametrize("op", [operator.eq, operator.ne])
@pytest.mark.parametrize("other", [[0.0, 1.0, 2.0], (0, 1, 2), {0}, {0: 1}])
def test_a_container_is_not_compared_in_silence(op, other):
    for operands in [(bx.view(jnp.arange(3.0)), other), (other, bx.view(jnp.arange(3.0)))]:
        with pytest.raises(TypeError, match="unsupported operand"):
            op(*operands)


def test_divmod():
    x = base_of(jnp.float32)
    for operands in [lambda a: (a, 2), lambda a: (5, a + 9)]:
        got = tuple(map(dense, divmod(*operands(bx.view(x)))))
        chex.assert_trees_all_equal(got, divmod(*operands(x)))


def test_a_narrow_operand_gets_the_sum_of_unrounded_terms():
    g = normal((64, 50)) * 1e-8  # each term is 0 in float16, and their sum is not
    got = pullback(lambda x: dense(bx.view(x) + g), jnp.zeros((), jnp.float16), g)
    assert_rounded_once(got, exact_sum(g, ()))
