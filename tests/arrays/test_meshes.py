import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import (
    AUTO,
    BF16,
    EXPLICIT,
    assert_rounded_once,
    assert_sharded,
    collectives,
    exact_sum,
    normal,
    pullback,
    put,
)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "parts", "small", "kept"),
    [
        ((4098, 6), ("a", "b"), (6,), ("b",)),
        ((4098, 6), ("a", "b"), (4098, 1), ("a", None)),
        ((6, 10, 202, 2), ("a", None, "b"), (10, 1, 2), ()),
        ((8, 40000), (("a", "b"),), (1, 40000), ()),
    ],
)
def test_sums_reduce_locally_then_all_reduce(mesh, shape, parts, small, kept):
    g = put(normal(shape, BF16), mesh, *parts)
    x = put(jnp.zeros(small, BF16), mesh, *kept)
    with jax.set_mesh(mesh):
        for fn in (
            lambda x, g: bx.sum_to_shape(g, small),
            lambda x, g: bx.sum_like(g, x),
            lambda x, g: pullback(lambda x: bx.broadcast_like(x, g), x, g),
            lambda x, g: pullback(lambda x: bx.elementwise(lax.add)(x, g), x, g),
            lambda x, g: pullback(
                lambda x: bx.broadcast_to(x, shape, out_sharding=P(*parts)), x, g
            ),
        ):
            assert collectives(fn, x, g) == {"all-reduce"}
            got = jax.jit(fn)(x, g)
            assert_sharded(got, mesh, *kept)
            assert_rounded_once(got, exact_sum(g, small))


@pytest.mark.parametrize(
    ("wrap", "in_context"), [(jax.jit, True), (lambda f: f, True), (lambda f: f, False)]
)
def test_a_partners_sharding_is_taken(wrap, in_context):
    other = put(jnp.ones((4, 6)), EXPLICIT, "a", "b")
    with jax.set_mesh(EXPLICIT) if in_context else contextlib.nullcontext():
        for fn in (
            bx.broadcast_like,
            lambda x, y: bx.broadcast_arrays(x, y)[0],
            lambda x, y: bx.broadcast_to(x, y.shape, out_sharding=other.sharding),
            lambda x, y: bx.sum_like(jnp.ones((3, 4, 6)), y),
        ):
            assert_sharded(wrap(fn)(jnp.ones(6), other), EXPLICIT, "a", "b")
        struct = jax.ShapeDtypeStruct(other.shape, other.dtype, sharding=other.sharding)
        assert_sharded(bx.broadcast_like(jnp.ones(6), struct), EXPLICIT, "a", "b")


@pytest.mark.parametrize("axis", [0, 1])
def test_out_sharding_under_vmap_and_grad(axis):
    x = put(normal((4, 4)), EXPLICIT, *[None] * axis, "a")
    with jax.set_mesh(EXPLICIT):
        stretch = jax.vmap(lambda x: bx.broadcast_to(x, (6, 4), out_sharding=P("b")), axis)
        assert_sharded(stretch(x), EXPLICIT, "a", "b")
        gradient = jax.grad(lambda x: (stretch(x) ** 2).sum())
        assert collectives(gradient, x) <= {"all-reduce"}
        np.testing.assert_allclose(gradient(x), 12 * np.asarray(x), rtol=1e-6)
        assert gradient(x).sharding.is_equivalent_to(x.sharding, 2)


def test_bad_out_sharding():
    with pytest.raises(ValueError, match="needs a mesh"):
        bx.broadcast_to(1.0, 4, out_sharding=P("a"))
    with pytest.raises(TypeError, match="NamedSharding or a PartitionSpec"):
        bx.broadcast_to(1.0, 4, out_sharding="a")


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_reduced_operand_has_an_unreduced_gradient(wrap):
    x = put(jnp.zeros(3, BF16), EXPLICIT, None, reduced={"a"})
    g = put(jnp.ones((2048, 3), BF16), EXPLICIT, "a")
    with jax.set_mesh(EXPLICIT):
        for fn in (
            lambda x, g: pullback(lambda x: bx.broadcast_like(x, g), x, g),
            lambda x, g: pullback(lambda x: bx.broadcast_arrays(x, g)[0], x, g),
            lambda x, g: bx.sum_like(g, x),
        ):
            got = wrap(fn)(x, g)
            assert jax.typeof(got).sharding.spec.unreduced == {"a"}
            assert collectives(fn, x, g) == set()
            np.testing.assert_array_equal(jax.reshard(got, P()), np.full(3, 2048, BF16))


def test_unreduced_operands_stay_unreduced():
    def fn(g):
        pending = lax.reduce_sum(g, (0,), out_sharding=P(None, unreduced={"a"}))
        total = bx.sum_to_shape(bx.broadcast_to(pending, (5, 3)), (1, 3))
        assert jax.typeof(total).sharding.spec.unreduced == {"a"}
        return jax.reshard(total, P())

    g = put(jnp.ones((4, 3)), EXPLICIT, "a")
    with jax.set_mesh(EXPLICIT):
        np.testing.assert_array_equal(jax.jit(fn)(g), [[20, 20, 20]])
        np.testing.assert_array_equal(
            jax.jit(jax.grad(lambda g: fn(g).sum()))(g), np.full((4, 3), 5)
        )


@jax.custom_vjp
def shift(x, bias):
    return x + jnp.broadcast_to(bias, x.shape)


shift.defvjp(
    lambda x, bias: (shift(x, bias), (x, bias)),
    lambda saved, g: tuple(bx.sum_like(g, operand) for operand in saved),
)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "add", [shift, bx.elementwise(lax.add), lambda x, b: x + bx.broadcast_like(b, x)]
)
@pytest.mark.parametrize(("rows", "columns"), [(4, None), (8198, "b")])
def test_shard_map(mesh, check_vma, add, rows, columns):
    specs = P("a", columns), P(columns)
    mapped = jax.shard_map(add, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma)
    x, bias = put(jnp.ones((rows, 6)), mesh, "a", columns), put(jnp.zeros(6), mesh, columns)
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda bias, x: mapped(x, bias).sum())
        np.testing.assert_array_equal(jax.jit(gradient)(bias, x), np.full(6, rows))
        assert collectives(gradient, bias, x) <= {"all-reduce"}


def test_sum_like_matches_varying_axes_and_rounds_once():
    def local(g, bias):
        assert jax.typeof(bx.sum_like(bias, g[0])).mat.varying == {"a"}
        reduced = lax.pcast(bias, "a", to="reduced")
        assert jax.typeof(bx.sum_like(g, reduced)).mat.unreduced == {"a"}
        return bx.sum_like(g, bias)

    g = normal((4000, 64), BF16)
    mapped = jax.shard_map(local, mesh=AUTO, in_specs=(P("a"), P()), out_specs=P())
    got = jax.jit(mapped)(put(g, AUTO, "a"), put(jnp.zeros(64, BF16), AUTO))
    assert_rounded_once(got, exact_sum(g, (64,)))


def test_no_plan_touches_an_axis_that_shard_map_leaves_automatic():
    fn = jax.shard_map(
        lambda g: bx.sum_to_shape(g, (1, 3)),
        mesh=AUTO,
        in_specs=P("a"),
        out_specs=P("a"),
        axis_names={"a"},
    )
    assert collectives(fn, put(normal((4 * 4099, 3)), AUTO, ("a", "b"))) == {"all-reduce"}
