"""`precise` as a transform. What it widens is in `test_kinds.py`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import broadax as bx
from tests.oracles import error, scratch, wide
from tests.precision.cases import BIAS, TERMS, add, rows, through

pytestmark = pytest.mark.usefixtures("default_promotion")

EXACT = wide(rows(TERMS)).sum(0)


def test_export_with_symbolic_sizes():
    specs = jax.export.symbolic_args_specs((BIAS, TERMS), ("4", "n, m, 32, 4"))
    exported = jax.export.export(jax.jit(bx.precise(through(add))))(*specs)
    assert error(exported.call(BIAS, TERMS), EXACT) < 2**-8


def test_the_result_can_be_differentiated():
    fn = bx.precise(through(add))
    assert error(jax.jvp(lambda g: fn(BIAS, g), (TERMS,), (TERMS,))[1], EXACT) < 2**-8
    np.testing.assert_array_equal(jax.grad(lambda g: fn(BIAS, g).sum())(TERMS), TERMS * 0 + 1)


def test_effects_are_kept():
    seen = []

    def loud(bias, x):
        jax.debug.callback(lambda n: seen.append(int(n)), x.shape[0], ordered=True)
        return x + bias

    fn = bx.precise(through(jax.jit(loud)))
    fn(BIAS, TERMS), fn(BIAS, TERMS)
    jax.effects_barrier()
    assert seen == [32, 32]


def test_a_whole_train_step():
    optimizer = optax.sgd(1.0, momentum=0.5)

    def step(bias, state, batch):
        updates, state = optimizer.update(through(add)(bias, batch.pop("g")), state)
        return optax.apply_updates(bias, updates), state

    state = optimizer.init(BIAS)
    got = jax.jit(bx.precise(step))(BIAS, state, {"g": TERMS})
    chex.assert_trees_all_equal_shapes_and_dtypes(got, step(BIAS, state, {"g": TERMS}))
    assert error(got[0], -EXACT) < 2**-8


@pytest.mark.parametrize(("name", "value"), [("forward", "no"), ("forward", 2), ("kinds", 3)])
def test_an_argument_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name} must be"):
        bx.precise(jnp.sum, **{name: value})


def test_what_is_no_function_is_refused():
    for transform in (bx.precise, bx.strict, bx.audit, bx.elementwise):
        with pytest.raises(TypeError, match="needs a function"):
            transform(jnp.ones(3))


def test_a_softmax_keeps_no_more_for_its_gradient_than_in_stock_jax():
    def loss(x):
        for _ in range(4):
            x = jax.nn.softmax(x @ x.mT) @ x
            x = x * jax.lax.rsqrt(x.var(-1, keepdims=True)) * x[0, 0]
        return x.astype(jnp.float32).sum()

    x = jax.ShapeDtypeStruct((16, 256, 64), jnp.bfloat16)
    assert scratch(bx.precise(jax.grad(loss)), x) < 1.1 * scratch(jax.grad(loss), x)
