"""`precise` and `audit` on Flax NNX, whose models update themselves in place."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import broadax as bx
from tests.oracles import BF16, error, normal
from tests.precision.test_models import check_model
from tests.precision.zoo import TOKENS, loss_of

# NNX lags behind new releases of JAX, on which it then fails to import.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

pytestmark = pytest.mark.usefixtures("default_promotion")


class NnxCNN(nnx.Module):
    def __init__(self, dtype, rngs):
        self.first = nnx.Conv(3, 8, (3, 3), dtype=dtype, rngs=rngs)
        self.norm = nnx.GroupNorm(8, 2, dtype=dtype, rngs=rngs)
        self.second = nnx.Conv(8, 8, (3, 3), dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.second(nnx.max_pool(nnx.gelu(self.norm(self.first(x))), (3, 3)))


class NnxTransformer(nnx.Module):
    def __init__(self, dtype, rngs):
        self.embed = nnx.Embed(4, 32, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(32, dtype=dtype, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 32, dtype=dtype, decode=False, rngs=rngs)
        self.out = nnx.Linear(32, 8, dtype=dtype, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.out(x + self.attend(self.norm(x), mask=nnx.make_causal_mask(tokens)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "x"), [(NnxCNN, normal((16, 24, 24, 3))), (NnxTransformer, TOKENS)]
)
def test_unmodified_models(cls, x):
    gradient = nnx.grad(lambda model, x: loss_of(model(x)))
    check_model(lambda dtype: (gradient, (cls(dtype, nnx.Rngs(0)), x)), nnx.jit)


X = normal((64, 3))
NESTINGS = {
    "no jit": bx.precise,
    "jit outside": lambda step: nnx.jit(bx.precise(step)),
    "jit inside": lambda step: bx.precise(nnx.jit(step)),
    "both": lambda step: nnx.jit(bx.precise(nnx.jit(step))),
    "twice": lambda step: bx.precise(bx.precise(step)),
}


@pytest.fixture(params=NESTINGS)
def wrap(request):
    return NESTINGS[request.param]


def values(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    is_key = lambda x: jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)  # noqa: E731
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in leaves]


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.shared = self.first

    def __call__(self, x):
        return self.shared(self.drop(self.norm(self.first(x))))


def training(model):
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    return model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss"))


def step(model, optimizer, metrics, x):
    loss, grads = nnx.value_and_grad(lambda model: loss_of(model(x)))(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)
    return model, loss


def test_the_standard_step_trains_as_under_nnx_jit(wrap):
    ours, stock = training(Net(nnx.Rngs(0))), training(Net(nnx.Rngs(0)))
    wrapped, kernel = wrap(step), ours[0].first.kernel
    for mode in (Net.train, Net.train, Net.eval, Net.train):
        mode(ours[0]), mode(stock[0])
        returned, loss = wrapped(*ours, X)
        assert returned is ours[0]
        np.testing.assert_allclose(loss, nnx.jit(step)(*stock, X)[1], rtol=1e-5)
    chex.assert_trees_all_close(values(*ours), values(*stock), atol=1e-5)
    assert ours[0].first.kernel is ours[0].shared.kernel is kernel
    assert ours[1].step[...] == 4


def test_the_standard_step_gets_the_right_gradient(wrap):
    def bias_after(step, dtype):
        model, *rest = training(nnx.Linear(3, 2, dtype=dtype, rngs=nnx.Rngs(0)))
        step(model, *rest, normal((32, 32, 32, 3), BF16))
        return model.bias[...]

    exact = bias_after(step, jnp.float32)
    assert jax.default_backend() != "cpu" or error(bias_after(nnx.jit(step), BF16), exact) > 0.1
    assert error(bias_after(wrap(step), BF16), exact) < 0.01


def test_the_step_is_traced_once(wrap):
    traces = []
    wrapped = wrap(lambda *args: traces.append(step(*args)[1].shape))
    state = training(Net(nnx.Rngs(0)))
    for _ in range(3):
        wrapped(*state, X)
    assert traces == [()]


def test_one_parameter_under_two_keys(wrap):
    gradient = nnx.grad(lambda d: 2 * d["a"][...] + 3 * d["b"][...])
    p = nnx.Param(jnp.ones(()))
    assert jax.tree.leaves(wrap(gradient)({"a": p, "b": p})) == [5]


def test_one_layer_in_two_arguments(wrap):
    def fn(model, *, layer):
        layer.bias[...] += 1
        return model.first.bias[...]

    model = Net(nnx.Rngs(0))
    assert wrap(fn)(model, layer=model.first).all()
    assert model.shared.bias[...].all()


@pytest.mark.parametrize("pytree", [True, False])
@pytest.mark.parametrize("start", [0, jnp.zeros(())], ids=["int", "array"])
def test_state_that_is_stored_and_also_returned(wrap, pytree, start):
    class Cell(nnx.Module, pytree=pytree):
        def __init__(self):
            self.state = nnx.Variable(start)

        def __call__(self):
            self.state.set_value(new := self.state.get_value() + 1)
            return new

    cell, fn = Cell(), wrap(lambda cell: cell())
    assert [fn(cell), fn(cell), cell.state.get_value()] == [1, 2, 2]


def test_attributes_that_come_and_go(wrap):
    def fn(model, x):
        model.seen = nnx.Intermediate(x.sum())
        model.label = "new"
        del model.shared

    model = Net(nnx.Rngs(0))
    wrap(fn)(model, X)
    assert (model.label, hasattr(model, "shared")) == ("new", False)
    np.testing.assert_allclose(model.seen[...], X.sum(), rtol=1e-5)


def test_a_model_that_is_made_inside(wrap):
    rngs, twin = nnx.Rngs(0), nnx.Rngs(0)
    model = wrap(lambda rngs: Net(rngs))(rngs)
    chex.assert_trees_all_close(values(model, rngs), values(Net(twin), twin), rtol=1e-5)
    assert model.first is model.shared


@pytest.mark.parametrize("layer", [lambda rngs: nnx.Linear(3, 3, rngs=rngs), Net])
def test_scan_and_remat(wrap, layer):
    def layers():
        return nnx.vmap(lambda key: layer(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))

    @nnx.grad
    def gradient(layers, x):
        body = nnx.remat(lambda x, layer: layer(x))
        return loss_of(nnx.scan(body, out_axes=nnx.Carry)(x, layers))

    ours, stock = layers(), layers()
    chex.assert_trees_all_close(wrap(gradient)(ours, X), gradient(stock, X), atol=1e-5)
    chex.assert_trees_all_close(values(ours), values(stock), atol=1e-5)


gradient = nnx.grad(lambda model, x: loss_of(model(x)))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_split_and_merge(jit):
    model, twin = Net(nnx.Rngs(0)), Net(nnx.Rngs(0))
    graphdef, state = nnx.split(model)

    @jit
    @bx.precise
    def step(graphdef, state, x):
        model = nnx.merge(graphdef, state)
        return gradient(model, x), nnx.state(model)

    grads, state = step(graphdef, state, X)
    nnx.update(model, state)
    chex.assert_trees_all_close(grads, gradient(twin, X), atol=1e-5)
    chex.assert_trees_all_close(values(model), values(twin), atol=1e-5)


def test_a_model_that_is_closed_over_can_be_read_but_not_updated():
    model = Net(nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"precise.*closes over.*nnx\.split"):
        bx.precise(lambda x: model(x))(X)
    model.eval()
    for fn in (
        bx.precise(lambda x: model(x)),
        jax.jit(lambda x: bx.precise(Net.__call__)(model, x)),
    ):
        np.testing.assert_allclose(fn(X), model(X), atol=1e-5)


def test_a_model_or_its_method_as_the_function_is_read_on_each_call():
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    for fn in (bx.precise(model), bx.precise(model.__call__)):
        fn(X)
        model.bias[...] += 1
        np.testing.assert_allclose(fn(X), model(X), atol=1e-5)


def test_an_audit_leaves_state_alone_and_strict_keeps_updates():
    model = Net(nnx.Rngs(0))
    assert bx.audit(gradient, model, X).findings == []
    assert not model.norm.mean[...].any()
    bx.strict(gradient)(model, X)
    assert model.norm.mean[...].all()
