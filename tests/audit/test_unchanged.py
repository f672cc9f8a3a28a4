"""Watched code does what it does unwatched, and its accidents are found there."""

import diffrax
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from flax import linen as nn
from jax import lax
from jax.experimental.random import stateful_rng
from jax.sharding import AxisType, NamedSharding, get_mesh, set_mesh
from jax.sharding import PartitionSpec as P

import broadax as bx

pytestmark = pytest.mark.usefixtures("default_promotion")

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (8, 3))


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("i",), axis_types=(kind,))


# Each program calls `spot` on a vector, somewhere deep inside.


def branches(spot):
    x = X[:, 0]
    while float(x.sum()) < 20:
        x = jnp.abs(spot(x)) * 2 if x[0] > 0 else -x
    return x[x > 1], np.asarray(x), x.tolist()


def linen(spot):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(False)(nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x)))
            return spot(nn.RNN(nn.GRUCell(2))(x[None])[0, :, 0])

    return Model().init_with_output({"params": KEY, "dropout": KEY}, X)


def equinox(spot):
    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def step(model):
        return spot(jax.vmap(model)(eqx.error_if(X, X[0, 0] > 9, "large"))).sum()

    return eqx.filter(step(eqx.nn.MLP(3, "scalar", 4, 1, key=KEY)), eqx.is_array)


def training(spot):
    optimizer, w = optax.adam(0.1), jnp.ones(3)
    state = optimizer.init(w)
    for _ in range(2):
        updates, state = optimizer.update(jax.grad(lambda w: spot(X @ w).var())(w), state)
        w = optax.apply_updates(w, updates)
    return w, state


def sharded(spot, form=lambda f: f):
    body = lambda x: lax.psum(spot(x[:, 0]), "i")  # noqa: E731
    return form(jax.shard_map(body, mesh=mesh(), in_specs=P("i"), out_specs=P()))(X)


def explicit(spot):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, NamedSharding(jax.sharding.get_mesh(), P("i")))
        return spot(x.sum(0)), str(jax.typeof(x * 2))


def custom_jvp(spot):
    f = jax.custom_jvp(lambda x: spot(x))
    f.defjvp(lambda xs, ts: (f(xs[0]), 3 * ts[0]))
    return f(X[0]), jax.jacfwd(f)(X[0]), jax.vmap(f)(X)


def custom_vjp(spot):
    f = jax.custom_vjp(lambda x: spot(x))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (3 * g * x,))
    return f(X[0]), jax.jacrev(f)(X[0])


def refs(spot):
    ref = jax.new_ref(X[0])
    ref[...] += spot(ref[...])
    return ref[...]


def donation(spot):
    x = X[0] + 1
    return jax.jit(lambda x: spot(x), donate_argnums=0)(x), x.is_deleted()


def without_jit(spot):
    with jax.disable_jit():
        return lax.scan(lambda c, x: (c + spot(x), c), X[0], X)


def at_compile_time(spot):
    @jax.jit
    def f(x):
        with jax.ensure_compile_time_eval():
            size = int(jnp.sum(jnp.arange(3)))
        return spot(x[:size])

    return f(X[:, 0])


def stateful_draws(spot):
    rng = stateful_rng(0)
    return spot(rng.normal(size=3)), jax.jit(lambda: rng.uniform(size=2))()


def mesh_by_name(spot):
    with set_mesh(mesh(AxisType.Explicit)):
        return spot(X[0]), str(get_mesh()), jax.random.normal(KEY, (4,))


def ragged_results(spot):
    types = jax.ShapeDtypeStruct((), X.dtype), jax.ShapeDtypeStruct((1,), X.dtype)
    return spot(X[0]), jax.pure_callback(lambda x: (x, np.reshape(x, 1)), types, X[0, 0])


def solved(spot):
    term, at = diffrax.ODETerm(lambda t, y, _: -spot(y)), diffrax.SaveAt(ts=jnp.linspace(0, 1, 1))
    scalar = diffrax.ODETerm(lambda t, y, _: -y)
    return [
        diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, start, saveat=at).ys
        for term, start in [(term, X[0]), (scalar, X[0, 0])]
    ]


