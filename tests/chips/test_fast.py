"""On a GPU or TPU, `fast` bounds a large program's memory, and leaves a small one alone."""

import re
from collections import Counter
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import broadax as bx
from benchmarks import idioms, pairwise
from chips.compilers import array, compiled, mesh_of, scratch
from chips.meshes import LAYOUTS, arguments
from chips.reading import results
from chips.traffic import collectives_in, traffic
from tests.tiling import heads, larger
from tests.tiling.cases import PROGRAMS, density, distances, loss_of

pytestmark = pytest.mark.usefixtures("default_promotion")

POINTS, LIMIT = 131_072, 2 * 2**30
LARGE = {
    **{name: PROGRAMS[name] for name in ("density", "Chamfer", "softmax both ways", "attention")},
    "forces": lambda x, y: pairwise.forces(jnp, x, y[:, 0]),
    "pair potential": lambda x, y: pairwise.pair_potential(jnp, x + y),
    "mixture": lambda x, y: pairwise.mixture(jnp, x, -x, y),
}
WAYS = {
    "forward": bx.fast,
    "gradient inside": lambda fn: bx.fast(jax.grad(loss_of(fn), (0, 1))),
    "gradient outside": lambda fn: jax.grad(bx.fast(loss_of(fn)), (0, 1)),
}


def operations(program):
    """How often each operation gives each type."""
    return Counter(re.findall(r"^\s*(?:ROOT )?%\S+ = (.*?) ([\w-]+)\(", program.as_text(), re.M))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LARGE)
def test_scratch_is_bounded(chip, name, way):
    x = array(mesh_of(chip), (POINTS, 3), jnp.float32)
    assert scratch(compiled(WAYS[way](LARGE[name]), x, x)) <= LIMIT


@pytest.mark.parametrize("name", ["interp", "at.add", "pair list", "approx_min_k", "scan", "cg"])
def test_the_gradient_of_an_idiom(chip, name):
    x = array(mesh_of(chip), (POINTS, 3), jnp.float32)
    assert scratch(compiled(WAYS["gradient outside"](idioms.PAIRS[name]), x, x)) <= 2 * LIMIT


@pytest.mark.parametrize("features", [3, 256])
def test_the_nearest_neighbours_of_many_queries(chip, features):
    """XLA:GPU cannot compile a `top_k` whose results go straight into a loop's output."""
    q, keys = (array(mesh_of(chip), (n, features), jnp.float32) for n in (65_536, 16_384))
    assert scratch(compiled(bx.fast(lambda q, keys: lax.top_k(q @ keys.T, 10)), q, keys)) <= LIMIT


def test_each_device_tiles_its_share(chip):
    mesh = mesh_of(chip, 4)
    x, y = (array(mesh, (POINTS, 3), jnp.float32, *parts) for parts in (["data"], []))
    fn = jax.shard_map(
        lambda x, y: lax.psum(density(x, y), "data"), in_specs=(P("data"), P()), out_specs=P()
    )
    program = compiled(jax.grad(bx.fast(fn), (0, 1)), x, y)
    assert scratch(program) <= LIMIT
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


def layers(x, y):
    h = jax.nn.gelu(jnp.tile(x, 64) @ jnp.tile(y[:192], 64) + y[0, 0])
    return jax.nn.log_softmax(jax.nn.standardize(h) * h[0]).mean()


@pytest.mark.parametrize("fn", [density, PROGRAMS["Chamfer"], layers])
def test_a_program_under_the_bound_is_compiled_as_without(chip, fn):
    x = array(mesh_of(chip), (2048, 3), jnp.float32)
    gradient = partial(jax.value_and_grad, argnums=(0, 1))
    stock, ours = (compiled(f, x, x) for f in (gradient(fn), bx.fast(gradient(fn))))
    assert operations(ours) == operations(stock)


@pytest.mark.parametrize("way", ["gradient inside", "gradient outside"])
def test_a_language_models_head(chip, way):
    """Stock JAX takes 48 GiB on an H100."""
    mesh, both = mesh_of(chip), partial(jax.value_and_grad, argnums=(0, 1))
    h, w = (array(mesh, (rows, 2048), jnp.bfloat16) for rows in (65_536, 131_072))
    fn = bx.fast(both(heads.plain)) if way == "gradient inside" else both(bx.fast(heads.plain))
    assert scratch(compiled(fn, h, w, array(mesh, (65_536,), jnp.int32))) <= 4 * 2**30


