"""A matrix that is built outside control flow or a solver, and read inside it."""

from functools import partial

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.scipy.sparse import linalg

import broadax as bx
from benchmarks.idioms import nested_loops, sinkhorn, sinkhorn_step
from tests.oracles import normal, scratch
from tests.tiling.cases import (
    X,
    Y,
    assert_as_stock,
    assert_same,
    distances,
    kernel,
    largest_array,
    loss_of,
    most_scratch,
    points,
    tiled,
)


def repeated(step, start, length=10, **options):
    return lax.scan(lambda carry, _: (step(carry), None), start, length=length, **options)[0]


def until_settled(step, start):
    def moves(state):
        return abs(step(state) - state).max() > 1e-11

    return lax.while_loop(moves, step, start)


LOOPS = {
    "scan": repeated,
    "a short scan, backwards": partial(repeated, length=3, reverse=True),
    "with inputs and outputs": lambda step, v: lax.scan(
        lambda v, scale: (step(scale * v), step(v).sum()), v, v[:9]
    ),
    "map": lambda step, v: lax.map(lambda scale: step(scale * v), v[:9]),
    "three deep": lambda step, v: repeated(
        partial(repeated, partial(repeated, step, length=2), length=2), v, 3
    ),
    "one after another": lambda step, v: repeated(step, jnp.sin(repeated(step, v))),
    "checkpoint in a scan": lambda step, v: repeated(jax.checkpoint(step), v),
    "cond in a scan": lambda step, v: repeated(lambda v: lax.cond(v[0] > 0, step, jnp.cos, v), v),
    "a scan in a cond": lambda step, v: lax.cond(v[0] > 0, partial(repeated, step), step, v),
    "switch": lambda step, v: lax.switch(v[:3].argmax(), [jnp.sin, step, lambda v: step(-v)], v),
    "vmap of a scan": lambda step, v: jax.vmap(partial(repeated, step))(jnp.stack([v, -v])),
}


def around(loop):
    def fn(x, y):
        k = kernel(x, y)
        return loop(lambda v: jnp.tanh(k.T @ jnp.cos(k @ v / len(y)) / len(x)), y[:, 0])

    return fn


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_control_flow_computes_the_matrix_again(name):
    fn = around(LOOPS[name])
    assert_as_stock(fn, X, Y)
    assert largest_array(fn, points(40_000), points(39_000)) < 2**25


@pytest.mark.slow
def test_a_while_loop_whose_test_reads_the_matrix_too():
    fn = around(until_settled)
    with jax.enable_x64():
        x, y = X.astype(float), Y.astype(float)
        for transform in (lambda f: f), (lambda f: lambda *args: jax.jvp(f, args, args)):
            assert_same(jax.jit(transform(tiled(fn)))(x, y), jax.jit(transform(fn))(x, y), 1e-9)
    assert scratch(bx.fast(fn), points(40_000), points(39_000)) < 2**27


@pytest.mark.slow
def test_the_solver_of_a_custom_root():
    def root(step, v):
        return lax.custom_root(
            lambda v: v - step(v), v, lambda _, v: repeated(step, v), lambda _, b: b
        )

    assert_as_stock(around(root), X, Y)
    assert scratch(bx.fast(around(root)), points(40_000), points(39_000)) < 2**27


@pytest.mark.parametrize("fn", [sinkhorn, nested_loops])
@pytest.mark.parametrize("count", [16_000, 17_000])
def test_no_copy_is_stacked_on_either_side_of_a_gibibyte(fn, count):
    matrices = most_scratch(fn, points(count), points(count)) / (4 * count**2)
    assert matrices < (6 if 4 * count**2 <= 2**30 else 0.1)


@pytest.mark.slow
def test_a_matrix_that_a_loop_carries_is_stored():
    def fn(x, y):
        return repeated(lambda d: d - sinkhorn_step(d, y[:, 0]) / 9, distances(x, y), 3).min(1)

    assert_as_stock(fn, X, Y)