PROGRAMS = {
    **{f.__name__: f for f in (stateful_draws, mesh_by_name, ragged_results, solved)},
    **{f.__name__: f for f in (branches, linen, equinox, training, sharded, explicit, refs)},
    **{f.__name__: f for f in (custom_jvp, custom_vjp, donation, without_jit, at_compile_time)},
    "sharded in jit": lambda spot: sharded(spot, jax.jit),
    "pmap": lambda spot: jax.pmap(lambda x: lax.psum(spot(x), "i"), "i")(X[:4]),
    "checkpoint": lambda spot: jax.grad(jax.checkpoint(lambda x: spot(jnp.sin(x)).var()))(X[0]),
    "hessian": lambda spot: jax.hessian(lambda x: spot(x).var())(X[0]),
    "draws": lambda spot: spot(jax.random.gamma(jax.random.split(KEY)[0], X[0] ** 2)),
    "callback": lambda spot: spot(jax.pure_callback(np.sin, X[0], X[0])),
    "broadax": lambda spot: bx.fast(bx.precise(lambda x: spot(bx.sum_to_shape(x, (3,)))))(X),
}


def sound(v):
    return (v[:, None] - v).max(1)


def faulty(v):
    return (v.reshape(-1, 1)[:, :1].sum(1, keepdims=True) * jnp.stack([v, v], 1)[:, :1] - v).max(1)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        assert not isinstance(a, jax.Array) or (a.aval, a.sharding) == (b.aval, b.sharding)
        np.testing.assert_array_equal(a, b)


def check(program):
    expected = program(sound)
    with bx.watch("raise"):
        assert_same(program(sound), expected)
    with bx.watch("record") as report:
        program(faulty)
    assert [finding.lineno for finding in report.findings] == [faulty.__code__.co_firstlineno + 1]
    assert_same(program(bx.strict(sound)), expected)
    with pytest.raises(bx.BroadcastError):
        program(bx.strict(faulty))


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_results(name):
    check(PROGRAMS[name])


def test_strict_on_a_compact_method_makes_each_parameter_and_draw_once():
    def model(decorate):
        class Model(nn.Module):
            @nn.compact
            @decorate
            def __call__(self, x):
                return nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x))

        return Model().init_with_output({"params": KEY, "dropout": KEY}, X)

    assert_same(model(bx.strict), model(lambda f: f))


@pytest.mark.slow
def test_nnx_objects_cross_the_edge_of_a_watch():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def make():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def train(model, optimizer):
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: sound(m(X)[:, 0]).sum())(model))

        step(model, optimizer)
        nnx.jit(step)(model, optimizer)
        return model(X), nnx.to_pure_dict(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))

    expected = train(*make())
    assert_same(bx.strict(train)(*make()), expected)
    assert_same(train(*bx.strict(make)()), expected)


def test_haiku():
    def program(spot):
        def forward(x):
            x = hk.BatchNorm(True, True, 0.9)(hk.Linear(4)(x), True)
            return spot(hk.dropout(hk.next_rng_key(), 0.5, x)[:, 0])

        results = []
        for model in map(hk.transform_with_state, (forward, bx.strict(forward, rules=()))):
            parameters, state = model.init(KEY, X)
            results.append((parameters, model.apply(parameters, state, KEY, X)))
        assert_same(*results)
        return results

    check(program)


@pytest.mark.slow
def test_numpyro():
    def program(spot):
        def model():
            w = numpyro.sample("w", numpyro.distributions.Normal(jnp.zeros(3)))
            with numpyro.plate("data", 8):
                numpyro.sample("y", numpyro.distributions.Normal(spot(X @ w)))

        return numpyro.infer.Predictive(model, num_samples=2)(KEY)

    check(program)


def loss(w):
    return sound(jax.nn.relu(lax.map(lambda x: x @ w, X))).sum()


def test_compiled_programs_are_the_same():
    lowered = lambda f: jax.jit(jax.grad(f)).lower(X[0]).as_text()  # noqa: E731
    expected = lowered(loss)
    with bx.watch("raise"):
        assert lowered(loss) == expected
    assert lowered(bx.strict(loss)) == expected


def test_nothing_is_traced_or_compiled_again(caplog):
    traces = []
    before, during = (jax.jit(lambda w, k=k: traces.append(k) or k * loss(w)) for k in (1, 2))
    w = X[0]
    before(w)
    with bx.watch("raise"):
        during(w)
    with jax.log_compiles():
        with bx.watch("raise"):
            before(w), during(w)
        before(w), during(w)
    assert traces == [1, 2]
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_no_tracer_is_leaked():
    with jax.checking_leaks():
        expected = jax.jit(jax.grad(loss))(X[0])
        assert_same(jax.jit(jax.grad(bx.strict(loss)))(X[0]), expected)
        assert_same(bx.strict(lambda: custom_vjp(sound))(), custom_vjp(sound))