def test_a_head_just_over_the_bound_takes_no_more_than_in_stock_jax(chip):
    mesh, fn = mesh_of(chip), jax.value_and_grad(heads.plain, (0, 1))
    h, w = (array(mesh, (rows, 2048), jnp.bfloat16) for rows in (2560, 131_072))
    plan = bx.plan(fn, h, w, array(mesh, (2560,), jnp.int32))
    assert plan.scratch <= plan.stock_scratch


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_head_on_four(chip, layout, kind):
    """Stock JAX takes 12 GiB on each H100."""
    args, (rows, _) = arguments(mesh_of(chip, 4, kind), layout), LAYOUTS[layout]
    typed = kind is AxisType.Explicit
    both = partial(jax.value_and_grad, argnums=(0, 1))
    loss = heads.one_hot if typed and not rows else heads.plain
    stock = compiled(both(loss), *args)
    for fn in bx.fast(both(loss)), both(bx.fast(loss)):
        program = compiled(fn, *args)
        assert traffic(program) <= 1.1 * traffic(stock)
        assert not any(x.in_loop for x in collectives_in(program) if rows or x.nbytes > 2**20)
        assert scratch(program) <= 4 * 2**30


@pytest.mark.parametrize("loss", [heads.shifted, heads.flattened])
def test_a_shifted_head_whose_sequence_is_sharded(chip, loss):
    """Stock JAX takes 6 GiB or more on each H100, and gathers the logits to flatten them."""
    mesh, both = mesh_of(chip, 4), partial(jax.value_and_grad, argnums=(0, 1))
    h, w = (
        array(mesh, (8, 4096, 2048), jnp.bfloat16, None, "data"),
        array(mesh, (131_072, 2048), jnp.bfloat16),
    )
    args = h, w, array(mesh, (8, 4096), jnp.int32, None, "data")
    stock = compiled(both(loss), *args)
    for fn in bx.fast(both(loss)), both(bx.fast(loss)):
        program = compiled(fn, *args)
        assert traffic(program) <= 1.1 * traffic(stock)
        assert scratch(program) <= scratch(stock) / 2


def test_a_plan_for_four_chips_that_are_not_there(chip):
    mesh = mesh_of(chip, 4)
    a = array(mesh, (65_536, 512), jnp.bfloat16, "data")
    plan = bx.plan(jax.grad(heads.two_sided, (0, 1)), a, a)
    assert plan.arrays[0].tiled
    assert plan.scratch < plan.stock_scratch / 2


def test_a_plan_for_a_chip_that_is_not_there(chip):
    mesh = mesh_of(chip)
    a = array(mesh, (32_768, 512), jnp.bfloat16)
    plan = bx.plan(jax.grad(heads.two_sided, (0, 1)), a, a)
    assert plan.device == mesh.devices.flat[0].device_kind
    assert plan.arrays[0].tiled
    assert plan.scratch < plan.stock_scratch / 2


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", larger.KINDS)
def test_a_random_program_takes_no_more_than_in_stock_jax(chip, kind, seed):
    bound, mesh = 2**24, mesh_of(chip)
    args = [array(mesh, tuple(shape), jnp.float32) for shape in larger.shapes(seed, 10)]
    ours = larger.under_fast(kind, seed, partial(bx.fast, max_bytes=bound))
    stock = larger.as_stock(kind, seed)
    assert scratch(compiled(ours, *args)) <= scratch(compiled(stock, *args)) + 8 * bound


def test_arrays_under_the_bound_that_are_alive_together(chip):
    def loss(x, y):
        d = distances(x, y)
        return sum(jnp.log(jnp.exp(-d / (i + 1)).sum(1)).sum() for i in range(30))

    x = array(mesh_of(chip), (9000, 3), jnp.float32)
    assert scratch(compiled(bx.fast(jax.grad(loss, (0, 1))), x, x)) <= LIMIT


def test_chamfers_gradient_leaves_xla_no_order_to_choose_for_its_distances(chip):
    """Two kernels may add the 16 terms of a `reduce` in two orders."""

    def loss(x, y):
        return (d := distances(x, y)).min(0).sum() + d.min(1).sum()

    x = array(mesh_of(chip), (32_768, 16), jnp.float32)
    program = compiled(bx.fast(jax.grad(loss, (0, 1))), x, x)
    reduced = (shape for _, shape in results(program, "reduce"))
    assert not [shape for shape in reduced if prod(shape) > 256 * 32_768]
    assert not [name for _, name in operations(program) if name == "conditional"]
    assert scratch(program) <= LIMIT
