import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import AUTO, BF16, EXPLICIT, collectives, put

pytestmark = pytest.mark.usefixtures("default_promotion")

N = 4096
X, BIAS = jnp.ones((N, 3), BF16), jnp.zeros(3, BF16)


def add(bias, x):
    return x + bias


@jax.custom_jvp
def add_with_jvp(bias, x):
    return x + bias


add_with_jvp.defjvp(lambda primals, tangents: (add(*primals), add(*tangents)))


@jax.custom_vjp
def add_with_vjp(bias, x):
    return x + bias


add_with_vjp.defvjp(lambda *args: (add(*args), None), lambda _, g: (lax.reduce_sum(g, (0,)), g))


def scanned(step):
    return lambda bias, x: lax.map(lambda row: step(bias, row), x)


NESTINGS = {
    "plain": add,
    "explicit": lambda bias, x: jnp.broadcast_to(bias, x.shape),
    "jit": jax.jit(jax.jit(add)),
    "where": lambda bias, x: jnp.where(x > 0, bias, x),
    "cond": lambda bias, x: lax.cond(x[0, 0] > 0, add, lambda _, x: x, bias, x),
    "checkpoint": jax.checkpoint(jax.checkpoint(add)),
    "vmap": jax.vmap(add, (None, 0)),
    "custom_jvp": add_with_jvp,
    "custom_vjp": add_with_vjp,
    "gather": lambda bias, x: bias[None][jnp.zeros(N, int)],
    "take": lambda bias, x: jnp.take(bias[None], jnp.zeros(N, int), axis=0),
    "cumsum": lambda bias, x: x.at[0].set(bias).cumsum(0),
    "sum in a scan": lambda bias, x: scanned(add)(bias, x.reshape(2, -1, 3)),
    "scan constant": scanned(add),
    "scan constant, used twice": scanned(lambda bias, row: bias * 0.5 + bias * 0.5),
    "scan constant in jit": scanned(jax.jit(add)),
    "scan constant in checkpoint": scanned(jax.checkpoint(add)),
    "nested scans": lambda bias, x: scanned(scanned(add))(bias, x.reshape(-1, 2, 3)),
    "nested scans, long inside": lambda bias, x: scanned(scanned(add))(bias, x.reshape(2, -1, 3)),
    "fori_loop": lambda bias, x: lax.fori_loop(0, N, lambda _, c: c + bias, x[0]),
}


def gradient(fn):
    return jax.grad(lambda bias, x: fn(bias, x).astype(jnp.float32).sum())


def rules(fn, *args):
    return {finding.rule for finding in bx.audit(fn, *args).findings}


@pytest.mark.parametrize("name", NESTINGS)
def test_backward_sums_are_reached_and_the_audit_agrees(name):
    stock = gradient(NESTINGS[name])
    with jax.enable_checks(True):
        for fn in (bx.precise(stock), jax.jit(bx.precise(stock)), bx.precise(jax.jit(stock))):
            np.testing.assert_array_equal(fn(BIAS, X), np.full(3, N, BF16), strict=True)
    assert rules(stock, BIAS, X) == {"low-precision-sum"}
    assert rules(bx.precise(stock), BIAS, X) == set()


@pytest.mark.parametrize("name", NESTINGS)
def test_idempotent_and_float32_is_left_alone(name):
    once = bx.precise(gradient(NESTINGS[name]))
    assert str(jax.make_jaxpr(bx.precise(once))(BIAS, X)) == str(jax.make_jaxpr(once)(BIAS, X))
    args = jnp.zeros(3), jnp.ones((N, 3))
    assert str(jax.make_jaxpr(once)(*args)) == str(jax.make_jaxpr(once.__wrapped__)(*args))


def test_a_gradient_taken_inside_a_while_loop():
    def train(bias):
        step = lambda state: (state[0] + 1, gradient(add)(state[1], X))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < 2, step, (0, bias))[1]

    np.testing.assert_array_equal(bx.precise(train)(BIAS), np.full(3, N, BF16))


def test_a_row_gathered_1000_times():
    fn = bx.precise(jax.grad(lambda table: table[jnp.zeros(1000, int)].sum()))
    np.testing.assert_array_equal(fn(jnp.ones((2, 1), BF16)), np.array([[1000], [0]], BF16))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_forward_sums_stay_as_they_were(wrap):
    fn = jax.value_and_grad(wrap(lambda x: jnp.sin(lax.reduce_sum(x, (0, 1)))))
    assert str(jax.make_jaxpr(bx.precise(fn))(X)) == str(jax.make_jaxpr(fn)(X))