@pytest.mark.slow
def test_a_branch_that_is_not_taken_gives_no_nan():
    def fn(x, y):
        d = distances(x, y)
        return lax.cond(x.sum() > 99, lambda d: jnp.sqrt(-d), jnp.sin, d).sum(1)

    assert_as_stock(fn, X, Y)
    assert largest_array(fn, points(40_000), points(39_000)) < 2**25


def test_an_effect_in_a_loop_happens_once_a_step():
    seen = []

    def noted(step, v):
        return repeated(lambda v: (jax.debug.callback(seen.append, v[0]), step(v))[1], v)

    jax.block_until_ready(jax.grad(tiled(loss_of(around(noted))))(X, Y))
    jax.effects_barrier()
    assert len(seen) == 10


def by_lineax(operator, solver):
    return lambda k, b: lx.linear_solve(operator(k, b), b, solver(1e-9, 1e-9)).value


def as_a_matrix(k, _):
    return lx.MatrixLinearOperator(k, lx.positive_semidefinite_tag)


def as_a_function(k, b):
    return lx.FunctionLinearOperator(lambda v: k @ v, jax.typeof(b), lx.positive_semidefinite_tag)


SOLVERS = {
    "cg": lambda k, b: linalg.cg(k, b, tol=1e-9)[0],
    "preconditioned": lambda k, b: linalg.bicgstab(k, b, tol=1e-9, M=lambda v: v / jnp.diag(k))[0],
    "lineax, a matrix": by_lineax(as_a_matrix, lx.CG),
    "lineax, a function": by_lineax(as_a_function, lx.BiCGStab),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.slow
def test_a_linear_solve(name):
    def fn(x, b):
        return SOLVERS[name](kernel(x, x) / len(x) + jnp.eye(len(x), dtype=x.dtype), b[:, 0])

    with jax.enable_x64():
        assert_as_stock(fn, *(normal((53, 3), np.float64, i) for i in (0, 1)), tolerance=1e-7)
    assert most_scratch(fn, points(40_000), points(40_000)) < 2**27


def test_lineax_still_raises_where_it_fails():
    def fn(x):
        solver = lx.CG(1e-9, 1e-9, max_steps=1)
        return lx.linear_solve(as_a_matrix(kernel(x, x), None), x[:, 0], solver).value

    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(tiled(fn)(X))


def foreign(impl):
    """Another library's call of a jaxpr, which `impl` carries out outside `jit`."""
    call_p = core.Primitive("foreign_call")
    call_p.def_impl(impl)
    call_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals[0])
    mlir.register_lowering(call_p, mlir.lower_fun(evaluated, multiple_results=False))
    return lambda fn, *args: call_p.bind(*args, jaxpr=jax.make_jaxpr(fn)(*args))


def evaluated(*args, jaxpr):
    return core.jaxpr_as_fun(jaxpr)(*args)[0]


def row_sums(x, y):
    return jnp.sort(kernel(x, y), 1).sum(1)


def test_a_primitive_whose_impl_can_be_traced_is_opened():
    fn = partial(foreign(evaluated), row_sums)
    assert_same(tiled(fn)(X, Y), row_sums(X, Y))
    assert scratch(bx.fast(fn), points(40_000), points(40_000)) < 2**26


def test_any_other_is_named_and_fast_can_go_inside_it():
    call = foreign(lambda *args, jaxpr: evaluated(*map(np.asarray, args), jaxpr=jaxpr))
    large = points(40_000), points(40_000)
    with pytest.warns(UserWarning, match="foreign_call"):
        assert scratch(bx.fast(partial(call, row_sums)), *large) > 2**30
    assert scratch(partial(call, bx.fast(row_sums)), *large) < 2**26
    assert_same(jax.jit(partial(call, tiled(row_sums)))(X, Y), row_sums(X, Y))
