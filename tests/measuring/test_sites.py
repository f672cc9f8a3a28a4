"""Each accumulation's error, against its terms added up in float64."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import run_state
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import AUTO, BF16, EXPLICIT, error, normal, put, wide
from tests.precision.cases import BIAS, CASES, TERMS, add, one_gradient, rows, through
from tests.precision.test_kinds import ACROSS_DEVICES

pytestmark = pytest.mark.usefixtures("default_promotion")

X = normal((4, 4096, 3), BF16) + BF16(0.5)


def total(x):
    return lax.reduce_sum(x, (0,))


def close(value):
    return pytest.approx(value, rel=1e-3, abs=1e-6)


def error_of_totals(x):
    """Over all of `x[i]`, each summed by itself."""
    return error(np.stack([jax.jit(total)(part) for part in x]), wide(x).sum(1))


@pytest.mark.parametrize("name", CASES)
def test_the_worst_site_explains_the_error(name):
    fn = CASES[name]
    measured = bx.measure(fn, BIAS, TERMS)
    (output,), site = measured.outputs, next(site for site in measured.sites if site.backward)
    exact = jax.jit(fn)(BIAS.astype(jnp.float32), TERMS.astype(jnp.float32))
    assert output.error == pytest.approx(error(jax.jit(fn)(BIAS, TERMS), exact), rel=1e-2)
    assert output.precise_error < 0.004
    assert site.kind == name.split(":")[0]
    assert 0.4 < site.error / min(output.error, 1) < 2
    assert site.filename.endswith(("cases.py", "oracles.py"))


def test_a_site_has_its_line_and_its_count():
    (site,) = bx.measure(total, X[0]).sites
    assert (site.filename, site.lineno) == (__file__, inspect.getsourcelines(total)[1] + 1)
    assert (site.kind, site.terms, site.backward) == ("sum", 4096, False)
    assert site.error == close(error_of_totals(X[:1]))


def in_while(x):
    def step(state):
        i, totals = state
        return i + 1, totals.at[i].set(total(x[i]))

    return lax.while_loop(lambda state: state[0] < len(x), step, (0, x[:, 0]))[1]


def in_the_test_of_a_while(x):
    going = lambda i: (total(x[i]).min() > 0) & (i < len(x) - 1)  # noqa: E731
    return x[lax.while_loop(going, lambda i: i + 1, 0)]


def custom_jvp(x):
    fn = jax.custom_jvp(lambda x: x[0])
    fn.defjvp(lambda primals, _: (primals[0][0], total(primals[0])))
    return jax.jvp(fn, (x,), (x,))[1]


def custom_vjp(x):
    fn = jax.custom_vjp(add)
    fn.defvjp(lambda *args: (add(*args), None), lambda _, g: (total(g), g))
    return jax.vjp(fn, x[0], x)[1](x)[0]


def solved(x):
    return lax.custom_linear_solve(lambda v: v, x[0], lambda _, b: b + total(x))


def each(fn):
    return lambda x: lax.map(fn, x)


def undifferentiated(wrap, rule):
    def fn(x):
        inner = wrap(total)
        rule(inner)
        return inner(x)

    return each(fn)


INSIDE = {
    "scan": each(total),
    "a reversed, unrolled scan": lambda x: lax.scan(
        lambda c, x: (c, total(x)), 0, x, reverse=True, unroll=2
    )[1],
    "nested scans": lambda x: each(each(total))(x.reshape(2, 2, -1, 3)),
    "while_loop": in_while,
    "the test of a while_loop": in_the_test_of_a_while,
    "cond": each(lambda x: lax.cond(x[0, 0] < 99, total, lambda x: x[0], x)),
    "checkpoint": lambda x: each(jax.checkpoint(lambda x: total(x)))(x),
    "vmap": jax.vmap(total),
    "jit": each(jax.jit(total)),
    "a jvp rule": each(custom_jvp),
    "a vjp rule": each(custom_vjp),
    "custom_jvp": undifferentiated(jax.custom_jvp, lambda f: f.defjvp(lambda x, t: (x, t))),
    "custom_vjp": undifferentiated(jax.custom_vjp, lambda f: f.defvjp(lambda x: x, lambda r, g: g)),
    "custom_linear_solve": each(solved),
}


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize("name", INSIDE)
def test_all_runs_of_a_site_count(name, flags, request):
    if flags:
        request.getfixturevalue("upgraded")
    x = (
        X * jnp.array([1, 0.01, 3, 1], BF16)[:, None, None]
        - jnp.array([0, 0, 1.5, 0], BF16)[:, None, None]
    )
    (site,) = bx.measure(INSIDE[name], x).sites
    assert site.error == close(error_of_totals(x))


def test_a_branch_that_is_not_taken_has_no_error():
    def fn(x, take):
        return lax.cond(take, total, lambda x: x[0], x)

    errors = [bx.measure(fn, X[0], jnp.array(take)).sites[0].error for take in (False, True)]
    assert errors == [0, close(error_of_totals(X[:1]))]


def test_loops_of_different_lengths_under_vmap():
    def fn(x, steps):
        return lax.fori_loop(0, steps, lambda i, total: total + x[i], jnp.zeros(3, BF16))

    steps = jnp.array([4096, 10, 0, 700])
    (site,) = bx.measure(jax.vmap(fn), X, steps).sites
    exact = np.stack([wide(x)[:n].sum(0) for x, n in zip(X, steps, strict=True)])
    assert (site.terms, site.error) == (None, close(error(jax.vmap(fn)(X, steps), exact)))


def test_a_site_is_not_blamed_for_its_terms():
    """The second sum is given wrong terms, and adds them well."""
    measured = bx.measure(lambda x: total(lax.reduce_sum(x, (0, 1, 2))), TERMS)
    first, second = measured.sites
    assert (first.terms, second.terms) == (32768, 4)
    assert second.error < 0.01 < min(first.error, measured.outputs[0].error)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_size_of_the_terms_does_not_matter(scale):
    x = (X * scale).astype(BF16)
    measured = bx.measure(each(total), x)
    assert measured.sites[0].error == close(error_of_totals(x))
    assert measured.outputs[0].error == close(error_of_totals(x))


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [("a", "b"), ("a",)])
def test_each_device_of_a_shard_map_counts(mesh, check_vma, axes):
    specs = {"in_specs": P(axes), "out_specs": P(axes), "check_vma": check_vma}
    fn = jax.shard_map(each(total), mesh=mesh, axis_names=set(axes), **specs)
    x = X * jnp.array([1, 0.01, 3, -1], BF16)[:, None, None]
    with jax.set_mesh(mesh):
        measured = bx.measure(fn, put(x, mesh, axes))
    assert measured.sites[0].error == close(error_of_totals(x))
    assert measured.outputs[0].error == close(error_of_totals(x))


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("set_mesh", [True, False])
def test_sharded_arguments(mesh, set_mesh):
    x = put(X.reshape(2, 2, -1, 3), mesh, None, "b", "a")
    fn = each(jax.vmap(total))
    with jax.set_mesh(mesh if set_mesh else None):
        measured, got = bx.measure(fn, x), jax.jit(fn)(x)
    assert measured.sites[0].error == close(error(got, wide(x).sum(2)))
    assert measured.outputs[0].error == close(measured.sites[0].error)


def test_a_loop_around_a_region_of_automatic_axes():
    fn = each(jax.sharding.auto_axes(total, out_sharding=P()))
    with jax.set_mesh(EXPLICIT):
        (site,) = bx.measure(fn, put(X, EXPLICIT)).sites
    assert site.error == close(error_of_totals(X))


def test_a_jit_keeps_its_shardings():
    sharding = jax.NamedSharding(AUTO, P(("a", "b")))
    fn = jax.jit(total, in_shardings=sharding, out_shardings=jax.NamedSharding(AUTO, P()))
    (site,) = bx.measure(fn, np.asarray(X[0])).sites
    assert site.error == close(error(fn(np.asarray(X[0])), wide(X[0]).sum(0)))


@pytest.mark.parametrize("name", ACROSS_DEVICES)
def test_sums_across_devices(name):
    check_vma, collect = ACROSS_DEVICES[name]
    specs = {"in_specs": P("a"), "out_specs": P("a"), "check_vma": check_vma}
    fn = jax.shard_map(lambda x: collect(one_gradient(x, x)), **specs)
    with jax.set_mesh(EXPLICIT):
        (site,) = bx.measure(fn, put(normal((512,), BF16), EXPLICIT, "a")).sites
    assert (site.kind, site.terms) == ("collective", 2)
    assert 0.001 < site.error < 0.003  # one rounding


def test_an_unreduced_sum():
    def fn(x):
        return lax.reduce_sum(one_gradient(x, x), (0,), out_sharding=P(unreduced={"a"}))

    with jax.set_mesh(EXPLICIT):
        x = put(rows(TERMS), EXPLICIT, "a")
        measured, got = bx.measure(fn, x), jax.jit(lambda x: jax.reshard(fn(x), P()))(x)
    assert measured.sites[0].error == pytest.approx(error(got, wide(x).sum(0)), abs=0.002)
    assert measured.outputs[0].error == close(measured.sites[0].error)


def test_a_function_under_precise_has_no_site_left():
    measured = bx.measure(bx.precise(through(add)), BIAS, TERMS)
    assert measured.sites == []
    assert measured.outputs[0].error == measured.outputs[0].precise_error < 0.004


def test_a_function_under_fast():
    def fn(x, y):
        return lax.reduce_sum(jnp.abs(x[:, None] - y), (1,))

    x = normal((2048,), BF16)
    measured = bx.measure(bx.fast(fn), x, x)
    exact = np.abs(wide(x)[:, None] - wide(x)).sum(1)
    assert measured.outputs[0].error == close(error(bx.fast(fn)(x, x), exact))
    assert measured.sites[0].error < 0.01


def test_a_site_that_no_probe_reaches_is_not_called_right():
    def write(refs):
        refs[1][...] = total(refs[0][...])

    measured = bx.measure(lambda x: run_state(write)((x, x[0]))[1], X[0])
    assert math.isnan(measured.sites[0].error)
    assert "No probe can reach 1 accumulation" in str(measured)
    assert measured.outputs[0].error == close(error_of_totals(X[:1]))