def test_second_derivatives_through_checkpoint():
    first = gradient(jax.checkpoint(lambda bias, x: (x + bias) ** 2 / 2))
    second = bx.precise(gradient(first))
    np.testing.assert_array_equal(second(BIAS, X), np.full(3, N, BF16))
    assert rules(second, BIAS, X) == set()


def test_under_vmap_and_export():
    fn = bx.precise(gradient(add))
    np.testing.assert_array_equal(jax.vmap(fn, (None, 0))(BIAS, X[None]), np.full((1, 3), N, BF16))
    specs = jax.export.symbolic_args_specs((BIAS, X), ("3", "n, 3"))
    np.testing.assert_array_equal(jax.export.export(jax.jit(fn))(*specs).call(BIAS, X), fn(BIAS, X))


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("check_vma", [None, True, False])
def test_meshes(mesh, check_vma):
    fn = add
    if check_vma is not None:
        specs = {"in_specs": (P("b"), P("a", "b")), "out_specs": P("a", "b")}
        fn = jax.shard_map(add, mesh=mesh, check_vma=check_vma, **specs)
    args = put(jnp.zeros(2, BF16), mesh, "b"), put(jnp.ones((2**15, 2), BF16), mesh, "a", "b")
    with jax.set_mesh(mesh):
        fixed = bx.precise(gradient(fn))
        np.testing.assert_array_equal(fixed(*args), np.full(2, 2**15, BF16))
        assert fixed(*args).sharding == jax.jit(gradient(fn))(*args).sharding
        assert collectives(fixed, *args) <= {"all-reduce"}
        assert rules(fixed, *args) == set()


def test_effects_are_kept():
    seen = []

    def loud(bias, x):
        jax.debug.callback(lambda n: seen.append(int(n)), x.shape[0], ordered=True)
        return x + bias

    fn = bx.precise(gradient(jax.jit(loud)))
    fn(BIAS, X), fn(BIAS, X)
    jax.effects_barrier()
    assert seen == [N, N]


@dataclasses.dataclass
class Config:
    scale: int


def test_any_arguments_and_results_with_one_trace_for_each_kind():
    traces = []

    @bx.precise
    def step(params, config, *, x, name, train=True):
        """Documented."""
        traces.append(name)

        def loss(params):
            return (config.scale * (x + params["bias"])).astype(jnp.float32).sum(), x.shape

        grads, shape = jax.grad(loss, has_aux=True)(params)
        return {"grads": grads if train else None, "name": name, "shape": shape}

    config = Config(1)
    call = functools.partial(step, {"bias": BIAS}, config, x=np.asarray(X), name="a")
    call()
    assert (call()["name"], call()["shape"], call()["grads"]["bias"][0]) == ("a", (N, 3), N)
    config.scale = 2
    assert call()["grads"]["bias"][0] == 2 * N
    assert call(train=False)["grads"] is None
    assert (step.__name__, step.__doc__) == ("step", "Documented.")


def test_arrays_of_text_are_static():
    fn = bx.precise(lambda x, names: (x, names[0]))
    for name in "ab":
        assert fn(BIAS, np.array([name, "c"]))[1] == name


def test_a_second_call_compiles_nothing(caplog):
    fn = bx.precise(gradient(NESTINGS["jit"]))
    with jax.log_compiles():
        fn(BIAS, X)
        assert "Compiling" in caplog.text
        caplog.clear()
        fn(BIAS, X)
    assert "Compiling" not in caplog.text


def test_a_whole_train_step():
    optimizer = optax.sgd(1.0, momentum=0.5)

    def step(bias, state, batch):
        updates, state = optimizer.update(gradient(add)(bias, batch.pop("x")), state)
        return optax.apply_updates(bias, updates), state

    got = jax.jit(bx.precise(step))(BIAS, optimizer.init(BIAS), {"x": X})
    chex.assert_trees_all_equal_shapes_and_dtypes(got, step(BIAS, optimizer.init(BIAS), {"x": X}))
    np.testing.assert_array_equal(got[0], np.full(3, -N, BF16))


def test_what_is_no_function_is_refused():
    for transform in (bx.precise, bx.strict, bx.audit, bx.elementwise):
        with pytest.raises(TypeError, match="needs a function"):
            transform(X)
