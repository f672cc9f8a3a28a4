"""`fast` inside and outside JAX's transformations, control flow and meshes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import (
    AUTO,
    BF16,
    EXPLICIT,
    collectives,
    error,
    normal,
    put,
    quick_jit,
    scratch,
    wide,
)
from tests.precision.cases import BIAS, TERMS, add, rows, through
from tests.tiling.cases import PROGRAMS, X, Y, assert_same, density, kernel, points, tiled


def in_scan(fn):
    def step(y, x, _):
        return x - jax.grad(fn)(x, y) / 99, None

    return lambda x, y: fn(lax.scan(lambda *args: step(y, *args), x, length=2)[0], y)


def on_each_device(fn):
    def local(x, y):
        return lax.psum(fn(x, y), "a")

    return lambda x, y: jax.shard_map(local, mesh=AUTO, in_specs=(P("a"), P()), out_specs=P())(
        x[:-1], y
    )


NESTS = {
    "scan": in_scan,
    "map": lambda fn: lambda x, y: lax.map(lambda s: fn(s * x, y), jnp.float32([1, 0.5])).sum(),
    "cond": lambda fn: lambda x, y: lax.cond(x.sum() > 0, fn, lambda x, y: fn(y, x), x, y),
    "vmap": lambda fn: lambda x, y: jax.vmap(fn, (2, None))(jnp.stack([x, -x], 2), y).sum(),
    "checkpoint": jax.checkpoint,
    "shard_map": on_each_device,
}


@pytest.mark.parametrize("name", NESTS)
@pytest.mark.slow
def test_inside_and_outside(name):
    nest, large = NESTS[name], (points(20_001), points(20_011))
    ways = {
        "grad(fast(nest))": lambda fast: jax.value_and_grad(fast(nest(density))),
        "grad(nest(fast))": lambda fast: jax.value_and_grad(nest(fast(density))),
        "fast(grad(nest))": lambda fast: fast(jax.value_and_grad(nest(density))),
    }
    expected = quick_jit(jax.value_and_grad(nest(density)))(X, Y)
    for way, build in ways.items():
        assert_same(jax.jit(build(tiled))(X, Y), expected)
        assert scratch(build(bx.fast), *large) < 2**26, way


@pytest.mark.slow
def test_in_a_while_loop_and_a_linear_solve(logged):
    def fn(x):
        return jax.scipy.sparse.linalg.cg(lambda v: kernel(x, x) @ v + 5 * v, x[:, 0])[0].sum()

    assert_same(jax.jit(jax.grad(tiled(fn)))(X), jax.grad(fn)(X), 1e-4)
    assert logged("tiled")


def test_a_broadcast_that_only_an_outer_vmap_makes():
    def fn(point, y):
        return jnp.exp(-((point - y) ** 2).sum(-1)).sum(), y.sum()

    def mapped(fn):
        return jax.vmap(fn, (0, None), (0, None))

    assert scratch(mapped(bx.fast(fn)), points(30_000), points(30_000)) < 2**25
    assert_same(mapped(tiled(fn))(X, Y), mapped(fn)(X, Y))


TRANSFORMS = {
    "jvp": lambda fn: lambda x, y: jax.jvp(fn, (x, y), (x, y)),
    "linearize": lambda fn: lambda x, y: jax.linearize(fn, x, y)[1](x, y),
    "hessian": lambda fn: lambda x, y: jax.hessian(lambda s: fn(s * x, y))(x[0]),
    "grad of grad": lambda fn: jax.grad(lambda x, y: (jax.grad(fn)(x, y) ** 2).sum(), 1),
    "fast": lambda fn: bx.fast(fn, max_bytes=9000),
}


@pytest.mark.parametrize("program", ["density", "Chamfer"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(name, program):
    transform, fn = TRANSFORMS[name], PROGRAMS[program]
    assert_same(jax.jit(transform(tiled(fn)))(X, Y), jax.jit(transform(fn))(X, Y))


def test_a_custom_rule_that_applies_its_own_function_to_tangents():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    @jax.custom_jvp
    def shifted(x):
        return jax.jit(doubled)(jnp.roll(x, 1, 1))

    doubled.defjvp(lambda primals, tangents: (doubled(*primals), doubled(*tangents)))
    shifted.defjvp(lambda primals, tangents: (shifted(*primals), shifted(*tangents)))

    def loss(x):
        return density(shifted(x), Y)

    assert_same(jax.grad(tiled(loss))(X), jax.grad(loss)(X))


def test_a_linear_function_is_transposed():
    def transposed(fn):
        return jax.linear_transpose(fn, Y)(X)

    def fn(v):
        return kernel(X, Y) @ v

    assert_same(transposed(tiled(fn)), transposed(fn))


def test_a_derivative_that_is_zero_stays_clear_of_infinities():
    def fn(wrap, x):
        stopped, moved = wrap(lambda a, b: (lax.stop_gradient(a) * 0, lax.stop_gradient(a) + b))(
            jnp.sqrt(x), x
        )
        return jnp.sqrt(stopped) + moved

    for derivative in jax.grad, jax.jacfwd:
        assert derivative(lambda x: fn(bx.fast, x))(0.0) == 1


def test_constant_work_is_lifted_out_of_a_scan():
    def loss(wrap, w, xs):
        step = wrap(lambda h, x: (jnp.tanh(h @ jnp.sin(w) + x), None))
        return lax.scan(step, xs[0], xs)[0].sum()

    args = normal((128, 128)), normal((200, 128))
    stock, ours = (
        scratch(jax.grad(lambda *a, w=w: loss(w, *a)), *args) for w in (lambda f: f, bx.fast)
    )
    assert ours <= 1.5 * stock


@pytest.mark.parametrize(
    "switch", [jax.disable_jit, jax.enable_checks, jax.check_tracer_leaks, jax.debug_nans]
)
def test_debugging_switches(switch):
    with switch(True):
        got = jax.grad(tiled(lambda x, y: density(x, y)))(X, Y)
    assert_same(got, jax.grad(density)(X, Y))


def test_debug_nans_finds_one():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        tiled(lambda x, y: jnp.log(x[:, None] - y).sum())(X, Y)


@pytest.mark.slow
def test_the_strictest_promotion_rules():
    def fn(x, y):
        d = jnp.abs(x[:, None] - y[None]).sum(-1)
        return d.min(0).sum() + jax.nn.logsumexp(d, 1).sum(), d.argmin(0)

    both = jax.grad(fn, has_aux=True)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same(tiled(both)(X, Y), both(X, Y))


@pytest.mark.slow
def test_with_the_upgrade_flags_on(upgraded):
    fn = jax.checkpoint(lambda x, y: jax.nn.relu(kernel(x, y) - 0.1).sum())
    assert_same(jax.grad(tiled(fn))(X, Y), jax.grad(fn)(X, Y))
    assert_same(tiled(jax.grad(fn))(X, Y), jax.grad(fn)(X, Y))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_each_device_tiles_its_share(mesh, check_vma, logged):
    def local(x, y):
        return lax.psum(PROGRAMS["Chamfer"](x, y) + PROGRAMS["each pair once"](x, y), "a")

    fn = jax.shard_map(local, in_specs=(P("a"), P()), out_specs=P(), check_vma=check_vma)
    with jax.set_mesh(mesh):
        args = put(X[:52], mesh, "a"), put(Y, mesh)
        ours, stock = jax.grad(tiled(fn), (0, 1)), jax.grad(fn, (0, 1))
        assert collectives(ours, *args) == collectives(stock, *args)
        assert_same(jax.jit(ours)(*args), jax.jit(stock)(*args))
    assert logged("tiled")


@pytest.mark.parametrize(
    "nest",
    [
        lambda fn: bx.precise(bx.fast(through(fn))),
        lambda fn: bx.fast(bx.precise(through(fn))),
        lambda fn: bx.precise(through(bx.fast(fn))),
    ],
)
def test_it_nests_with_precise(nest):
    fn = jax.jit(lambda bias, x: lax.map(lambda row: add(bias, row), rows(x)).reshape(x.shape))
    got = nest(fn)(BIAS, TERMS)
    assert got.dtype == BF16
    assert error(got, wide(rows(TERMS)).sum(0)) < 2**-8


def test_the_audit_sees_through_it():
    report = bx.audit(bx.fast(lambda a, b: (a - b).sum()), jnp.ones(4), jnp.ones((4, 1)))
    assert [finding.rule for finding in report.findings] == ["outer"]


def test_state_is_written_back():
    def step(state, y, scale):
        state["x"] -= scale * jax.grad(density)(state["x"], y)

    ours, theirs = {"x": X}, {"x": X}
    tiled(step)(ours, Y, scale=0.1)
    step(theirs, Y, scale=0.1)
    assert_same(ours, theirs)
