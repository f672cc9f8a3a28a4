"""The programs that `measure` runs compile for each chip, in bounded memory."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.models import Transformer
from broadax._jaxpr.graph import Program
from broadax._jaxpr.replay import replay
from broadax._measuring.norms import compare
from broadax._measuring.overflow import Overflows
from broadax._measuring.probes import Probes, sites_of
from broadax._measuring.reference import Reference
from chips.accumulations import gradient
from chips.compilers import array, compiled, mesh_of, scratch
from tests.oracles import BF16
from tests.precision.cases import BIAS, CASES, TERMS

pytestmark = pytest.mark.usefixtures("default_promotion")


def forms(fn, *args):
    """The reference, and the runs with probes and in search of an overflow, all uncompiled."""
    with jax.sharding.use_abstract_mesh(args[0].sharding.mesh.abstract_mesh):
        closed = jax.make_jaxpr(fn)(*args)
    program = Program(closed)
    gauges = Probes(sites_of(program)), Overflows(program)
    assert gauges[0].sites
    reference = core.jaxpr_as_fun(Reference(closed).closed)
    return reference, *(partial(replay, program, gauge) for gauge in gauges)


NAMES = [
    "sum: cond",
    "sum: ties in checkpoint",
    "scatter: few rows of many",
    "carry: while_loop",
    "carry: with_refs",
    "window: max pooling",
]


@pytest.mark.parametrize("name", NAMES)
def test_each_program_compiles_and_the_reference_is_float32(name, chip):
    args = [array(mesh_of(chip), x.shape, x.dtype) for x in (BIAS, TERMS)]
    reference, *gauged = (compiled(form, *args) for form in forms(CASES[name], *args))
    assert {x.dtype for x in reference.out_info} == {jnp.dtype("float32")}
    assert all(program.out_info for program in gauged)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_probes_gather_no_terms_from_other_devices(kind, chip):
    mesh = mesh_of(chip, 4, kind)
    layer = jax.shard_map(
        lambda b, x: lax.map(lambda row: row + b, x), in_specs=(P(), P("data")), out_specs=P("data")
    )
    args = array(mesh, (128,), BF16), array(mesh, (64, 512, 128), BF16, "data")
    _, probed, _ = forms(lambda b, g: gradient(lambda b: layer(b, g))(b, g), *args)
    assert "all-gather" not in compiled(probed, *args).as_text()


def test_a_comparison_stores_no_copy(chip):
    got, exact = (array(mesh_of(chip), (8192, 4096), dtype) for dtype in (BF16, jnp.float32))
    assert scratch(compiled(compare, got, exact)) < 2**20


def test_a_transformer_needs_under_three_times_its_memory(chip):
    mesh, model = mesh_of(chip), Transformer(BF16, 2, 256, 1000)
    tokens = array(mesh, (32, 256), jnp.int32)
    leaves, tree = jax.tree.flatten(
        jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 256), int))
    )
    args = tokens, *(array(mesh, x.shape, x.dtype) for x in leaves)

    def fn(tokens, *leaves):
        loss = lambda params: model.apply(params, tokens).astype(jnp.float32).var()  # noqa: E731
        return jax.grad(loss)(tree.unflatten(leaves))

    stock, *others = (scratch(compiled(f, *args)) for f in (fn, *forms(fn, *args)[:2]))
    assert max(others) < 3 * stock
