"""The scatter-add that `precise` uses, against a float32 one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import broadax as bx
from tests.oracles import AUTO, BF16, EXPLICIT, collectives, error, normal, pullback, put, scratch

pytestmark = pytest.mark.usefixtures("default_promotion")

INDEXINGS = [
    lambda i: i,
    lambda i: (slice(None), i),
    lambda i: (i, slice(1, 3)),
    lambda i: (i, slice(None), i % 3),
    lambda i: (i, i // 2, i % 3),
]


@pytest.mark.slow
@given(
    st.sampled_from(INDEXINGS),
    st.sampled_from([(2,), (7,), (3, 4), (200,)]),
    st.sampled_from(["clip", "drop"]),
    st.sampled_from([BF16, jnp.float16]),
    st.integers(0, 9),
)
def test_it_equals_a_float32_scatter_rounded_once(indexing, count, mode, dtype, seed):
    ids = np.random.default_rng(seed).choice([-99, -1, 0, 3, 3, 3, 39, 40, 99], count)

    def fn(table, ids, updates):
        return table.at[indexing(ids)].add(updates, mode=mode)

    table = normal((40, 41, 3), dtype, seed)
    updates = normal(table[indexing(jnp.asarray(ids))].shape, dtype, seed + 1)
    exact = fn(table.astype(jnp.float32), ids, updates.astype(jnp.float32))
    got = bx.precise(fn, forward=True)(table, ids, updates)
    np.testing.assert_allclose(
        got.astype(jnp.float32), exact, rtol=jnp.finfo(dtype).eps / 1.99, atol=1e-5
    )


def gradient(table, ids, g):
    return pullback(lambda table: table[ids], table, g)


TABLE, G = normal((4096, 64), BF16), normal((512, 64), BF16)
IDS = np.arange(512, dtype=np.int32) % 3
EXACT = gradient(TABLE.astype(jnp.float32), IDS, G.astype(jnp.float32))


def test_a_float32_table_behind_a_narrow_lookup_costs_no_more_than_in_stock_jax():
    def fn(table, ids, g):
        return pullback(lambda table: jnp.take(table.astype(BF16), ids, axis=0), table, g)

    args = TABLE.astype(jnp.float32), IDS, G
    assert scratch(bx.precise(fn), *args) <= max(scratch(fn, *args), 4 * G.size + 4096)
    assert error(bx.precise(fn)(*args), EXACT) < 1e-6


def test_derivatives():
    fn = bx.precise(lambda g: gradient(TABLE, IDS, g))
    assert error(jax.jvp(fn, (G,), (G,))[1], EXACT) < 2**-8
    np.testing.assert_array_equal(pullback(fn, G, TABLE), TABLE[IDS])


def test_symbolic_sizes():
    specs = jax.export.symbolic_args_specs((TABLE, IDS, G), ("v, 64", "n", "n, 64"))
    exported = jax.export.export(jax.jit(bx.precise(gradient)))(*specs)
    assert error(exported.call(TABLE, IDS, G), EXACT) < 2**-8


def test_a_sharded_batch_is_not_gathered():
    args = put(TABLE, AUTO), put(IDS, AUTO, "a"), put(G, AUTO, "a")
    assert error(bx.precise(gradient)(*args), EXACT) < 2**-8
    assert collectives(bx.precise(gradient), *args) <= collectives(gradient, *args)


@pytest.mark.parametrize("check_vma", [True, False])
def test_in_shard_map(check_vma):
    specs = {"in_specs": (P("b"), P("a"), P("a", "b")), "check_vma": check_vma}
    local = jax.shard_map(
        lambda table, ids, g: gradient(jax.lax.pcast(table.T, "a", to="varying"), ids, g)[None],
        out_specs=P("a", None, "b"),
        **specs,
    )
    with jax.set_mesh(EXPLICIT):
        args = put(TABLE.T, EXPLICIT, "b"), put(IDS, EXPLICIT, "a"), put(G, EXPLICIT, "a", "b")
        got = bx.precise(local)(*args)
    assert error(np.asarray(got, np.float32).sum(0), EXACT) < 2**-8
