"""Each rewrite alone: the new program has the old one's values and gradients. Nothing is tiled."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.nn import logsumexp

from broadax._compat import open_jaxpr
from broadax._internals import HIGH_LEVEL
from broadax._jaxpr.graph import Program
from broadax._jaxpr.inlining import inlined, is_plain_call, traced_as
from broadax._tiling import pipeline
from broadax._tiling.markers import retried_p, scale_p
from broadax._tiling.options import Options, Setting
from broadax._tiling.rewrites.driver import large, rewrite, rewritten
from broadax._tiling.targets import target_for
from tests.oracles import normal
from tests.tiling.cases import assert_same, distances, kernel, loss_of

SETTING = Setting(Options(256), target_for("cpu", 256))
TIDY = [pipeline.calls, pipeline.duplicates, pipeline.dead_code]


class Case(NamedTuple):
    fn: Any
    before: list = TIDY
    """The rewrites that prepare for it."""
    is_for_gradients: bool = False
    """Whether only the program of a gradient has something to rewrite."""


def each_pair_once(x, y):
    return jnp.tanh(distances(x, x)[jnp.triu_indices(len(x), 1)] - y[0, 0]).sum()


def filled(x, y):
    i, j = jnp.tril_indices(len(x), -2, len(y))
    return (x @ y.T).at[i, j].set(y[0, 0]), (y[:, None] * x).at[j, i].set(3)


def across_a_branch(x, y):
    d = x @ y.T
    least = lax.cond(x[0, 0] > 0, lambda m: m, lambda m: m * 1, d.min(1, keepdims=True))
    return jnp.exp(least - d).sum(1)


def in_a_loop(x, y):
    k = kernel(x, y)
    return lax.scan(lambda v, _: (jnp.tanh(k.T @ (k @ v) / 99), None), y, length=3)[0]


def horner(x, y):
    k = kernel(x, y)
    return lax.scan(lambda total, c: (total * k + c, None), k, y[:5, 0], reverse=True)[0].sum(1)


def potential(x, y):
    return logsumexp(-distances(x, lax.stop_gradient(y)), 1)


def solved(x, y):
    matrix = lineax.MatrixLinearOperator(kernel(x, x) + 9 * jnp.eye(len(x)))
    return lineax.linear_solve(matrix, x[:, 0] * y[0, 0], lineax.LU(), throw=False).value


def ranked(x, y):
    d = x[:, :1] * y[:, 0]
    nearest = lax.approx_min_k(d + jnp.arange(len(y)) / 99, 3)[0]  # its ties have no order
    return jnp.sort(d)[:, -4:], y[jnp.argsort(d)[:, :3]], y[jnp.argsort(-d)[:, ::-1][:, 1]], nearest


def labelled(x, y):
    d, rows = distances(x, y), jnp.arange(len(x))
    labels = rows * 5 - 60  # of which some are negative, and some out of range
    return d[rows, labels], d.T.at[labels, rows].get(mode="fill", fill_value=2), jnp.diag(d[:, :37])


def scattered(x, y):
    d = distances(x, y)
    bins = (d > 1).astype(int) + (d > 4) * 7  # of which 7 and 8 are out of range
    return y[:5, 0].at[bins].add(jnp.tanh(d)), x[:5, 1].at[bins].max(d)


def two_softmaxes(x, y):
    return logsumexp(s := -distances(x, y), 1), jax.nn.softmax(s) @ y


def many_kernels(x, y):
    return jax.vmap(lambda point: kernel(y[:4] + point, y[:4]) + 4 * jnp.eye(4))(x)


def wide(x):
    return jnp.concatenate([x, jnp.tanh(x)], 1)


CASES = {
    "einsums": Case(lambda x, y: jnp.einsum("ik,jk,jl->il", x, y, y), []),
    "triangles": Case(each_pair_once, []),
    "filled_triangles": Case(filled, [pipeline.triangles]),
    "slices_of_masks": Case(
        lambda x, y: (x @ y.T) * jnp.tri(99, 88, 2)[7 : 7 + len(x), 3 : 3 + len(y)]
    ),
    "short_loops": Case(horner),
    "crossing_ties": Case(across_a_branch),
    "control_flow": Case(in_a_loop),
    "high_level_functions": Case(lambda x, y: jnp.ldexp(x @ y.T, 3).sum(0), []),
    "calls": Case(lambda x, y: jax.jit(jax.nn.softplus)(x @ y.T).sum(0), []),
    "idle_pins": Case(across_a_branch, [*TIDY, pipeline.crossing_ties]),
    "solvers": Case(solved),
    "products_as_matmuls": Case(lambda x, y: (wide(x)[:, None] * wide(y)).sum(-1)),
    "duplicates": Case(lambda x, y: kernel(x, y).sum(0) + kernel(x, y).max(0), []),
    "triangles_as_masks": Case(each_pair_once, [pipeline.triangles, *TIDY]),
    "rankings_as_top_k": Case(ranked),
    "rows_as_batches": Case(labelled),
    "scatters_as_reductions": Case(scattered),
    "slices_before_matmuls": Case(lambda x, y: logsumexp(jnp.tanh(x @ y.T)[1:-2], 1)),
    "costly_slices_before_matmuls": Case(lambda x, y: jax.nn.log_softmax(x @ y.T)[-9:-1]),
    "rows_before_matmuls": Case(lambda x, y: jnp.tanh(x @ y.T + y[:, 0])[jnp.array([3, -1, 3, 9])]),
    "one_hots_as_indices": Case(
        lambda x, y: jax.nn.one_hot(x.argmax(1) * 70 - 5, 164) @ jnp.tile(y, (4, 1))
    ),
    "empty_parts": Case(lambda x, y: lax.associative_scan(jnp.add, x[:32] @ y.T)),
    "repetitions_as_broadcasts": Case(lambda x, y: jnp.tile(x @ y.T, (2, 1, 3))),
    "bits_as_hashes": Case(lambda x, y: x @ y.T * jax.random.normal(jax.random.key(1), (37, 41))),
    "results_apart": Case(lambda x, y: jnp.linalg.det(many_kernels(x, y))),
    "loops_as_pieces": Case(
        lambda x, y: lax.scan(lambda h, k: (h := h / 2 + k, h), y[:, 0], kernel(x, y))[1]
    ),
    "shared_powers": Case(two_softmaxes),
    "late_factors": Case(potential, is_for_gradients=True),
    "dead_code": Case(lambda x, y: (kernel(x, y), x.sum() * y)[1], []),
}
FOR_A_GPU = {"rows_as_batches"}
HIGH_LEVEL_ONLY = "einsums", "high_level_functions"
"""Older versions of JAX trace no such primitives."""


def awkward(kind):
    x, y = normal((37, 3), seed=1), normal((41, 3), seed=2)
    if kind == "ties and zeros":
        return np.round(x), np.round(y)
    return x * np.logspace(-20, 1, len(x), dtype=np.float32)[:, None], y


def evaluated(jaxpr, consts, *args, attempt=0, seconds=None):
    """`scale_p` and `retried_p` have no value of their own, so this makes both attempts."""
    if not any(eqn.primitive is scale_p for eqn in jaxpr.eqns):
        return jax.core.eval_jaxpr(jaxpr, consts, *args)
    if seconds is None:
        evaluated(jaxpr, consts, *args, attempt=1, seconds=(seconds := {}))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    for eqn in jaxpr.eqns:
        operands = [x.val if isinstance(x, core.Literal) else values[x] for x in eqn.invars]
        if eqn.primitive is scale_p:
            made = jnp.array(2.0 ** eqn.params["shifts"][attempt], eqn.params["dtype"])
        elif eqn.primitive is retried_p:
            made = seconds.setdefault(eqn.outvars[0], operands[0])
        else:
            made = eqn.primitive.bind(*operands, **eqn.params)
        values |= zip(eqn.outvars, made if eqn.primitive.multiple_results else [made], strict=True)
    return [values[x] for x in jaxpr.outvars]


def after(name, fn, args):
    """`fn` as the rewrite leaves it, and whether that has changed it."""
    closed = inlined(jax.make_jaxpr(fn)(*args), is_plain_call if name != "calls" else lambda _: 0)
    jaxpr, consts = open_jaxpr(closed), closed.consts
    jaxpr = (
        jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]) if consts else jaxpr
    )
    if name in HIGH_LEVEL_ONLY and not any(
        HIGH_LEVEL in op.eqn.params for op in Program(closed).ops
    ):
        pytest.skip("this JAX traces no high-level primitive here")
    setting = SETTING._replace(target=target_for("cuda", 256)) if name in FOR_A_GPU else SETTING
    old = rewritten(jaxpr, CASES[name].before, setting)
    new = rewritten(old, [getattr(pipeline, name)], setting)
    return partial(evaluated, new, (), *consts), str(new) != str(old)


def test_each_rewrite_of_the_pipeline_has_a_case():
    stages = "broadax._tiling.rewrites.", "broadax._tiling.remat."
    found = {
        k for k, v in vars(pipeline).items() if getattr(v, "__module__", "").startswith(stages)
    }
    of_constants = {"ranges_as_iotas", "equal_masks"}  # see below
    assert found - {"rewritten", *of_constants} == set(CASES)


@pytest.mark.each
@pytest.mark.parametrize("kind", ["ties and zeros", "rows from 1e-20 to 10"])
@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_keeps_values_and_gradients(name, kind):
    fn, args, gradient = CASES[name].fn, awkward(kind), partial(jax.grad, argnums=(0, 1))
    expected = jax.jit(lambda *args: (fn(*args), gradient(loss_of(fn))(*args)))(*args)
    values, gradients = map(jax.tree.leaves, expected)
    new, is_changed = after(name, fn, args)
    assert_same(jax.jit(new)(*args), values)
    backward, is_backward_changed = after(name, gradient(loss_of(fn)), args)
    assert_same(jax.jit(backward)(*args), gradients)
    assert is_backward_changed if CASES[name].is_for_gradients else is_changed
    if getattr(pipeline, name) in pipeline.BEFORE_WRAPPING:  # a derivative may come after these
        assert_same(list(jax.jit(gradient(loss_of(new)))(*args)), gradients)


def constants_read(each, fn):
    closed = each(inlined(jax.make_jaxpr(fn)(x := normal((40, 40))), is_plain_call), SETTING)
    assert_same(core.jaxpr_as_fun(closed)(x), [fn(x)])
    jaxpr = open_jaxpr(closed)
    return sum(any(x is var for eqn in jaxpr.eqns for x in eqn.invars) for var in jaxpr.constvars)


@pytest.mark.each
@pytest.mark.parametrize("start", [0, 1])
def test_a_constant_that_counts_from_zero_is_not_read(start):
    assert constants_read(pipeline.ranges_as_iotas, lambda x: x * (start + np.arange(40))) == start


@pytest.mark.each
@pytest.mark.parametrize("diagonal", [0, 1])
def test_of_equal_masks_one_is_read(diagonal):
    def fn(x):
        return sum(jnp.where(np.tri(40, k=k, dtype=bool), x, k) for k in (0, diagonal))

    assert constants_read(pipeline.equal_masks, fn) == 1 + diagonal


def doubling(op, _):
    return {op: traced_as(op.eqn, lambda x: x + x, op.eqn.invars)}


def names_after(each, fn, size):
    jaxpr = open_jaxpr(jax.make_jaxpr(fn)(np.ones(size, np.float32)))
    new = rewritten(jaxpr, [each], SETTING)
    return new is not jaxpr and [eqn.primitive.name for eqn in new.eqns]


def test_the_driver_changes_each_match_and_nothing_else():
    def fn(x):
        return lax.sin(lax.cos(lax.sin(x)))

    assert names_after(rewrite(large(lax.sin_p))(doubling), fn, 65) == ["add", "cos", "add"]
    assert not names_after(rewrite(large(lax.sin_p))(doubling), fn, 64)
    assert names_after(rewrite(large(lax.sin_p), True)(doubling), fn, 65) == ["add", "cos", "sin"]


def test_of_two_matches_that_change_one_operation_the_first_does():
    @rewrite(large(lax.sin_p, lax.exp_p))
    def with_the_operand(op, site):
        return doubling(op, site) | doubling(op.operands[0].op, site)

    def fn(x):
        return lax.sin(y := lax.cos(x)), lax.exp(y)

    assert names_after(with_the_operand, fn, 65) == ["add", "add", "exp"]
