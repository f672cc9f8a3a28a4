"""`precise` and `audit` on models from Flax linen and Equinox."""

from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import broadax as bx
from tests.oracles import BF16, error
from tests.precision.zoo import MODELS

pytestmark = pytest.mark.usefixtures("default_promotion")


def biases(grads):
    leaves = jax.tree.leaves_with_path(grads)
    return np.concatenate(
        [np.ravel(g) for path, g in leaves if "bias" in jax.tree_util.keystr(path)]
    )


def check_model(build, jit):
    """Gradients come closer to those of float32, and nothing is left to report."""
    gradient, args = build(jnp.float32)
    reference = biases(jit(gradient)(*args))
    gradient, args = build(BF16)
    stock, fixed = jit(gradient)(*args), bx.precise(gradient)(*args)
    chex.assert_trees_all_equal_shapes_and_dtypes(fixed, stock)
    assert error(biases(fixed), reference) < 0.03
    if jax.default_backend() == "cpu":  # other backends may widen on their own
        assert error(biases(fixed), reference) < error(biases(stock), reference)

    report = bx.audit(gradient, *args)
    assert {finding.rule for finding in report.findings} == {"low-precision-sum"}
    places = {Path(entry.filename).parent.name for entry in report.broadcasts}
    assert places <= {"benchmarks", "precision"}
    assert bx.audit(bx.precise(gradient), *args).findings == []


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_unmodified_models(name):
    check_model(MODELS[name], eqx.filter_jit)
