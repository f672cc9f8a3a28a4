"""What broadax assumes of JAX's primitives. These fail when a release changes that."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import broadax as bx
from broadax._jaxpr.calls import read_call
from broadax._jaxpr.graph import Link
from tests.oracles import AUTO, error, wide
from tests.precision.cases import BIAS, TERMS, add, rows, through

pytestmark = pytest.mark.usefixtures("default_promotion")

# Each program gives `a` to `sin` and `b` to `cos`, inside its primitive, and returns an `exp`.
ARGUMENTS = jnp.ones(3), jnp.ones(3), jnp.ones(3)


def core_of(a, b, c):
    return c + 1, jnp.exp(jnp.sin(a) + jnp.cos(b))


def by_scan(a, b, c):
    step = lambda carry, x: (core_of(a, b, carry + x)[::-1][0], x)  # noqa: E731
    return lax.scan(step, jnp.exp(c), jnp.stack([c, c]))


def by_while(a, b, c):
    going = lambda state: (jnp.sin(a) + state[0]).sum() < 9  # noqa: E731
    step = lambda state: (state[0] + 1, jnp.exp(jnp.cos(b)))  # noqa: E731
    return lax.while_loop(going, step, (c, jnp.exp(c)))


def by_solve(a, b, c):
    solve = lambda _, x: jnp.exp(jnp.cos(b) * x)  # noqa: E731
    return c, lax.custom_linear_solve(lambda x: jnp.sin(a) * x, c, solve, lambda _, x: x * c)


def with_jvp(*args):
    fn = jax.custom_jvp(core_of)
    fn.defjvp(lambda primals, tangents: jax.jvp(core_of, primals, tangents))
    return fn(*args)


def with_vjp(a, b, c):
    fn = jax.custom_vjp(core_of)
    fn.defvjp(lambda *args: (core_of(*args), None), lambda _, g: (g[1], g[1], g[0]))
    return fn(a, b, c)


def with_vmap(*args):
    fn = jax.custom_batching.custom_vmap(core_of)
    fn.def_vmap(lambda size, batched, *args: (core_of(*args), (True, True)))
    return fn(*args)


def by_linear_call(a, b, c):
    return jax.custom_derivatives.linear_call(
        lambda kept, c: core_of(*kept, c), lambda _, g: g[0], (a, b), c
    )


PROGRAMS = {
    "jit": jax.jit(core_of),
    "scan": lambda *args: by_scan(*args)[::-1],
    "while": by_while,
    "cond": lambda a, b, c: lax.cond(c[0] > 0, core_of, lambda a, b, c: core_of(a, b, -c), a, b, c),
    "remat2": lambda *args: jax.checkpoint(core_of)(*args),
    "shard_map": jax.shard_map(core_of, mesh=AUTO, in_specs=P(), out_specs=P()),
    "custom_linear_solve": by_solve,
    "custom_jvp_call": with_jvp,
    "custom_vjp_call": with_vjp,
    "custom_vmap_call": with_vmap,
    "linear_call": by_linear_call,
}


def check_wiring(fn):
    program = read_call(lambda *args: fn(*args), ARGUMENTS, {})
    a, b, _ = program.top.inputs
    for name, source in ("sin", a), ("cos", b):
        operands = [op.operands[0] for op in program.ops if op.name == name and op.owner]
        assert operands
        assert all(operand.sources() == {source} for operand in operands)
    assert isinstance(program.top.outputs[1].maker, Link)
    assert {value.maker.name for value in program.top.outputs[1].sources()} == {"exp"}
    return {op.name for op in program.ops}


@pytest.mark.parametrize("name", PROGRAMS)
def test_operands_and_results_line_up(name):
    names = check_wiring(PROGRAMS[name])
    assert name in names or names & {"RematTraced", "CustomJVPTraced", "CustomVJPTraced"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_the_upgrade_flags_on(name, upgraded):
    check_wiring(PROGRAMS[name])


def test_loops_know_their_carries_and_steps():
    ops = read_call(lambda *args: (by_scan(*args), by_while(*args)), ARGUMENTS, {}).ops
    loops = [(op.wiring.carried, op.wiring.steps) for op in ops if op.wiring.carried]
    assert loops == [(range(2, 3), 2), (range(2, 4), None)]


@pytest.mark.parametrize(
    ("transform", "backward"),
    [(lambda f: f, []), (jax.grad, ["mul"]), (lambda f: jax.grad(jax.checkpoint(f)), ["mul"])],
)
def test_a_backward_pass_is_told_from_a_forward_one(transform, backward):
    ops = read_call(transform(lambda x: jnp.exp(x)), (jnp.ones(()),), {}).ops
    assert [op.name for op in ops if op.backward and not op.bodies] == backward


def calling(name, hold):
    """A third party's primitive, which runs a gradient that `hold` keeps in its parameters."""
    closed = jax.make_jaxpr(through(add))(BIAS, TERMS)
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda bias, *_, **__: bias)

    def run(*args, held):
        return core.jaxpr_as_fun(getattr(held, "jaxpr_", held))(*args)[0]

    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    return lambda *args: primitive.bind(*args, held=hold(closed))


@dataclasses.dataclass(frozen=True)
class Holder:
    jaxpr_: object


def test_an_unknown_primitive_is_named_and_its_jaxpr_still_read():
    fn = bx.precise(calling("their_call", lambda closed: closed))
    with pytest.warns(UserWarning, match="cannot follow values .* `their_call`") as seen:
        got = fn(BIAS, TERMS)
    assert seen[0].filename == __file__
    assert error(got, wide(rows(TERMS)).sum(0)) < 2**-8


@pytest.mark.parametrize("run", [bx.audit, lambda fn, *args: bx.precise(fn)(*args)])
def test_a_jaxpr_that_cannot_be_read_is_warned_of(run):
    with pytest.warns(UserWarning, match="cannot read the program inside `their_secret`"):
        run(calling("their_secret", Holder), BIAS, TERMS)


def test_a_kernel_is_warned_of_and_left_as_it_is():
    def kernel(x, out):
        out[...] = 2 * x[...]

    fn = pl.pallas_call(kernel, jax.ShapeDtypeStruct((3,), jnp.float32), interpret=True)
    with pytest.warns(UserWarning, match="`pallas_call`"):
        assert bx.precise(fn)(jnp.ones(3)).tolist() == [2, 2, 2]


def test_no_function_of_jax_itself_is_warned_of():
    def fn(x):
        matrix = jnp.diag(x) + 1
        solved = jax.scipy.sparse.linalg.cg(matrix, x)[0] + jnp.linalg.solve(matrix, x)
        pooled = lax.reduce_window(x, 1.0, lax.mul, (2,), (1,), "SAME")
        noise = jax.random.gamma(jax.random.key(0), x)
        echo = jax.pure_callback(lambda x: x, jax.typeof(x), lax.stop_gradient(x))
        jax.debug.print("{}", x[0])
        return jnp.sort(solved + noise + echo).at[0].mul(2).sum(), pooled

    with warnings.catch_warnings(record=True, action="always") as seen:
        bx.audit(fn, jnp.ones(3))
    assert [str(w.message) for w in seen] == []
