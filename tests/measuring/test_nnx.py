"""`measure` on Flax NNX, whose models update themselves in place."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import broadax as bx
from tests.oracles import BF16, error, normal
from tests.precision.zoo import loss_of

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

pytestmark = pytest.mark.usefixtures("default_promotion")

X = normal((16, 24, 24, 3))


def network(dtype):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(3, 4, (3, 3), dtype=dtype, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Conv(4, 4, (1, 1), dtype=dtype, rngs=rngs),
    )


gradient = nnx.grad(lambda model, x: loss_of(model(x)))


@pytest.mark.slow
def test_gradients_against_the_model_built_in_float32():
    got, exact = (jax.tree.leaves(nnx.jit(gradient)(network(d), X)) for d in (BF16, jnp.float32))
    outputs = bx.measure(gradient, network(BF16), X).outputs
    assert [o.error for o in outputs] == pytest.approx(list(map(error, got, exact)), rel=0.02)
    assert "['bias']" in max(outputs, key=lambda output: output.error).path


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit(donate_argnums=(0, 1))])
def test_a_step_is_judged_by_what_it_writes_and_changes_nothing(wrap):
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: loss_of(model(x)))(model)
        optimizer.update(model, grads)
        return loss

    model = network(BF16)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before = jax.tree.map(jnp.copy, nnx.state((model, optimizer)))
    measured = bx.measure(wrap(step), model, optimizer, X)
    chex.assert_trees_all_equal(nnx.state((model, optimizer)), before)
    assert [output.path for output in measured.outputs] == [""]
    assert str(measured).startswith("`precise` removes")
    assert "args[0]['layers'][0]['bias']" in str(measured)


def test_a_model_that_is_closed_over_and_updated_is_refused():
    model = network(BF16)
    with pytest.raises(ValueError, match="measure cannot update an NNX object"):
        bx.measure(lambda x: model(x), X)
