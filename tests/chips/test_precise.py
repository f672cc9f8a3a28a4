"""Each kind of accumulation is float32 in the compiled program, at little cost in memory."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import broadax as bx
from benchmarks.models import Transformer
from broadax._precision.kinds import KINDS
from chips.accumulations import gradient, mapped, weight
from chips.compilers import array, compiled, mesh_of, scratch
from chips.reading import COLLECTIVES, bits
from tests.oracles import BF16
from tests.precision.cases import BIAS, CARRIES, TERMS

pytestmark = pytest.mark.usefixtures("default_promotion")

ADDING = "add", "subtract"  # also those in the function that a reduce or a scatter applies


def scaled(x, g):
    """A gradient that is no sum."""
    return gradient(jnp.sin)(x, g)


def pooling(start, combine):
    return gradient(lambda x: lax.reduce_window(x, start, combine, (1, 3, 3, 1), (1,) * 4, "SAME"))


def microbatches(x, gs):
    return lax.scan(lambda total, g: (total + scaled(x[0], g), None), x[1], gs)[0]


# Each takes two arrays of one shape.
ON_ONE_DEVICE = {
    "ties": lambda x, g: gradient(lambda x: x.max((0, 1, 2)))(x, g[0, 0, 0]),
    "microbatches in a scan": microbatches,
    "microbatches in Python": lambda x, gs: sum(scaled(x[0], g) for g in gs),
    "a running sum": gradient(lambda x: x.cumsum(1)),
    "average pooling": pooling(0.0, lax.add),
    "max pooling": pooling(-jnp.inf, lax.max),
}


@pytest.mark.parametrize("name", ON_ONE_DEVICE)
def test_no_addition_is_left_in_16_bits(name, chip):
    x, fn = array(mesh_of(chip), (8, 32, 32, 128), BF16), ON_ONE_DEVICE[name]
    assert bits(compiled(bx.precise(fn), x, x), *ADDING) == {32}
    if chip == "H100":  # the others add bfloat16 in float32, and round between the additions
        assert 16 in bits(compiled(fn, x, x), *ADDING)


@pytest.mark.parametrize("name", ["while_loop", "with_refs"])
def test_a_carry_is_float32(name, chip):
    args = (array(mesh_of(chip), x.shape, x.dtype) for x in (BIAS, TERMS))
    assert bits(compiled(bx.precise(CARRIES[name]), *args), *ADDING) == {32}


def test_a_forward_sum_is_widened_on_request(chip):
    def fn(x, ids):
        return jax.ops.segment_sum(x, ids, 256)

    args = array(mesh_of(chip), (8192, 256), BF16), array(mesh_of(chip), (8192,), jnp.int32)
    assert bits(compiled(bx.precise(fn), *args), "scatter") == {16}
    assert bits(compiled(bx.precise(fn, forward=True), *args), "scatter") == {32}


ACROSS_DEVICES = {
    "pmean": mapped(lambda w, x: lax.pmean(scaled(x, x), "data"), P(), P("data")),
    "psum_scatter": mapped(
        lambda w, x: lax.psum_scatter(scaled(x, x), "data", tiled=True), P(), P("data"), out="data"
    ),
    "unreduced": mapped(
        lambda w, x: lax.psum(lax.pcast(scaled(x, x), "data", to="unreduced"), "data"),
        P(),
        P("data"),
    ),
    "a weight": lambda w, x: weight(w, x, x),
    "a weight in shard_map": mapped(lambda w, x: weight(w, x, x), P(), P("data")),
}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", ACROSS_DEVICES)
def test_gradients_cross_devices_in_float32(name, kind, chip):
    mesh, fn = mesh_of(chip, 4, kind), ACROSS_DEVICES[name]
    args = array(mesh, (256, 256), BF16), array(mesh, (8192, 256), BF16, "data")
    assert bits(compiled(fn, *args), *COLLECTIVES) == {16}
    assert bits(compiled(bx.precise(fn, kinds=KINDS), *args), *COLLECTIVES) == {32}


@pytest.mark.parametrize("dtype", [BF16, jnp.float32])
def test_a_lookup_of_few_rows_costs_no_copy_of_the_table(dtype, chip):
    fn, mesh = gradient(lambda table, ids: table.astype(BF16)[ids]), mesh_of(chip)
    table, g = array(mesh, (131072, 768), dtype), array(mesh, (4096, 768), BF16)
    args = table, g, array(mesh, (4096,), jnp.int32)
    rows_in_float32 = 4 * g.size
    stock, ours = (scratch(compiled(f, *args)) for f in (fn, bx.precise(fn)))
    assert ours <= max(stock, 3 * rows_in_float32)


def test_a_transformer_needs_hardly_more_scratch(chip):
    model, mesh = Transformer(BF16, 2, 768, 50257), mesh_of(chip)
    tokens = array(mesh, (8, 512), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda x: array(mesh, x.shape, x.dtype), params)

    def fn(tokens, params):
        return jax.grad(lambda p: jax.nn.logsumexp(model.apply(p, tokens), -1).sum())(params)

    stock, ours = (scratch(compiled(f, tokens, params)) for f in (fn, bx.precise(fn)))
    assert ours <= 1.1 * stock
