"""Layers, loops, convolutions, factorisations and random bits are cut along an independent axis."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import broadax as bx
from broadax._tiling.rewrites.random_bits import _flat_index
from chips import chains
from tests.oracles import AUTO, BF16, EXPLICIT, error, normal, put, quick_jit
from tests.tiling import programs
from tests.tiling.cases import assert_same, distances, largest_in, loss_of
from tests.tiling.rounding import LOOPS, jittered


def newton(x, y):
    """Roots of all pairs, by a loop whose length is not known when tracing."""
    d = lax.stop_gradient(distances(x, y)) + 1
    steps = 5 + (x[0, 0] > 0)
    return (lax.fori_loop(0, steps, lambda _, r: (r + d / r) / 2, d) * distances(x, y)).sum(1)


def in_the_body(dt, x, a, b, c):
    """A state-space layer that contracts its state in each step."""

    def step(h, given):
        h = given[0] * h + given[1]
        return h, jnp.einsum("bdn,bn->bd", h, given[2])

    given = jnp.exp(-abs(dt)[..., None] * abs(a)), (dt * x)[..., None] * b[:, :, None], c
    return lax.scan(step, jnp.zeros_like(given[1][0]), given)


def spectra(x, y):
    k = chains.kernel(x, x) + jnp.diag(jnp.arange(x.shape[1]))
    values, vectors = jnp.linalg.eigh(k)
    return (
        values,
        (vectors**2 @ y[..., None]),
        jnp.linalg.svdvals(k),
        abs(jnp.linalg.qr(k)[1]).sum(1),
    )


def everywhere(x, y):
    return jnp.broadcast_arrays(x[:, None], y[None])


SPELLINGS = {
    "tile": lambda x, y: jnp.hstack([jnp.repeat(x, len(y), 0), jnp.tile(y, (len(x), 1))]),
    "stack": lambda x, y: jnp.stack(everywhere(x, y), 2),
    "pad": lambda x, y: sum(
        jnp.pad(each, [(0, 0), (0, 0), (8 * i, 8 - 8 * i)])
        for i, each in enumerate(everywhere(x, y))
    ),
    "updates": lambda x, y: (
        jnp.zeros((len(x), len(y), 16)).at[..., :8].set(x[:, None]).at[..., 8:].set(y)
    ),
    "indices": lambda x, y: jnp.hstack(
        [x[jnp.repeat(jnp.arange(len(x)), len(y))], y[jnp.tile(jnp.arange(len(y)), len(x))]]
    ),
}


def on_spelled_pairs(spell, x, y, w):
    return jnp.tanh(spell(x, y).reshape(len(x), len(y), 16) @ w).sum(-1).max(1)


STATES = *[(13, 11, 19)] * 2, (19, 16), *[(13, 11, 16)] * 2
MATRICES = (101, 23, 3), (101, 23)
CHAINS = {
    "feed-forward": (chains.feed_forward, (601, 16), (16, 100), (100, 16)),
    "gated": (chains.gated, (601, 16), (16, 100), (16, 100), (100, 16)),
    "experts": (chains.experts, (301, 16), (3, 16, 70), (3, 70, 16), (16, 3)),
    "a network on pairs": (chains.on_pairs, (53, 8), (16, 24), (24, 1)),
    "clipped": (chains.clipped, (61, 16, 17), (17, 60), (60, 17)),
    "state space": (partial(chains.state_space, chains.by_scan), *STATES),
    "associative": (partial(chains.state_space, chains.by_associative_scan), *STATES),
    "contracted in the body": (in_the_body, *STATES),
    "dropout": (chains.with_dropout, *[(3, 131, 9)] * 3),
    "convolved": (chains.convolved, (37, 10, 12, 2), (3, 3, 2, 17), (3, 3, 17, 17)),
    "factorised": (chains.factorised, *MATRICES),
    "solved": (chains.solved, *MATRICES),
    "spectra": (spectra, *MATRICES),
    "variances": (chains.variances, (23, 23), (23, 3), (2003, 3)),
    "Newton": (newton, (211, 3), (223, 3)),
    **{k: (partial(on_spelled_pairs, v), (53, 8), (59, 8), (16, 24)) for k, v in SPELLINGS.items()},
}
fast = partial(bx.fast, max_bytes=2**14)


def arguments(shapes, dtype=np.float32):
    return [(normal(shape, seed=i) / 2).astype(dtype) for i, shape in enumerate(shapes)]


def derivative(fn, count):
    return jax.value_and_grad(loss_of(fn), range(count))


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("name", CHAINS)
def test_values_and_gradients_are_stock_jaxs(name, loops, logged):
    fn, *shapes = CHAINS[name]
    with jax.enable_x64():
        args, stock = arguments(shapes, np.float64), derivative(fn, len(shapes))
        expected = quick_jit(stock)(*args)
        for way in fast(stock), derivative(fast(fn), len(shapes)):
            assert_same(LOOPS[loops](way)(*args), expected, 1e-5)
    assert logged("tiled")


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_no_array_is_whole(name, outside):
    fn, *shapes = CHAINS[name]
    args, stock = arguments(shapes), derivative(fn, len(shapes))
    way = derivative(fast(fn), len(shapes)) if outside else fast(stock)
    assert largest_in(way, *args) <= largest_in(stock, *args) / 3


@pytest.mark.parametrize("name", ["state space", "solved", "convolved"])
def test_other_transforms(name):
    fn, *shapes = CHAINS[name]
    first, *rest = arguments(shapes)

    def transformed(wrap):
        own = wrap(lambda x: fn(x, *rest))
        mapped = jax.vmap(jax.grad(jax.checkpoint(own)))(jnp.stack([first, first / 2]))
        return mapped, jax.jvp(jax.grad(own), [first], [first]), jax.jvp(own, [first], [first])

    assert_same(
        jax.jit(partial(transformed, fast))(), quick_jit(partial(transformed, jax.jit))(), 1e-4
    )


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("name", ["gated", "state space", "dropout", "convolved", "factorised"])
def test_on_a_mesh(name, mesh, logged):
    fn, *shapes = CHAINS[name]
    axis = 1 if name == "state space" else 0
    batch = shapes[0][axis]
    shapes = [
        tuple(4 * n if (i, n) == (axis, batch) and len(x) > axis else n for i, n in enumerate(x))
        for x in shapes
    ]
    args, stock = arguments(shapes), derivative(fn, len(shapes))
    expected = quick_jit(stock)(*args)
    with jax.set_mesh(mesh):
        parts = ([None] * axis + [("a", "b")] if x.shape[axis] == 4 * batch else [] for x in args)
        args = [put(x, mesh, *own) for x, own in zip(args, parts, strict=True)]
        assert_same(jax.jit(fast(stock))(*args), expected, 1e-4)
    assert logged("tiled")


@pytest.mark.parametrize("name", ["feed-forward", "convolved"])
def test_a_weights_gradient_is_no_less_precise_in_bfloat16(name):
    fn, (rows, *first), *shapes = CHAINS[name]
    args, stock = arguments([(30 * rows, *first), *shapes], BF16), jax.grad(fn, 1)
    exact = jax.jit(stock)(*(x.astype(np.float32) for x in args))
    assert error(jax.jit(fast(stock))(*args), exact) <= 1.5 * error(jax.jit(stock)(*args), exact)


def lower_for_a_gpu(fn, *shapes):
    args = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("name", SPELLINGS)
def test_pairs_of_any_spelling_are_no_layer(name, logged):
    fn = bx.fast(partial(on_spelled_pairs, SPELLINGS[name]))
    lower_for_a_gpu(derivative(fn, 3), (20_000, 8), (17_000, 8), (16, 32))
    assert (len(logged("tiled")), logged("not tiled")) == (2, [])


@pytest.mark.parametrize("steps", [2048, 1000])
def test_an_associative_scan_and_its_gradient_take_one_pass(steps, logged):
    shapes = *[(steps, 8, 3072)] * 2, (3072, 16), *[(steps, 8, 16)] * 2
    lower_for_a_gpu(bx.fast(jax.value_and_grad(CHAINS["associative"][0], range(5))), *shapes)
    assert ["in 1 pass" in x for x in logged("tiled")] == [True]


def block(x, up, down):
    return x + jax.nn.gelu(x @ up) @ down


def matmul_work(fn):
    args = [jax.ShapeDtypeStruct(x, "f") for x in ((2**18, 512), (512, 2048), (2048, 512))]
    plan = bx.plan(fn, *args)
    return round(plan.flops / plan.stock_flops, 1), plan.scratch < plan.stock_scratch / 2


def two_blocks(wrap):
    return lambda x, *weights: (wrap(block)(wrap(block)(x, *weights), *weights) ** 2).mean()


LAYERS = {
    "forward": lambda: bx.fast(block),
    "the backward pass follows": lambda: bx.fast(jax.grad(two_blocks(lambda f: f), (1, 2))),
    "checkpoint": lambda: bx.fast(jax.grad(two_blocks(jax.checkpoint), (1, 2))),
    "checkpoint, outside": lambda: jax.grad(bx.fast(two_blocks(jax.checkpoint)), (1, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_tiled_by_default_where_that_adds_no_matmul(name):
    assert matmul_work(jax.jit(LAYERS[name]())) == (1, True)


def test_a_layer_is_computed_twice_only_for_max_bytes():
    def outside(**options):
        return jax.jit(jax.grad(bx.fast(chains.feed_forward, **options), (1, 2)))

    assert matmul_work(outside()) == (1, False)
    assert matmul_work(outside(max_bytes=2**26)) == (1.2, True)


def test_a_small_layer_stays_for_its_size():
    def hidden(rows):
        args = [jax.ShapeDtypeStruct(x, "f") for x in ((rows, 256), (256, 1024), (1024, 256))]
        return bx.plan(block, *args).arrays[0]

    assert "too small" in hidden(2**16).reason
    assert "too small" not in (hidden(2**16 + 1).reason or "")


DRAWS = {
    "bits8": partial(jax.random.bits, dtype=np.uint8),
    "bits16": partial(jax.random.bits, dtype=np.uint16),
    "bits64": partial(jax.random.bits, dtype=np.uint64),
    "uniform": jax.random.uniform,
    "bernoulli": jax.random.bernoulli,
    "randint": partial(jax.random.randint, minval=0, maxval=999),
    "many keys": lambda key, shape: jax.vmap(lambda k: jax.random.bits(k, shape[1:]))(
        jax.random.split(key, shape[0])
    ),
}


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("name", DRAWS)
def test_random_bits_are_stock_jaxs_bit_for_bit(name, make_key):
    def fn(key):
        x = DRAWS[name](key, shape=(7, 131, 97))
        x = x if x.dtype == bool else lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        return lax.reduce_xor(x, (0, 1)), lax.reduce_xor(x, (2,))

    with jax.enable_x64():
        key = make_key(3)
        jax.tree.map(np.testing.assert_array_equal, jax.jit(fast(fn))(key), jax.jit(fn)(key))
        assert largest_in(fast(fn), key) < largest_in(fn, key) / 3


def test_a_sample_is_stock_jaxs():
    args = arguments([(301, 17), (17, 503)])
    np.testing.assert_array_equal(fast(chains.sampled)(*args), chains.sampled(*args))
    assert largest_in(fast(chains.sampled), *args) < 301 * 503 / 8


def test_the_place_of_an_element_past_32_bits():
    shape = 5, 70_001, 1, 99_991
    high, low = jax.jit(
        lambda: [x[:, -3:, 0, -900:] for x in _flat_index(jax.core.ShapedArray(shape, np.uint32))]
    )()
    rows, columns, last = np.ogrid[:5, 69_998:70_001, 99_091:99_991]
    places = (np.asarray(high, np.int64) << 32) + np.asarray(low)
    np.testing.assert_array_equal(places, (rows * 70_001 + columns) * 99_991 + last)


@pytest.mark.parametrize("impl", ["rbg", "threefry2x32"])
def test_other_generators_stay_whole_and_say_so(impl, logged):
    def fn(key):
        return jax.random.bits(key, (301, 503)).max(0)

    with jax.threefry_partitionable(impl == "rbg"):
        key = jax.random.key(0, impl=impl)
        np.testing.assert_array_equal(jax.jit(fast(fn))(key), jax.jit(fn)(key))
    assert "partitionable threefry" in logged("not tiled")[0]


@pytest.mark.parametrize("loops", LOOPS)
def test_dropout_under_a_window_skips_tiles(loops, logged):
    def fn(q):
        keep = abs(jnp.arange(len(q))[:, None] - jnp.arange(len(q))) < 50
        weights = jax.nn.softmax(jnp.where(keep, q @ q.T, -1e9))
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, keep.shape), weights, 0) @ q

    args, stock = arguments([(3001, 17)]), derivative(fn, 1)
    assert_same(LOOPS[loops](bx.fast(stock, max_bytes=2**22))(*args), jax.jit(stock)(*args), 1e-4)
    assert all("computing" in x for x in logged("tiled") or [""])


@pytest.mark.parametrize("loops", LOOPS)
def test_an_array_meets_its_pooled_maximum(loops):
    def peaks(x, y, jitter=jittered):
        d = jitter(distances(x, y))
        pooled = lax.reduce_window(d, -np.inf, lax.max, (1, 223), (1, 223), "VALID")
        return (d == pooled).sum(1), (d == pooled * (pooled.mean() > 0)).sum(1)

    got = LOOPS[loops](fast(peaks))(*arguments([(211, 3), (223, 3)]))
    np.testing.assert_array_equal(got, np.ones((2, 211)))


@pytest.mark.parametrize("loops", LOOPS)
@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed, loops):
    with jax.enable_x64():
        fn, args = programs.program(seed, on_slices=True), programs.arguments(seed)
        gradient = partial(jax.grad, argnums=range(len(args)))
        own = partial(bx.fast, max_bytes=[500, 1500, 4000][seed % 3])

        def both(*args):
            return fn(*args), gradient(programs.loss_of(fn))(*args)

        expected = quick_jit(both)(*args)
        assert_same(LOOPS[loops](own(both))(*args), expected, 1e-9)
        assert_same(LOOPS[loops](gradient(own(programs.loss_of(fn))))(*args), expected[1], 1e-9)


def network(x, first, *rest):
    return chains.squared(reduce(lambda h, w: jnp.tanh(h) @ w, rest, x @ first))


def test_a_deep_network_and_its_gradient_take_one_pass(logged):
    shapes = (3_000_000, 3), (3, 256), *[(256, 256)] * 3, (256, 4)
    lower_for_a_gpu(bx.fast(jax.value_and_grad(network, range(1, 6))), *shapes)
    assert (["in 1 pass" in x for x in logged("tiled")], logged("not tiled")) == ([True], [])


@pytest.mark.parametrize(("batch", "is_cut"), [(2048, False), (65_536, True)])
def test_a_recurrent_network_is_cut_only_where_that_costs_few_launches(batch, is_cut, logged):
    def fn(x, into, w):
        def step(h, x):
            return (h := jnp.tanh(x @ into + h @ w)), h

        return lax.scan(step, jnp.zeros((batch, 512)), x)[1].max(2)

    lower_for_a_gpu(bx.fast(fn), (2**22 // batch, batch, 4), (4, 512), (512, 512))
    assert bool(logged("tiled")) == is_cut
