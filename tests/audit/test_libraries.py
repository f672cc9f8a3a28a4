"""Accidents that pass through NumPyro, which lines up and broadcasts its arguments itself."""

from functools import partial

import jax
import jax.numpy as jnp
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer.util import log_density, potential_energy

import broadax as bx

pytestmark = pytest.mark.usefixtures("default_promotion")

N = 6
KEY = jax.random.key(0)


def findings_each_way(fn, *args, rules=None):
    """Run eagerly under a watch, lowered under one, and audited."""
    for form in (fn, jax.jit(fn).lower):
        with bx.watch("record", rules=rules) as report:
            form(*args)
        yield report.findings
    if rules is None:
        yield bx.audit(fn, *args).findings


CALLS = {
    "labels": lambda c, v: dist.Categorical(logits=jnp.ones((N, 3))).log_prob(c.astype(int)),
    "shared labels": lambda c, v: jax.vmap(lambda x: dist.Categorical(x).log_prob(c.astype(int)))(
        jnp.full((2, N, 4), 0.25)
    ),
    "loc and scale": lambda c, v: dist.Normal(c, v).log_prob(c),
    "a draw": lambda c, v: dist.Normal(c, v).sample(KEY),
    "a divergence": lambda c, v: dist.kl_divergence(dist.Normal(v, c), dist.Normal()),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_stray_column_is_found_and_an_added_axis_is_not(name):
    call, column, vector = CALLS[name], jnp.ones((N, 1)), jnp.ones(N)
    for findings in findings_each_way(call, column, vector):
        assert {(f.rule, f.lineno) for f in findings} == {("outer", call.__code__.co_firstlineno)}
        assert findings[0].library.startswith("numpyro.")
    assert not any(findings_each_way(lambda v, w: call(v[:, None], w), vector, 2 * vector))


@pytest.mark.slow
def test_a_column_may_meet_a_square_array_and_a_library_may_make_its_own_pairs():
    def fn(column, square, vector):
        mixture = dist.MixtureSameFamily(dist.Categorical(logits=vector), dist.Normal(vector))
        rows = dist.Normal(column).expand((N, N))
        return rows.log_prob(square).sum() + rows.sample(KEY) + mixture.log_prob(-vector).sum()

    arguments = jnp.ones((N, 1)), jnp.ones((N, N)), jnp.ones(N)
    assert not any(findings_each_way(fn, *arguments, rules=["outer", "collapsed"]))


def model(x, y):
    weights = numpyro.sample("weights", dist.Normal().expand((2, 1)))
    mean = x @ weights
    numpyro.sample("first", dist.Normal(mean, 1.0), obs=y)
    numpyro.sample("second", dist.Bernoulli(jax.nn.sigmoid(x[:, 0])), obs=x[:, :1])


@pytest.mark.slow
def test_a_bug_in_a_model_is_placed_at_its_sample_line():
    def fn(weights, x, y):
        return log_density(model, (x, y), {}, {"weights": weights})[0]

    first, arguments = model.__code__.co_firstlineno, map(jnp.ones, [(2, 1), (N, 2), N])
    for findings in findings_each_way(jax.grad(fn), *arguments):
        assert sorted({finding.lineno for finding in findings}) == [first + 3, first + 4]
        assert findings[0].origins == (None, (__file__, first + 2))


def test_data_that_a_librarys_jit_closes_over_does_not_draw_the_finding_to_its_line():
    with bx.watch("record") as report:
        data = jnp.ones((N, 2)), jnp.ones(N)
        jax.jit(partial(potential_energy, model, data, {}))({"weights": jnp.ones((2, 1))})
    first = model.__code__.co_firstlineno
    assert {finding.lineno for finding in report.findings} == {first + 3, first + 4}
