"""`precise` and `audit` on models from Flax linen, Flax NNX and Equinox."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import broadax as bx
from tests.oracles import BF16, error, normal
from tests.precision.zoo import MODELS

pytestmark = pytest.mark.usefixtures("default_promotion")


def biases(grads):
    leaves = jax.tree.leaves_with_path(grads)
    return np.concatenate(
        [np.ravel(g) for path, g in leaves if "bias" in jax.tree_util.keystr(path)]
    )


@pytest.mark.parametrize("name", MODELS)
def test_gradients_come_closer_to_float32_and_nothing_is_left_to_report(name):
    def run(fn, args):
        return jax.jit(
            lambda: fn(*args) if "nnx" not in name else fn(nnx.clone(args[0]), args[1])
        )()

    reference = biases(run(*MODELS[name](jnp.float32)))
    gradient, args = MODELS[name](BF16)
    stock, fixed = run(gradient, args), bx.precise(gradient)(*args)
    chex.assert_trees_all_equal_shapes_and_dtypes(fixed, stock)
    assert error(biases(fixed), reference) < 0.03
    if jax.default_backend() == "cpu":  # other backends may widen on their own
        assert error(biases(fixed), reference) < error(biases(stock), reference)

    report = bx.audit(gradient, *args)
    assert {finding.rule for finding in report.findings} == {"low-precision-sum"}
    assert {entry.filename.rsplit("/")[-1] for entry in report.broadcasts} <= {
        "models.py",
        "zoo.py",
        "test_models.py",
    }
    assert bx.audit(bx.precise(gradient), *args).findings == []


def stateful(kind):
    if kind == "BatchNorm":
        layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    else:
        layer = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    return nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), layer)


gradient = nnx.grad(lambda model, x: (model(x) ** 2).sum())


@pytest.mark.parametrize("kind", ["BatchNorm", "Dropout"])
def test_updates_in_place_are_refused_and_the_remedy_works(kind):
    model, x = stateful(kind), normal((8, 3))
    for call in (
        lambda: bx.precise(gradient)(model, x),
        lambda: jax.jit(bx.precise(gradient))(model, x),
        lambda: nnx.jit(bx.precise(gradient))(model, x),
        lambda: bx.precise(lambda x: model(x))(x),
    ):
        with pytest.raises(ValueError, match=r"precise.*nnx\.split"):
            call()

    graphdef, state = nnx.split(model)

    @bx.precise
    def step(state, x):
        model = nnx.merge(graphdef, state)
        return gradient(model, x), nnx.state(model)

    nnx.update(model, step(state, x)[1])
    twin = stateful(kind)
    gradient(twin, x)
    np.testing.assert_allclose(model(x), twin(x), rtol=1e-5)
    chex.assert_trees_all_close(*(nnx.state(m, nnx.BatchStat) for m in (model, twin)), rtol=1e-5)


def test_an_audit_leaves_state_alone_and_strict_keeps_updates():
    model, x = stateful("BatchNorm"), normal((8, 3))
    assert bx.audit(gradient, model, x).findings == []
    assert not model.layers[1].mean[...].any()
    bx.strict(gradient)(model, x)
    assert model.layers[1].mean[...].all()


def test_shared_weights_stay_shared():
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(layer, layer), normal((8, 3))
    chex.assert_trees_all_close(bx.precise(gradient)(model, x), gradient(model, x), rtol=1e-5)


def test_a_model_whose_state_is_only_read_is_accepted_through_nnx_jit():
    model, x = stateful("BatchNorm"), normal((8, 3))
    model.eval()
    chex.assert_trees_all_close(
        bx.precise(nnx.jit(gradient))(model, x), gradient(model, x), rtol=1e-5
    )
